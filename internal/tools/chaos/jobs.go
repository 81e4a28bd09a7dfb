package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/dustin/go-humanize/english"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The promises that the scheduler and its agents are held to.
const (
	jobsRunOnce   = "no job is lost or started twice"
	gpusExclusive = "no GPU is given twice"
)

const (
	agents, agentGPUs = 3, 2
	// submitters is how many jobs are live at a time. That is more than fit.
	submitters = 4
	// One agent is killed and started again this often.
	agentLife = 7 * time.Second
	// jobScript outlives SIGTERM by a beat, so that GPUs freed too soon would show.
	jobScript = `note() {
  echo "$1 $MUSTER_JOB_ID $MUSTER_ATTEMPT $NODE_RANK $MUSTER_NODE_NAME $CUDA_VISIBLE_DEVICES" >>"$LEDGER"
}
trap 'sleep 0.1; note runs; exit 143' TERM
note began; for beat in 1 2 3 4; do sleep 0.2; note runs; done; note done`
)

var registered = regexp.MustCompile(`registered`)

// jobLoad is real agents, and jobs for them whose processes write a ledger. A run
// that has none uses a nil one.
type jobLoad struct {
	*run
	store  *client.Client
	ledger string
	// Submitting ends with working, and the waits for the jobs with abort.
	stop, abort context.CancelFunc
	loops       sync.WaitGroup
	// agents and failure belong to the loop that kills agents, while it runs.
	agents  [agents]*testbed.Process
	failure error

	mu   sync.Mutex
	jobs []check.Job
}

// startJobs returns a load to be closed, even with an error.
func (r *run) startJobs(ctx, starting context.Context) (_ *jobLoad, err error) {
	if r.Etcd || r.Command != nil {
		return nil, nil
	}
	l := &jobLoad{run: r}
	if l.ledger, err = filepath.Abs(filepath.Join(r.Dir, "jobs.ledger")); err != nil {
		return nil, err
	}
	if l.store, err = client.New(client.Config{Endpoints: r.cluster.Endpoints()}); err != nil {
		return nil, err
	}
	ctx, l.abort = context.WithCancel(ctx)
	working, stop := context.WithCancel(ctx)
	l.stop = stop
	endpoints := strings.Join(r.cluster.Endpoints(), ",")
	for i := range l.agents {
		err = errors.Join(err, l.startAgent(i, endpoints))
	}
	for i := 0; i < agents && err == nil; i++ {
		if _, err = l.agents[i].WaitLine(starting, registered); err != nil {
			err = fmt.Errorf("%w\n%s", err, testbed.Tail(l.agents[i].Output()))
		}
	}
	if err != nil {
		return l, err
	}
	for i := range uint64(submitters) {
		random := rand.New(rand.NewPCG(r.Seed, ^i))
		l.loops.Go(func() {
			for n := 0; working.Err() == nil || (n < 2 && ctx.Err() == nil); n++ {
				l.runJob(ctx, random)
			}
		})
	}
	l.loops.Go(func() {
		for victim := 0; l.failure == nil && wake.After(working, agentLife); victim = (victim + 1) % agents {
			if l.failure = l.crashes(); l.failure == nil {
				l.agents[victim].Kill()
				l.failure = l.startAgent(victim, endpoints)
			}
		}
	})
	return l, nil
}

func (l *jobLoad) startAgent(i int, endpoints string) error {
	name := fmt.Sprint("agent", i+1)
	cmd := exec.Command(l.Binary, "agent", "--endpoints="+endpoints, "--name="+name, fmt.Sprint("--gpus=", agentGPUs),
		"--node-ttl=5s", "--work-dir="+filepath.Join(l.Dir, name))
	// The jobs never touch their GPUs, so these need not exist.
	cmd.Env = append(testbed.Environ(), "CUDA_VISIBLE_DEVICES=0,1")
	log := filepath.Join(l.Dir, name+".log")
	started, err := testbed.StartProcess(cmd, log, log)
	if err == nil {
		l.agents[i] = started
	}
	return err
}

func (l *jobLoad) runJob(ctx context.Context, random *rand.Rand) {
	submitted, err := l.store.SubmitJob(ctx, &pb.JobSpec{
		Command: jobScript, EnvironmentVariables: map[string]string{"LEDGER": l.ledger},
		Resources: &pb.JobResources{
			InstanceCount: 1 + random.Uint32N(agents), GpusPerInstance: 1 + random.Uint32N(agentGPUs),
		},
		Tier:        []pb.Tier{pb.Tier_TIER_PREMIUM, pb.Tier_TIER_STANDARD, pb.Tier_TIER_SPOT}[random.IntN(3)],
		MaxRestarts: proto.Uint32(1000),
	})
	job := check.Job{ID: submitted.GetSpec().GetId()}
	if err == nil {
		job.Ended, job.Err = l.store.WaitJob(ctx, job.ID)
	} else if wake.After(ctx, 100*time.Millisecond); !errors.Is(err, client.ErrOutcomeUnknown) {
		return
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.jobs = append(l.jobs, job)
}

// crashes is for when the loops have ended, or for the one that kills agents.
func (l *jobLoad) crashes() (err error) {
	if l == nil {
		return nil
	}
	for _, agent := range l.agents {
		if agent != nil && agent.Exited() {
			err = errors.Join(err, fmt.Errorf("an agent ended by itself:\n%s", testbed.Tail(agent.Output())))
		}
	}
	return err
}

func (l *jobLoad) sightings() ([]check.Sighting, error) {
	text, _ := os.ReadFile(l.ledger) // without it, no job has run
	return check.ParseLedger(string(text))
}

// hasEnough checks only the GPUs, since each submitter runs at least two jobs to their end.
func (l *jobLoad) hasEnough() bool {
	if l == nil {
		return true
	}
	ledger, err := l.sightings()
	return err != nil || !errors.Is(check.GPUsExclusive(ledger), check.ErrInconclusive)
}

// finish waits for the live jobs until ctx ends, judges them, and stops the agents.
func (l *jobLoad) finish(ctx context.Context) (_ []check.Finding, crashes error) {
	if l == nil {
		return nil, nil
	}
	defer l.close()
	defer context.AfterFunc(ctx, l.abort)()
	l.stop()
	l.loops.Wait()
	if crashes = l.failure; crashes == nil {
		crashes = l.crashes()
	}
	ledger, err := l.sightings()
	var restarts, evictions uint32
	for _, job := range l.jobs {
		restarts += job.Ended.GetStatus().GetRestarts()
		evictions += job.Ended.GetStatus().GetEvictions()
	}
	once, exclusive := err, err
	if err == nil {
		once, exclusive = check.JobsRunOnce(l.jobs, ledger), check.GPUsExclusive(ledger)
	}
	return []check.Finding{
		check.Judge(jobsRunOnce, once, fmt.Sprintf("%d jobs, with %s and %s",
			len(l.jobs), english.Plural(int(restarts), "restart", ""), english.Plural(int(evictions), "eviction", ""))),
		check.Judge(gpusExclusive, exclusive, fmt.Sprint(len(ledger), " sightings of tasks")),
	}, crashes
}

// close may be called again.
func (l *jobLoad) close() {
	if l == nil {
		return
	}
	l.abort()
	l.loops.Wait()
	for _, agent := range l.agents {
		if agent != nil {
			agent.Kill()
		}
	}
	_ = l.store.Close() // nothing more is asked of it
}
