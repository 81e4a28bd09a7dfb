// Package chaos is `muster chaos`: it starts a cluster of real processes, breaks
// it on a schedule while workloads or a user's command run, and judges the result.
package chaos

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/fault"
	"github.com/muster/muster/internal/tools/chaos/schedule"
	"github.com/muster/muster/internal/tools/chaos/workload"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/origin"
	"github.com/muster/muster/internal/util/wake"
)

// The promises that a run is held to, beside those of its workloads.
const (
	Starts      = "the cluster starts"
	Recovers    = "service returns after each fault"
	NoCrash     = "no process crashes"
	StatesAgree = "members end in equal states"
	Survives    = "the command survives"
)

const (
	// DefaultRecoveryTimeout is far more than a busy machine needs, so to exceed it is to hang.
	DefaultRecoveryTimeout = time.Minute
	// searchLimit bounds the search for a linearization.
	searchLimit = 5 * time.Minute
	// defaultSnapshotCount is low, so that snapshots are saved, and sent to members that were away.
	defaultSnapshotCount = 200
	// lastCalm lets the time line show the last recovery.
	lastCalm = time.Second
)

// Config describes a run.
type Config struct {
	// Binary is muster, or with Etcd a real etcd.
	Binary string
	Etcd   bool
	// Dir is an empty directory for the members' data and logs.
	Dir     string
	Members int
	// LogStore is muster's --log-store, if not the default.
	LogStore string
	// SnapshotCount is the members' --snapshot-count, if not defaultSnapshotCount.
	SnapshotCount int
	Schedule      schedule.Schedule
	// Seed picks the followers that faults hit, and the workloads' calls.
	Seed uint64
	// Teams is as in workload.Config.
	Teams int
	// RecoveryTimeout is how long a start or a recovery may take.
	RecoveryTimeout time.Duration
	// Command, unless nil, runs in place of the workloads.
	Command *Command
	// Checkpoints adds jobs that write checkpoints, while their agents and their storage fail.
	Checkpoints bool
	// Notify, unless nil, is told of events as they happen, one at a time.
	Notify func(Event)
}

// Faults returns the faults that can be done to muster, or to a real etcd.
func Faults(etcd bool) []fault.Fault {
	return slices.DeleteFunc(fault.All(), func(f fault.Fault) bool { return etcd && f.MusterOnly() })
}

// run is a Config under way.
type run struct {
	Config
	cluster *testbed.Cluster
	load    *workload.Run
	journal *journal
	helpers []*helper
}

// Run carries a run out. Whatever the cluster does wrong is in the result: an
// error means that ctx ended, or that this machine could not set the run up.
func Run(ctx context.Context, config Config) (*Result, error) {
	r := &run{Config: config}
	result := &Result{Config: config, Began: time.Now()}
	starting, cancel := context.WithTimeout(ctx, config.RecoveryTimeout)
	defer cancel()
	var err error
	if r.Dir, err = filepath.Abs(r.Dir); err != nil { // jobs run in other directories
		return nil, err
	}
	if r.cluster, err = testbed.Start(starting, r.clusterConfig()); err != nil {
		result.Findings = []check.Finding{check.Judge(Starts, err, "")}
		return result, ctx.Err()
	}
	defer r.cluster.Close()
	defer func() { _ = r.stopHelpers() }()
	clients, err := r.connect(starting)
	if err != nil {
		clients.Close() // those that had connected
		return nil, err
	}
	defer clients.Close()

	ctx, abort := context.WithCancel(ctx)
	defer abort()
	giveUp := context.AfterFunc(starting, abort)
	r.load, err = workload.Start(ctx, workload.Config{
		Clients: clients, Seed: config.Seed, Teams: config.Teams,
		Length: config.Schedule.Length(), Light: config.Command != nil,
	})
	if err == nil {
		err = r.load.AwaitService(starting)
	}
	loads := r.loads()
	for i := 0; i < len(loads) && err == nil; i++ {
		err = loads[i].start(ctx, starting)
		defer loads[i].close()
	}
	if giveUp(); err != nil {
		result.Findings = []check.Finding{check.Judge(Starts, err, "")}
		return result, ignoreDeadline(starting.Err())
	}

	r.journal = startJournal(ctx, r.cluster, r.load.Now, config.Notify)
	command := r.startCommand(ctx)
	defer command.stop()
	trouble := r.play(ctx, command.running)
	survival := command.finish(ctx, r.journal)
	if trouble == nil {
		r.awaitEnough(ctx, loads)
	}
	result.Length, result.Samples = r.load.Now(), r.load.Samples()
	result.Faults, result.Events = r.journal.close()

	finishing, cancel := context.WithTimeout(ctx, config.RecoveryTimeout)
	defer cancel()
	history, err := r.load.Finish(finishing)
	var scheduling []check.Finding
	for _, l := range loads {
		scheduling = append(scheduling, l.finish(finishing)...)
	}
	recovery := judgeRecovery(errors.Join(trouble, err), result.Faults)
	agreement := r.judgeStates(ctx, trouble)
	crashes := check.Judge(NoCrash, errors.Join(r.cluster.Crashes(), r.stopHelpers()), "")
	if ctx.Err() != nil {
		return nil, ctx.Err()
	}
	r.cluster.KillAll() // The search needs the processor.
	result.countSnapshots(r.cluster)
	judged, err := unlessInterrupted(ctx, func() []check.Finding { return r.load.Judge(history, searchLimit) })
	if err != nil {
		return nil, err
	}
	result.Findings = slices.Concat(survival, judged, scheduling, []check.Finding{recovery, agreement, crashes})
	return result, nil
}

func (r *run) loads() (loads []agentLoad) {
	if !r.Etcd && r.Command == nil {
		loads = append(loads, &jobLoad{fleet: fleet{run: r}})
	}
	if r.Checkpoints {
		loads = append(loads, &checkpointLoad{fleet: fleet{run: r}})
	}
	return loads
}

// unlessInterrupted waits for judge until ctx ends. Porcupine cannot be cancelled,
// so its search is then left to run out.
func unlessInterrupted(ctx context.Context, judge func() []check.Finding) ([]check.Finding, error) {
	judged := make(chan []check.Finding, 1)
	go func() { judged <- judge() }()
	select {
	case findings := <-judged:
		return findings, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func ignoreDeadline(err error) error {
	if errors.Is(err, context.DeadlineExceeded) {
		return nil
	}
	return err
}

func (r *run) clusterConfig() testbed.Config {
	flags := []string{"--snapshot-count=" + strconv.Itoa(cmp.Or(r.SnapshotCount, defaultSnapshotCount))}
	if r.LogStore != "" {
		flags = append(flags, "--log-store="+r.LogStore)
	}
	// Its agents run jobs as this user. Another server may lack the flag.
	if own, _ := os.Executable(); r.Binary == own && origin.CanCheckUsers() == nil {
		flags = append(flags, "--owner-only")
	}
	return testbed.Config{
		Binary: r.Binary, Etcd: r.Etcd, Dir: r.Dir, Size: r.Members, Flags: flags,
		Env: []string{"GORACE=halt_on_error=1"},
	}
}

// play goes through the schedule while wanted lasts, and stops at the first fault
// that the cluster does not come back from.
func (r *run) play(ctx, wanted context.Context) error {
	random := rand.New(rand.NewPCG(r.Seed, 1))
	for _, step := range r.Schedule {
		if !wake.After(wanted, step.After) {
			return nil
		}
		if err := r.playStep(ctx, wanted, step, random); err != nil {
			return err
		}
	}
	wake.After(wanted, lastCalm)
	return nil
}

func (r *run) playStep(ctx, wanted context.Context, step schedule.Step, random *rand.Rand) error {
	injecting, cancel := context.WithTimeout(ctx, r.RecoveryTimeout)
	defer cancel()
	episode := Episode{Fault: step.Fault, Began: r.load.Now()}
	injected, err := step.Fault.Inject(injecting, r.cluster, random)
	if err != nil {
		return err
	}
	episode.Victims = injected.Victims()
	r.journal.broke(episode)
	enough := r.load.Writes() + 2*r.load.MaxOpenCalls()
	wake.After(wanted, step.For)
	stalled := r.awaitWrites(ctx, step.Fault, enough)

	repairing, cancel := context.WithTimeout(ctx, r.RecoveryTimeout)
	defer cancel()
	episode.Repaired = r.load.Now()
	if err = injected.Repair(repairing); err == nil {
		err = r.load.AwaitService(repairing)
	}
	episode.Recovered = r.load.Now()
	r.journal.repaired(episode, err == nil)
	if err != nil {
		return fmt.Errorf("after %s: %w", step.Fault.Name, err)
	}
	return stalled
}

// awaitWrites keeps a fault that leaves a quorum in force until so many writes
// have been acknowledged. etcd is not held to that, since it does not promise it.
func (r *run) awaitWrites(ctx context.Context, f fault.Fault, enough int64) error {
	ctx, cancel := context.WithTimeout(ctx, r.RecoveryTimeout)
	defer cancel()
	for !f.Outage && !r.Etcd && r.load.Writes() < enough {
		if !wake.After(ctx, 10*time.Millisecond) {
			return fmt.Errorf("writes stopped during %s, although a quorum was left: %w", f.Name, ctx.Err())
		}
	}
	return nil
}

// awaitEnough keeps the load going until every check has something to judge, so
// that the verdict does not depend on the machine's speed.
func (r *run) awaitEnough(ctx context.Context, loads []agentLoad) {
	ctx, cancel := context.WithTimeout(ctx, r.RecoveryTimeout)
	defer cancel()
	for !r.load.HasEnough() || slices.ContainsFunc(loads, func(l agentLoad) bool { return !l.hasEnough() }) {
		if !wake.After(ctx, 100*time.Millisecond) {
			return // the checks will say what is lacking
		}
	}
}

func judgeRecovery(err error, episodes []Episode) check.Finding {
	if err == nil && len(episodes) == 0 {
		err = fmt.Errorf("%w: the run ended before its first fault", check.ErrInconclusive)
	}
	var slowest time.Duration
	for _, e := range episodes {
		slowest = max(slowest, e.Recovered-e.Repaired)
	}
	return check.Judge(Recovers, err, fmt.Sprintf("%s, the slowest recovery %v",
		english.Plural(len(episodes), "fault", ""), slowest.Round(time.Millisecond)))
}

func (r *run) judgeStates(ctx context.Context, trouble error) check.Finding {
	if trouble != nil {
		return check.Judge(StatesAgree, fmt.Errorf("%w: the cluster did not recover", check.ErrInconclusive), "")
	}
	ctx, cancel := context.WithTimeout(ctx, r.RecoveryTimeout)
	defer cancel()
	return check.Judge(StatesAgree, r.cluster.WaitConverged(ctx), fmt.Sprint(r.Members, " hashes at one index"))
}
