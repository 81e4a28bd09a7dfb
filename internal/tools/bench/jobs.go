package bench

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	nodeGPUs, nodePools = 8, 10
	// Every churnPeriod one job ends and another is submitted.
	churnPeriod = 10 * time.Millisecond
	whyPeriod   = 500 * time.Millisecond
)

// fleet is simulated agents, which report each task as running until it is stopped.
type fleet struct {
	*run
	store  *client.Client
	random *rand.Rand
	leases []client.LeaseID

	mu sync.Mutex
	// running has the ids of jobs in the order they began. Some may have been evicted since.
	running []string
}

// jobs fills simulated nodes, queues more jobs behind them, and keeps jobs ending
// and arriving. It times one client's puts meanwhile, and before the first job.
func (r *run) jobs(ctx context.Context) (err error) {
	r.Clients = 1
	if err := r.connect(ctx, 2); err != nil {
		return err
	}
	f := &fleet{
		run: r, store: r.conn(1).(nativeConn).Client, random: rand.New(rand.NewPCG(1, 1)),
		leases: make([]client.LeaseID, r.Nodes),
	}
	if nodes, err := f.store.Nodes(ctx); err != nil || len(nodes) > 0 {
		return cmp.Or(err, errors.New("simulated nodes would take real jobs, so this needs a cluster that has no "+
			"nodes, such as a new 'muster serve'"))
	}
	agents, agentCtx := errgroup.WithContext(ctx)
	agentCtx, stopAgents := context.WithCancel(agentCtx)
	defer func() {
		stopAgents()
		if failure := agents.Wait(); !errors.Is(failure, context.Canceled) {
			err = cmp.Or(failure, err)
		}
		err = cmp.Or(err, f.clear(context.WithoutCancel(ctx)))
	}()
	if err := each(ctx, r.Nodes, setUpWidth, f.register); err != nil {
		return err
	}
	for i := range r.Nodes {
		f.store.KeepAlive(agentCtx, f.leases[i])
		agents.Go(func() error { return f.agent(agentCtx, i) })
	}

	var idle, passes histogram
	if _, err := r.putFor(agentCtx, r.Duration/2, &idle); err != nil {
		return err
	}
	if err := f.fill(agentCtx); err != nil {
		return err
	}
	load, loadCtx := errgroup.WithContext(agentCtx)
	over, stop := context.WithCancel(loadCtx)
	defer stop()
	load.Go(func() error { return f.churn(loadCtx, over) })
	load.Go(func() error { return f.explainLast(loadCtx, over, &passes) })
	err = r.measure(func() error {
		puts, err := r.putFor(loadCtx, r.Duration, &r.latencies)
		r.operations.Add(puts)
		return err
	})
	stop()
	err = cmp.Or(load.Wait(), err)
	r.details = []Detail{idle.detail("puts before the first job"), passes.detail("a pass over the whole queue")}
	return err
}

func (r *run) putFor(ctx context.Context, length time.Duration, latencies *histogram) (puts int64, err error) {
	for began := time.Now(); err == nil && (puts == 0 || time.Since(began) < length) &&
		(r.Count == 0 || puts < r.Count); puts++ {
		called := time.Now()
		err = r.conn(0).put(ctx, "key", r.value)
		latencies.record(time.Since(called))
	}
	return puts, err
}

func nodeName(i int) string { return fmt.Sprint("bench-", i) }

func (f *fleet) register(ctx context.Context, i int) (err error) {
	if f.leases[i], err = f.store.Grant(ctx, hostTTL); err != nil {
		return err
	}
	labels := map[string]string{"muster-bench": "true", "pool": fmt.Sprint(i % nodePools)}
	_, err = agentcalls.RegisterNode(ctx, f.store, &pb.NodeSpec{Name: nodeName(i), Gpus: nodeGPUs, Labels: labels},
		f.leases[i])
	return err
}

func (f *fleet) agent(ctx context.Context, i int) error {
	for version := uint64(0); ; {
		news, err := agentcalls.AwaitAssignments(ctx, f.store, nodeName(i), f.leases[i], version)
		if err != nil {
			return err
		}
		version = news.GetVersion()
		for _, assigned := range news.GetAssignments() {
			job := assigned.GetJob()
			status := &pb.TaskStatus{State: pb.TaskState_TASK_STATE_RUNNING}
			switch {
			case job.GetSpec().GetExperimentName() != f.Prefix:
				status = &pb.TaskStatus{
					State: pb.TaskState_TASK_STATE_EXITED, Failure: "it is a benchmark's simulated node",
				}
			case job.GetStatus().GetState() == pb.JobState_JOB_STATE_STOPPING:
				status.State = pb.TaskState_TASK_STATE_EXITED
			case job.GetTasks()[assigned.GetNodeRank()].GetStatus().GetState() == status.GetState():
				continue
			case assigned.GetNodeRank() == 0:
				f.mu.Lock()
				f.running = append(f.running, job.GetSpec().GetId())
				f.mu.Unlock()
			}
			report := &pb.ReportTask{
				Node: nodeName(i), Lease: int64(f.leases[i]), Job: job.GetSerial(),
				Attempt: job.GetStatus().GetAttempt(), Status: status,
			}
			if err := agentcalls.ReportTask(ctx, f.store, report); err != nil {
				return err
			}
		}
	}
}

// nextJob is most often small, with a tail of gangs, as in published traces.
func (f *fleet) nextJob() *pb.JobSpec {
	asks := &pb.JobResources{
		InstanceCount: 1, GpusPerInstance: []uint32{1, 1, 1, 1, 2, 4, 8}[f.random.IntN(7)],
		NodeLabels: map[string]string{"muster-bench": "true"},
	}
	switch dice := f.random.IntN(20); {
	case dice == 0:
		asks.InstanceCount, asks.GpusPerInstance = uint32(min(2<<f.random.IntN(5), f.Nodes)), nodeGPUs
	case dice < 10:
		asks.NodeLabels["pool"] = fmt.Sprint(f.random.IntN(min(nodePools, f.Nodes)))
	}
	return &pb.JobSpec{
		ExperimentName: f.Prefix, Command: "true", Resources: asks, Team: fmt.Sprint("bench-", f.random.IntN(20)),
		Tier: pb.Tier(f.random.IntN(len(pb.Tier_name))), Priority: pb.Priority(f.random.IntN(len(pb.Priority_name))),
	}
}

// fill submits enough to use every GPU, and then the queue.
func (f *fleet) fill(ctx context.Context) error {
	var specs []*pb.JobSpec
	for gpus := 0; gpus < f.Nodes*nodeGPUs; gpus += specs[len(specs)-1].GetResources().GPUs() {
		specs = append(specs, f.nextJob())
	}
	for range f.Queued {
		specs = append(specs, f.nextJob())
	}
	return each(ctx, len(specs), setUpWidth, func(ctx context.Context, i int) error {
		_, err := f.store.SubmitJob(ctx, specs[i])
		return err
	})
}

func (f *fleet) churn(ctx, over context.Context) error {
	for tick := time.Tick(churnPeriod); over.Err() == nil; <-tick {
		f.mu.Lock()
		var oldest string
		if len(f.running) > 0 {
			oldest, f.running = f.running[0], f.running[1:]
		}
		f.mu.Unlock()
		if oldest == "" {
			continue
		}
		if _, err := f.store.KillJob(ctx, oldest); err != nil && !errors.Is(err, client.ErrNotFound) {
			return err
		}
		if _, err := f.store.SubmitJob(ctx, f.nextJob()); err != nil {
			return err
		}
	}
	return nil
}

// explainLast times whole passes from outside: to explain a job, a member plans for all that are ahead of it.
func (f *fleet) explainLast(ctx, over context.Context, passes *histogram) error {
	last, err := f.store.SubmitJob(ctx, &pb.JobSpec{
		ExperimentName: f.Prefix, Command: "true", Tier: pb.Tier_TIER_SPOT, Priority: pb.Priority_PRIORITY_LOW,
		Resources: &pb.JobResources{
			InstanceCount: uint32(f.Nodes), GpusPerInstance: nodeGPUs,
			NodeLabels: map[string]string{"muster-bench": "true"},
		},
	})
	for more := true; more && err == nil; more = wake.After(over, whyPeriod) {
		called := time.Now()
		_, err = f.store.ExplainJob(ctx, last.GetSpec().GetId())
		passes.record(time.Since(called))
	}
	return err
}

// clear leaves no node and no live job behind, even after an interruption.
func (f *fleet) clear(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, grace)
	defer cancel()
	err := each(ctx, f.Nodes, setUpWidth, func(ctx context.Context, i int) error {
		err := f.store.Revoke(ctx, f.leases[i])
		if err == nil || errors.Is(err, client.ErrLeaseNotFound) {
			err = f.store.RemoveNode(ctx, nodeName(i))
		}
		if errors.Is(err, client.ErrNotFound) {
			return nil
		}
		return err
	})
	var live []string
	for job, failure := range f.store.Jobs(ctx, &pb.ListJobs{
		ExperimentName: f.Prefix, States: []pb.JobState{pb.JobState_JOB_STATE_QUEUED},
	}) {
		live, err = append(live, job.GetSpec().GetId()), cmp.Or(err, failure)
	}
	return cmp.Or(err, each(ctx, len(live), setUpWidth, func(ctx context.Context, i int) error {
		_, err := f.store.StopJob(ctx, live[i])
		return err
	}))
}

// submit times jobs on real agents, one at a time, from submission until they are reported as running.
func (r *run) submit(ctx context.Context) error {
	r.Clients = 1
	if err := r.connect(ctx, 1); err != nil {
		return err
	}
	store := r.conn(0).(nativeConn)
	spec := &pb.JobSpec{ExperimentName: r.Prefix, Command: "sleep 60", Resources: &pb.JobResources{InstanceCount: 1}}
	return r.measure(func() error {
		for !r.timeIsUp() && (r.Count == 0 || r.operations.Load() < r.Count) {
			called := time.Now()
			job, err := store.SubmitJob(ctx, spec)
			if err != nil {
				return err
			}
			id := job.GetSpec().GetId()
			if job, err = store.AwaitJob(ctx, &pb.GetJob{Id: id, Until: pb.JobState_JOB_STATE_RUNNING}); err != nil {
				return err
			}
			if job.GetStatus().GetState().Final() {
				return fmt.Errorf("job %s did not start: %s", id, job.GetStatus().GetReason())
			}
			r.latencies.record(time.Since(called))
			r.operations.Add(1)
			if _, err = store.KillJob(ctx, id); err == nil {
				_, err = store.WaitJob(ctx, id)
			}
			if err != nil {
				return err
			}
		}
		return nil
	})
}
