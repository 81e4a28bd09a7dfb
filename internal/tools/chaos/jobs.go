package chaos

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/dustin/go-humanize/english"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The promises that the scheduler and its agents are held to.
const (
	jobsRunOnce   = "no job is lost or started twice"
	gpusExclusive = "no GPU is given twice"
)

const (
	agentGPUs = 2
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

// jobLoad submits short jobs that compete for GPUs, while it kills their agents.
type jobLoad struct {
	fleet
	// stop ends the submitting, but not the waits for the jobs.
	stop context.CancelFunc

	mu   sync.Mutex
	jobs []check.Job
}

func (l *jobLoad) start(ctx, starting context.Context) error {
	// The jobs never touch their GPUs, so these need not exist.
	err := l.startAgents(ctx, starting, "agent", "0,1", fmt.Sprint("--gpus=", agentGPUs), "--node-ttl=5s")
	if err != nil {
		return err
	}
	working, stop := context.WithCancel(l.ctx)
	l.stop = stop
	for i := range uint64(submitters) {
		random := rand.New(rand.NewPCG(l.Seed, ^i))
		l.loops.Go(func() {
			for n := 0; working.Err() == nil || (n < 2 && l.ctx.Err() == nil); n++ {
				l.runJob(l.ctx, random)
			}
		})
	}
	l.loops.Go(func() {
		for turn := 0; wake.After(working, agentLife); turn++ {
			_ = l.agents[turn%agentCount].restart() // stopHelpers reports a failure
		}
	})
	return nil
}

func (l *jobLoad) runJob(ctx context.Context, random *rand.Rand) {
	submitted, err := l.store.SubmitJob(ctx, &pb.JobSpec{
		Command: jobScript, EnvironmentVariables: map[string]string{"LEDGER": l.ledger},
		Resources: &pb.JobResources{
			InstanceCount: 1 + random.Uint32N(agentCount), GpusPerInstance: 1 + random.Uint32N(agentGPUs),
		},
		Tier:        []pb.Tier{pb.Tier_TIER_PREMIUM, pb.Tier_TIER_STANDARD, pb.Tier_TIER_SPOT}[random.IntN(3)],
		MaxRestarts: new(uint32(1000)),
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

// hasEnough checks only the GPUs, since each submitter runs at least two jobs to their end.
func (l *jobLoad) hasEnough() bool {
	ledger, err := check.ParseLedger(l.readLedger())
	return err != nil || !errors.Is(check.GPUsExclusive(ledger), check.ErrInconclusive)
}

// finish waits for the live jobs until ctx ends, judges them, and stops the agents.
func (l *jobLoad) finish(ctx context.Context) []check.Finding {
	defer l.close()
	defer context.AfterFunc(ctx, l.abort)()
	l.stop()
	l.loops.Wait()
	ledger, err := check.ParseLedger(l.readLedger())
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
	}
}
