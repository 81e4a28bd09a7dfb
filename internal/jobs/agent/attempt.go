package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/agent/task"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// attempt is this node's task in one attempt of a job.
type attempt struct {
	// Assignment is the one that started the attempt. It is not updated.
	Assignment *pb.TaskAssignment
	Workspace  workspace.Dir

	number  uint32
	session *session
	log     hclog.Logger

	stopping, killing context.Context
	stop              context.CancelCauseFunc
	skipGrace         context.CancelFunc
	allReady          chan []*pb.Task
	gone              chan struct{} // closed when no process is left on this node
	// over says that the task has returned. peerFailed says that the attempt is being stopped because of a failure.
	over, peerFailed atomic.Bool
	// succeeded says that the attempt is being stopped because the job has done its work.
	succeeded atomic.Bool

	mu       sync.Mutex
	status   *pb.TaskStatus
	logNote  string // is appended to the storage note
	failedAt time.Time
	changed  wake.Signal
}

func newAttempt(ctx context.Context, s *session, assignment *pb.TaskAssignment, number uint32) *attempt {
	job := assignment.GetJob()
	at := &attempt{
		Assignment: assignment, Workspace: workspace.Of(s.dir.path, job.GetSpec().GetId(), job.GetSerial()),
		number: number, session: s, log: s.Logger.With("job", job.GetSpec().GetId(), "attempt", number),
		allReady: make(chan []*pb.Task, 1), gone: make(chan struct{}), status: &pb.TaskStatus{},
		changed: wake.NewSignal(),
	}
	at.stopping, at.stop = context.WithCancelCause(context.WithoutCancel(ctx))
	at.killing, at.skipGrace = context.WithCancel(context.WithoutCancel(ctx))
	return at
}

// Update changes the task's status, which the cluster is told soon after.
func (at *attempt) Update(change func(*pb.TaskStatus)) {
	at.mu.Lock()
	defer at.mu.Unlock()
	change(at.status)
	if at.failedAt.IsZero() && at.status.GetFailure() != "" {
		at.failedAt = time.Now()
	}
	at.changed.Raise()
}

func (at *attempt) snapshot() *pb.TaskStatus {
	at.mu.Lock()
	defer at.mu.Unlock()
	status := proto.CloneOf(at.status)
	if at.logNote != "" {
		status.StorageNote = strings.TrimPrefix(status.StorageNote+"; "+at.logNote, "; ")
	}
	return status
}

// ending reports whether any of the task's processes may have been cut short.
func (at *attempt) ending() bool {
	at.mu.Lock()
	defer at.mu.Unlock()
	return at.stopping.Err() != nil || at.over.Load() || at.status.GetFailure() != ""
}

func (at *attempt) kill(why error) {
	at.skipGrace()
	at.stop(why)
}

// follow acts on the latest version of the assignment.
func (at *attempt) follow(assignment *pb.TaskAssignment) {
	status := assignment.GetJob().GetStatus()
	if status.GetState() == pb.JobState_JOB_STATE_STOPPING {
		at.peerFailed.Store(status.GetNext() == pb.JobState_JOB_STATE_FAILED || status.GetBackoffMs() > 0)
		at.succeeded.Store(status.GetNext() == pb.JobState_JOB_STATE_SUCCEEDED)
		if status.GetKill() {
			at.skipGrace()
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

// run runs the task and its copies to storage. Once ctx has ended, the end of the task is not reported. The cluster
// then treats the task as lost with its node, and restarts the job.
func (at *attempt) run(ctx context.Context) {
	var reporter, saver sync.WaitGroup
	finished := make(chan struct{})
	reporter.Go(func() { at.report(ctx, finished) })
	job := at.Assignment.GetJob()
	release, err := at.session.dir.use(at.Workspace, job.GetStatus().GetSubmittedUnixMs())
	if err == nil && at.stopping.Err() == nil {
		err = at.runTask(ctx, &saver)
	}
	var fault string
	full, isFull := errors.AsType[noRoom](err)
	if isFull {
		at.session.awaitRoom(at, full.bytes)
	}
	if failed := err != nil || at.snapshot().GetFailure() != "" || at.peerFailed.Load(); failed && ctx.Err() == nil {
		fault = at.session.checkHealth(ctx)
	}
	if isFull && fault == "" {
		fault = noRoomFault
	}
	at.kill(nil) // frees the contexts
	at.Update(func(s *pb.TaskStatus) {
		if err != nil {
			s.Failure = strings.ToValidUTF8(fmt.Sprintf("%s could not start the job: %v", at.session.Name, err), "?")
		}
		if _, lost := errors.AsType[lostWork](err); len(job.GetSources()) > 0 {
			s.NodeFault = fault
			s.WorkLost = lost && fault == ""
		}
		s.State = pb.TaskState_TASK_STATE_EXITED
		if s.GetFailure() != "" {
			at.log.Info("task failed", "reason", s.GetFailure())
		} else {
			at.log.Info("task ended")
		}
	})
	close(at.gone)
	saver.Wait()
	release()
	if r, _ := at.session.dir.record(at.Workspace); r.Pending && r.Attempt < at.number {
		at.session.uploadPending.Raise() // the attempt took over an earlier copy, and then never started
	}
	close(finished)
	reporter.Wait()
}

func (at *attempt) runTask(ctx context.Context, saver *sync.WaitGroup) error {
	s, job, rank := at.session, at.Assignment.GetJob(), int(at.Assignment.GetNodeRank())
	var gpus []string
	for _, index := range job.GetTasks()[rank].GetGpus() {
		if int(index) >= len(s.GPUs) {
			return fmt.Errorf("it has no GPU %d", index)
		}
		gpus = append(gpus, s.GPUs[index])
	}
	w := at.acquire(true)
	if err := w.restore(at.stopping); err != nil {
		if w.release(); at.stopping.Err() != nil {
			return nil
		}
		return err
	}
	shutdownLimit := leavingSyncLimit
	saver.Go(func() {
		defer w.release()
		w.save(ctx, shutdownLimit)
		<-at.gone
	})
	at.log.Info("task starting", "node-rank", rank, "gpus", gpus)
	w.supervise(func(stop context.Context) {
		task.Run(stop, at.killing, task.Config{
			Client: s.Client, Lease: s.lease, TTL: s.TTL, Job: job, NodeRank: rank, GPUs: gpus, Workspace: at.Workspace,
			Env: s.Env, Isolation: s.isolation, Mark: s.dir.mark(job), ScratchPrefix: s.dir.scratchPrefix(),
			Update: at.Update, AwaitReady: at.awaitReady, Frontends: s.Frontends, Logger: at.log,
			NoteLogs: func(note string) { at.Update(func(*pb.TaskStatus) { at.logNote = note }) },
		})
	})
	return nil
}

// report sends each new status to the cluster, until finished is closed and the last one is sent. Once leaving has
// ended, it reports only the state of the copy to storage, and does not retry.
func (at *attempt) report(leaving context.Context, finished <-chan struct{}) {
	s := at.session
	ctx, cancel := context.WithCancel(context.WithoutCancel(leaving))
	defer cancel()
	defer context.AfterFunc(leaving, func() {
		<-finished
		awake.Sleep(ctx, goodbyeTimeout)
		cancel()
	})()
	for status := (&pb.TaskStatus{}); ; {
		select {
		case <-at.changed:
		case <-finished:
			if len(at.changed) == 0 {
				return
			}
			<-at.changed
		}
		switch now := at.snapshot(); {
		case leaving.Err() == nil:
			status = now
		case now.GetWork() == nil:
			continue
		default:
			status = proto.CloneOf(status)
			status.StorageNote, status.Work = now.GetStorageNote(), now.GetWork()
		}
		err := agentcalls.ReportTask(ctx, s.Client, &pb.ReportTask{
			Node: s.Name, Lease: s.latestLease.Load(), Job: at.Assignment.GetJob().GetSerial(), Attempt: at.number,
			Status: status,
		})
		switch {
		case err == nil:
			continue
		case leaving.Err() != nil, errors.Is(err, client.ErrNotFound):
			return
		case errors.Is(err, client.ErrFenced): // retry under the next lease
		case errors.Is(err, client.ErrInvalid), errors.Is(err, client.ErrTooLarge):
			// The cluster accepts the status without its details, and then frees the GPUs.
			at.Update(func(s *pb.TaskStatus) {
				s.Ports, s.Services, s.Processes, s.StorageNote = nil, nil, nil, ""
				s.Failure = fmt.Sprint("the cluster refused the task's status: ", err)
			})
			fallthrough
		default:
			at.log.Warn("could not report the task's status; trying again", "error", err)
		}
		at.changed.Raise()
		wake.After(leaving, retryPause)
	}
}
