// Package task runs one node's part in one attempt of a job: its ranks, what its
// distribution needs beside them, and its services.
package task

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/grpc"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/agent/task/sandbox"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/util/ports"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// MarkName is the variable by which a task's processes are known.
	MarkName = "MUSTER_PROCESS_MARK"

	maxFailureBytes = 4 << 10
	pollPeriod      = 25 * time.Millisecond
)

// ErrLeaving is the cause of a stop that the job's other nodes have not been told of.
var ErrLeaving = errors.New("the agent is shutting down")

// A distribution is a way to start a job's processes so that they find each other.
type distribution interface {
	// ranks returns the global ranks that this node runs.
	ranks(t *task) []int
	// ports names what this node is to listen on, and gives each port's number if
	// the job fixes it. Every node knows every other's by the time of run.
	ports(t *task) map[string]uint32
	// run starts the node's processes through t, and returns when its work is done
	// or has failed, or ctx ends. Ending the processes is not its concern.
	run(ctx context.Context, t *task) error
}

var distributions = map[pb.Distribution_Type]distribution{
	pb.Distribution_TYPE_NONE:       plain{},
	pb.Distribution_TYPE_PYTORCH:    pytorch{},
	pb.Distribution_TYPE_TENSORFLOW: tensorflow{},
	pb.Distribution_TYPE_MPI:        mpi{},
	pb.Distribution_TYPE_RAY:        ray{},
	pb.Distribution_TYPE_EGGROLL:    deepspeed{},
}

// Frontends serve the protocols in which a job's ranks talk to their store. PyTorch's and Eggroll's jobs need them.
type Frontends struct {
	Proxy membership.Proxy
	// RegisterEggrollStore adds Eggroll's store service to a server.
	RegisterEggrollStore func(grpc.ServiceRegistrar, backend.Backend)
}

// Config describes a task.
type Config struct {
	Client *client.Client
	// Lease is the agent's, and TTL its length.
	Lease client.LeaseID
	TTL   time.Duration

	Job      *pb.Job
	NodeRank int
	// GPUs are the task's, as CUDA names them.
	GPUs      []string
	Workspace workspace.Dir
	// Env is what the job inherits.
	Env       []string
	Isolation Isolation
	// Mark is the value of MarkName. No other task's may begin with it.
	Mark string
	// ScratchPrefix begins the name of the task's temporary directory.
	ScratchPrefix string

	// Update changes the status that the cluster is told. It does not block.
	Update func(change func(*pb.TaskStatus))
	// NoteLogs says on the job what its logs have lost. It does not block.
	NoteLogs func(note string)
	// AwaitReady returns the job's tasks once each has chosen its ports.
	AwaitReady func(context.Context) ([]*pb.Task, error)
	Frontends  Frontends
	Logger     hclog.Logger
}

// task is one call of Run.
type task struct {
	Config
	spec       *pb.JobSpec
	peers      []*pb.Task // this one included
	localRanks []int
	own        map[string]uint32 // this node's ports
	scratch    string
	sandbox    *sandbox.Sandbox // nil if the node has none
	nodeLog    *logFile
	lost       lostOutput
	// fail ends the context of the distribution's run.
	fail context.CancelCauseFunc

	groups  []*group
	serving bool // a helper runs, which other nodes may need
	// windDown, if set, has the first use of the grace period. It is for helpers
	// whose end would take the ranks' time to save their work.
	windDown func(grace context.Context)
	// leaving means that this node alone was told to stop.
	leaving  bool
	cleanups []func()
}

// Run runs the task until it has done its work, has failed, or stop ends. Its
// processes then get SIGTERM, and SIGKILL after the job's grace period or when
// kill ends. Run returns only when every one of them is gone.
func Run(stop, kill context.Context, cfg Config) {
	ctx, fail := context.WithCancelCause(stop)
	t := &task{Config: cfg, spec: cfg.Job.GetSpec(), peers: cfg.Job.GetTasks(), own: map[string]uint32{}, fail: fail}
	err := t.work(ctx)
	if ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	fail(nil)
	switch {
	case stop.Err() != nil:
		t.notef("stopping: %v", context.Cause(stop))
	case err != nil:
		t.reportFailure(err)
	}
	t.leaving = errors.Is(context.Cause(stop), ErrLeaving)
	t.endProcesses(kill)
	for i := len(t.cleanups) - 1; i >= 0; i-- {
		t.cleanups[i]()
	}
	t.reportLostOutput()
}

func (t *task) work(ctx context.Context) (err error) {
	kind := t.spec.GetDistribution().GetType()
	d, known := distributions[kind]
	if !known {
		return fmt.Errorf("the agent of %s cannot run a distribution of %v", t.name(), kind)
	}
	if err := t.checkAddresses(); err != nil {
		return err
	}
	if err := t.prepare(d); err != nil {
		return fmt.Errorf("%s could not prepare the job: %w", t.name(), err)
	}
	if len(t.peers) == 1 {
		t.peers = []*pb.Task{{Node: t.name(), Address: t.address(), Status: &pb.TaskStatus{Ports: t.own}}}
	} else {
		t.advance(pb.TaskState_TASK_STATE_READY)
		peers, err := t.AwaitReady(ctx)
		if err != nil {
			return err
		}
		t.peers = peers
	}
	t.startServices(ctx)
	if err := d.run(ctx, t); err != nil || !t.serving {
		return err
	}
	t.advance(pb.TaskState_TASK_STATE_SERVING)
	<-ctx.Done()
	return nil
}

func (t *task) prepare(d distribution) (err error) {
	t.localRanks = d.ranks(t)
	if err := t.Workspace.Prepare(t.localRanks...); err != nil {
		return err
	}
	if err := t.Workspace.PrepareOutputs(t.spec); err != nil {
		return err
	}
	if t.nodeLog, err = t.openLog(t.Workspace.NodeLog()); err != nil {
		return err
	}
	t.reserveRoom()
	t.notef("attempt %d on %s, node %d of %d, with GPUs [%s]",
		t.attempt(), t.name(), t.NodeRank, len(t.peers), strings.Join(t.GPUs, ","))
	for _, rank := range t.localRanks { // a rank's log shows where it runs, so it is there from the start
		if _, err := t.openLog(t.Workspace.Log(rank)); err != nil {
			return err
		}
	}
	if err := t.makeScratch(); err != nil {
		return err
	}
	if err := t.isolate(); err != nil {
		return err
	}
	for name, number := range d.ports(t) {
		if t.own[name], err = t.allocate(number); err != nil {
			return err
		}
	}
	t.Update(func(s *pb.TaskStatus) { s.Ports = t.own })
	t.reportProcesses()
	return nil
}

// allocate sets a port aside for as long as the task lasts, unless one is fixed.
func (t *task) allocate(fixed uint32) (uint32, error) {
	if fixed != 0 {
		return fixed, nil
	}
	port, err := ports.Reserve()
	if err != nil {
		return 0, err
	}
	t.atEnd(port.Release)
	return uint32(port.Number), nil
}

// atEnd has cleanup called once the task's processes are gone.
func (t *task) atEnd(cleanup func()) { t.cleanups = append(t.cleanups, cleanup) }

// notef tells the job's user something.
func (t *task) notef(format string, args ...any) {
	_, _ = fmt.Fprintf(t.nodeLog, "%s muster: %s\n", time.Now().Format(time.RFC3339), fmt.Sprintf(format, args...))
}

func (t *task) advance(state pb.TaskState) {
	t.Update(func(s *pb.TaskStatus) { s.State = max(s.GetState(), state) })
}

// exitError is a failure that has a process's exit status.
type exitError struct {
	error
	status int
}

func (t *task) reportFailure(err error) {
	t.notef("failed: %v", err)
	exit, _ := errors.AsType[exitError](err)
	t.Update(func(s *pb.TaskStatus) { s.Failure, s.ExitCode = clip(err.Error(), maxFailureBytes), int32(exit.status) })
}

// clip keeps both ends of a text: what failed, and its last words.
func clip(text string, limit int) string {
	if len(text) > limit {
		text = text[:limit/4] + " ... " + text[len(text)-limit*3/4:]
	}
	return strings.ToValidUTF8(text, "?")
}

func (t *task) name() string    { return t.peers[t.NodeRank].GetNode() }
func (t *task) address() string { return t.peers[t.NodeRank].GetAddress() }
func (t *task) attempt() uint32 { return t.Job.GetStatus().GetAttempt() }

// perNode is how many ranks each node has, where all have the same.
func (t *task) perNode() int {
	return max(int(t.spec.GetDistribution().GetProcessCountPerInstance()), 1)
}

func sequence(first, count int) []int {
	numbers := make([]int, count)
	for i := range numbers {
		numbers[i] = first + i
	}
	return numbers
}
