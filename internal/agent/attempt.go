package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/agent/task"
	"github.com/muster/muster/internal/job/workspace"
	"github.com/muster/muster/internal/plumbing/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A companion works on an attempt's workspace, during the attempt and after it.
// It holds no GPUs, and the workspace is kept until it returns. ctx ends when the
// agent is told to leave, which waits for it: what it does after that must be bounded.
type companion func(ctx context.Context, at *attempt)

// attempt is this node's task in one attempt of a job.
type attempt struct {
	// Assignment is as it was at the start.
	Assignment *pb.TaskAssignment
	Workspace  workspace.Dir

	session *session
	log     hclog.Logger

	stopping, killing context.Context
	stop              context.CancelCauseFunc
	hurry             context.CancelFunc
	allReady          chan []*pb.Task
	gone              chan struct{} // closed when no process is left on this node

	mu      sync.Mutex
	status  *pb.TaskStatus
	logNote string // follows the status's own note
	changed wake.Signal
}

func newAttempt(ctx context.Context, s *session, assignment *pb.TaskAssignment) *attempt {
	job := assignment.GetJob()
	at := &attempt{
		Assignment: assignment, Workspace: workspace.Of(s.dir.path, job.GetSpec().GetId(), job.GetSerial()),
		session: s, log: s.Logger.With("job", job.GetSpec().GetId(), "attempt", job.GetStatus().GetAttempt()),
		allReady: make(chan []*pb.Task, 1), gone: make(chan struct{}), status: &pb.TaskStatus{}, changed: wake.NewSignal(),
	}
	at.stopping, at.stop = context.WithCancelCause(context.WithoutCancel(ctx))
	at.killing, at.hurry = context.WithCancel(context.WithoutCancel(ctx))
	return at
}

// Update changes the task's status, which the cluster is told soon after.
func (at *attempt) Update(change func(*pb.TaskStatus)) {
	at.mu.Lock()
	defer at.mu.Unlock()
	change(at.status)
	at.changed.Raise()
}

func (at *attempt) kill(why error) {
	at.hurry()
	at.stop(why)
}

// follow acts on the latest form of the assignment.
func (at *attempt) follow(assignment *pb.TaskAssignment) {
	status := assignment.GetJob().GetStatus()
	if status.GetState() == pb.JobState_JOB_STATE_STOPPING {
		if status.GetKill() {
			at.hurry()
		}
		at.stop(errors.New(cmp.Or(status.GetReason(), "the job is over")))
	} else if assignment.GetAllReady() {
		select {
		case at.allReady <- assignment.GetJob().GetTasks():
		default:
		}
	}
}

func (at *attempt) awaitReady(ctx context.Context) ([]*pb.Task, error) {
	select {
	case tasks := <-at.allReady:
		return tasks, nil
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// run runs the task and its companions. Once ctx has ended nothing more is
// reported, so the task is lost with the node, and its job restarts.
func (at *attempt) run(ctx context.Context) {
	var reporter, companions sync.WaitGroup
	finished := make(chan struct{})
	reporter.Go(func() { at.report(ctx, finished) })
	release, err := at.session.dir.use(at.Workspace, at.Assignment.GetJob().GetStatus().GetSubmittedUnixMs())
	if err == nil && at.stopping.Err() == nil {
		for _, accompany := range at.session.companions {
			companions.Go(func() { accompany(ctx, at) })
		}
		err = at.runTask()
	}
	at.kill(nil) // frees the contexts
	at.Update(func(s *pb.TaskStatus) {
		if err != nil {
			s.Failure = fmt.Sprintf("%s could not start the job: %v", at.session.Name, err)
		}
		s.State = pb.TaskState_TASK_STATE_EXITED
		if s.GetFailure() != "" {
			at.log.Info("task failed", "reason", s.GetFailure())
		} else {
			at.log.Info("task ended")
		}
	})
	close(at.gone)
	companions.Wait()
	release()
	close(finished)
	reporter.Wait()
}

func (at *attempt) runTask() error {
	s, job, rank := at.session, at.Assignment.GetJob(), int(at.Assignment.GetNodeRank())
	var gpus []string
	for _, index := range job.GetTasks()[rank].GetGpus() {
		if int(index) >= len(s.GPUs) {
			return fmt.Errorf("it has no GPU %d", index)
		}
		gpus = append(gpus, s.GPUs[index])
	}
	at.log.Info("task starting", "node-rank", rank, "gpus", gpus)
	task.Run(at.stopping, at.killing, task.Config{
		Client: s.Client, Lease: s.lease, TTL: s.TTL, Job: job, NodeRank: rank, GPUs: gpus, Workspace: at.Workspace, Env: s.Env,
		Mark: s.dir.mark(job), ScratchPrefix: s.dir.scratchPrefix(), Update: at.Update, AwaitReady: at.awaitReady, Logger: at.log,
		Isolation: s.isolation, NoteLogs: func(note string) { at.Update(func(*pb.TaskStatus) { at.logNote = note }) },
	})
	return nil
}

// report keeps the cluster told of the latest status, until finished is closed and it has the last.
func (at *attempt) report(ctx context.Context, finished <-chan struct{}) {
	s, job := at.session, at.Assignment.GetJob()
	for {
		select {
		case <-at.changed:
		case <-finished:
			if len(at.changed) == 0 {
				return
			}
			<-at.changed
		}
		if ctx.Err() != nil {
			return
		}
		at.mu.Lock()
		status := proto.CloneOf(at.status)
		if at.logNote != "" {
			status.StorageNote = strings.TrimPrefix(status.StorageNote+"; "+at.logNote, "; ")
		}
		at.mu.Unlock()
		err := s.Client.ReportTask(ctx, &pb.ReportTask{
			Node: s.Name, Lease: int64(s.lease), Job: job.GetSerial(), Attempt: job.GetStatus().GetAttempt(), Status: status,
		})
		switch {
		case err == nil:
		case ctx.Err() != nil, errors.Is(err, client.ErrFenced), errors.Is(err, client.ErrNotFound):
			return
		case errors.Is(err, client.ErrInvalid), errors.Is(err, client.ErrTooLarge):
			// Without the details it will be taken, and the GPUs will not stay held.
			at.Update(func(s *pb.TaskStatus) {
				s.Ports, s.Services, s.Processes, s.StorageNote = nil, nil, nil, ""
				s.Failure = fmt.Sprint("the cluster refused the task's status: ", err)
			})
			fallthrough
		default:
			at.log.Warn("could not report the task's status; trying again", "error", err)
			at.changed.Raise()
			wake.After(ctx, retryPause)
		}
	}
}
