package task

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/lists"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// flushTimeout is how long the last output may take to reach a log.
	flushTimeout = 5 * time.Second
	// blameTimeout is how long a failure waits for the report of a likelier cause.
	blameTimeout = 3 * time.Second
	// strayTimeout is how long strays may outlast SIGKILL before that is logged.
	strayTimeout = time.Minute
)

// process is something to start.
type process struct {
	// name is the subject of its failure, such as "rank 3".
	name    string
	command []string
	// The job's own variables override defaults, and env overrides those.
	defaults, env []string
	// log is the path of its log; by default the node's.
	log string
	// stdout and stderr, if set, are the paths of logs of one stream each.
	stdout, stderr string
	// dir is its working directory; by default the code's.
	dir string
	// rank is nil if it is none of the job's ranks.
	rank *int
}

// rankProcess returns the process that runs the job's command as one rank.
func (t *task) rankProcess(rank int, env ...string) process {
	return process{
		name: fmt.Sprint("rank ", rank), command: t.command(), rank: &rank,
		env: slices.Concat(t.rankEnvironment(rank), env), log: t.Workspace.Log(rank),
	}
}

// group is processes that were started together.
type group struct {
	*ranks.Group
	processes []process
	node      string
	// leave, if set, gets what is left of the grace period once the task's processes are gone.
	leave func(grace context.Context)
}

// start starts processes, which last until the task ends at the latest.
func (t *task) start(processes ...process) (*group, error) {
	specs := make([]ranks.Spec, len(processes))
	for i, p := range processes {
		var failure error
		open := func(path string, otherwise io.Writer) io.Writer {
			if path == "" {
				return otherwise
			}
			log, err := t.openLog(path)
			failure = cmp.Or(failure, err)
			return log
		}
		specs[i] = ranks.Spec{
			Command: p.command, Env: t.environment(p), Dir: cmp.Or(p.dir, t.Workspace.Code()),
			Stdout: open(p.stdout, io.Discard), Stderr: open(p.stderr, io.Discard), Log: open(p.log, t.nodeLog),
		}
		if failure != nil {
			return nil, fmt.Errorf("open the log of %s on %s: %w", p.name, t.name(), failure)
		}
	}
	g := &group{Group: ranks.Start(specs...), processes: processes, node: t.name()}
	t.groups = append(t.groups, g)
	return g, nil
}

// startWork starts the processes whose success is the node's. The task then counts as running.
func (t *task) startWork(processes ...process) (*group, error) {
	g, err := t.start(processes...)
	if err == nil {
		t.reportProcesses()
		t.advance(pb.TaskState_TASK_STATE_RUNNING)
	}
	return g, err
}

// runWork is startWork, and waits until they have succeeded or one has failed.
func (t *task) runWork(ctx context.Context, processes ...process) error {
	g, err := t.startWork(processes...)
	if err != nil {
		return err
	}
	return g.wait(ctx)
}

// startHelper starts a process that runs until the whole job is done. If it
// fails before that, so does the task.
func (t *task) startHelper(ctx context.Context, p process) (*group, error) {
	g, err := t.start(p)
	if err != nil {
		return nil, err
	}
	t.serving = true
	go func() {
		// It may only be following a rank's failure, which is the better reason to give.
		if err := g.wait(ctx); err != nil && wake.After(ctx, blameTimeout) {
			t.fail(err)
		}
	}()
	return g, nil
}

func (g *group) wait(ctx context.Context) error {
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-g.Done():
	}
	if g.Succeeded() {
		return nil
	}
	first := slices.MinFunc(g.Failures(), func(a, b ranks.Failure) int { return a.At.Compare(b.At) })
	err := fmt.Errorf("%s on %s %s", g.processes[first.Index].name, g.node, first.What)
	if first.LastLines != "" {
		err = fmt.Errorf("%w; its last lines:\n%s", err, first.LastLines)
	}
	return exitError{err, first.Status}
}

// reportProcesses lists every rank of the node. One that the task has not started
// itself, as under mpirun, has no process id.
func (t *task) reportProcesses() {
	listed := lists.Map(t.localRanks, func(rank int) *pb.TaskProcess { return &pb.TaskProcess{Rank: uint32(rank)} })
	for _, g := range t.groups {
		for i, p := range g.processes {
			if p.rank == nil {
				continue
			}
			pid, status := g.Process(i)
			entry := listed[slices.Index(t.localRanks, *p.rank)]
			if entry.Pid = int32(pid); status != nil {
				entry.ExitCode = new(int32(*status))
			}
		}
	}
	t.Update(func(s *pb.TaskStatus) { s.Processes = listed })
}

// endProcesses never gives up: the task's GPUs are not free while it has a process.
func (t *task) endProcesses(kill context.Context) {
	if len(t.groups) == 0 {
		return
	}
	limit := time.Duration(t.spec.GetStopGraceMs()) * time.Millisecond
	grace, cancel := awake.WithTimeout(kill, limit)
	defer cancel()
	if grace.Err() == nil && t.windDown != nil {
		t.windDown(grace)
	}
	if grace.Err() == nil {
		for _, g := range t.groups {
			if t.leaving { // the agent was signalled, and so perhaps was every process
				g.Interrupt(syscall.SIGTERM)
			} else {
				g.InterruptNow(syscall.SIGTERM)
			}
		}
	}
	// Stop the groups concurrently, so that a process that cannot be killed does not delay killing the others.
	var stopping sync.WaitGroup
	for _, g := range t.groups {
		stopping.Go(func() {
			for err := g.Stop(grace); err != nil; err = g.Stop(grace) {
				t.Logger.Error("the job's GPUs stay taken", "error", err)
			}
		})
	}
	stopping.Wait()
	why := fmt.Sprintf("after a grace period of %v, so a save may be incomplete; limits.stop_grace allows more time",
		limit)
	if kill.Err() != nil {
		why = "before its grace period was over, so a save may be incomplete"
	}
	for _, g := range t.groups {
		for _, i := range g.Killed() {
			t.notef("%s was killed %s", g.processes[i].name, why)
		}
		if report := g.Unsignalled(); report != "" {
			t.notef("%s", report)
		}
	}
	uncancelled := context.WithoutCancel(kill)
	for {
		ctx, cancel := context.WithTimeout(uncancelled, strayTimeout)
		_, err := ranks.KillStrays(ctx, setting(MarkName, t.Mark))
		cancel()
		if err == nil {
			break
		}
		t.Logger.Error("the job's GPUs stay taken", "error", err)
		wake.After(uncancelled, time.Second)
	}
	flush, cancel := context.WithTimeout(uncancelled, flushTimeout)
	defer cancel()
	for _, g := range t.groups {
		g.Flush(flush)
	}
	t.reportProcesses()
	for _, g := range t.groups {
		if g.leave != nil {
			g.leave(grace)
		}
	}
}

// poll waits until done, which it calls until that says so or fails.
func poll(ctx context.Context, done func() (bool, error)) error {
	for {
		if finished, err := done(); finished || err != nil {
			return err
		}
		if !wake.After(ctx, pollPeriod) {
			return context.Cause(ctx)
		}
	}
}
