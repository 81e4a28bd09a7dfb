package agent

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

const upkeepPeriod = 10 * time.Minute

// maintain looks after the workspaces that no attempt is using: it finishes pending uploads, and deletes what is old.
// It returns when ctx ends. The uploads go on until leaving ends.
func (s *session) maintain(ctx, leaving context.Context) {
	// ended caches the jobs that have ended. A job that the cluster has forgotten is nil.
	ended := map[workspace.Dir]*pb.Job{}
	for ctx.Err() == nil {
		entries, err := workspace.List(s.dir.path)
		spare, stillEnded := map[workspace.Dir]bool{}, map[workspace.Dir]*pb.Job{}
		for _, entry := range entries {
			job, known := ended[entry.Dir]
			if !known && !s.dir.used(entry.Dir) {
				job, known = s.review(ctx, leaving, entry)
			}
			if known {
				stillEnded[entry.Dir] = job
				spare[entry.Dir] = s.dir.isSpare(entry.Dir, job)
			} else if r, _ := s.dir.record(entry.Dir); r.Saved && len(laterWork(job, r)) > 0 {
				spare[entry.Dir] = true
			}
		}
		if ended = stillEnded; ctx.Err() != nil {
			return
		}
		removed, failure := s.dir.prune(ctx, s.KeepFor, s.KeepBytes, spare)
		for _, w := range removed {
			s.Logger.Info("deleted an old workspace", "path", string(w))
		}
		if err = errors.Join(err, failure); err != nil {
			s.Logger.Warn("could not delete old workspaces", "error", err)
		}
		select {
		case <-time.After(upkeepPeriod):
		case <-s.uploadPending:
		case <-ctx.Done():
		}
	}
}

// review starts a workspace's pending upload, if it has one. It reports whether the job has ended, with no upload left.
func (s *session) review(ctx, leaving context.Context, entry workspace.Entry) (_ *pb.Job, done bool) {
	assignment, err := s.assignmentOf(ctx, entry)
	job := assignment.GetJob()
	if ctx.Err() != nil {
		return nil, false
	}
	r, recorded := s.dir.record(entry.Dir)
	if !recorded && job != nil {
		r = s.adopt(entry.Dir, job)
	}
	// A pending upload still gets one try, because it includes the logs.
	if !r.Superseded && (!r.Pending || r.Failing) && isSuperseded(job, r) {
		_ = s.dir.updateRecord(entry.Dir, func(now *record) { // it is kept in memory in any case
			if now.Attempt == r.Attempt {
				now.Pending, now.Superseded = false, true
			}
		})
		r.Pending = false
	}
	switch {
	case r.Pending && job != nil:
		s.resume(leaving, assignment, r)
	case r.Pending:
		s.Logger.Warn("a workspace is not all saved to storage, and the cluster does not give its job",
			"path", string(entry.Dir), "error", err)
		if !r.Failing { // writing the record would reset the workspace's age
			_ = s.dir.updateRecord(entry.Dir, func(r *record) { r.Failing = true }) // it is kept in memory in any case
		}
		return nil, err == nil
	case err != nil:
		s.Logger.Warn("keeping a workspace whose job may not have ended", "path", string(entry.Dir), "error", err)
	default:
		return job, job == nil || job.GetStatus().GetState().Final()
	}
	return nil, false
}

// isSuperseded reports whether a later attempt has taken over a workspace's files, and has then saved them or
// succeeded.
func isSuperseded(job *pb.Job, r record) bool {
	succeeded := job.GetStatus().GetState() == pb.JobState_JOB_STATE_SUCCEEDED
	return r.Attempt > 0 && slices.ContainsFunc(laterWork(job, r), func(work *pb.TaskWork) bool {
		return succeeded || work.GetSave() == pb.TaskWork_SAVE_DONE
	})
}

// laterWork returns what is known of the attempts that have taken a workspace's files over.
func laterWork(job *pb.Job, r record) (later []*pb.TaskWork) {
	if job.GetSpec().RanksMove() { // its files may have gone to several tasks
		return nil
	}
	rank, tasks, sources := int(r.NodeRank), job.GetTasks(), job.GetSources()
	if rank < len(tasks) && job.GetStatus().GetAttempt() > r.Attempt {
		later = append(later, tasks[rank].GetStatus().GetWork())
	}
	if rank < len(sources) && sources[rank].GetAttempt() > r.Attempt {
		later = append(later, sources[rank].GetWork())
	}
	return slices.DeleteFunc(later, func(work *pb.TaskWork) bool { return work == nil })
}

// assignmentOf returns nil, and no error, if the cluster has no such job.
func (s *session) assignmentOf(ctx context.Context, entry workspace.Entry) (assignment *pb.TaskAssignment, _ error) {
	resp, err := s.Client.Do(ctx, ops.GetAssignment(s.Name, int64(s.lease), entry.Serial))
	if found := resp.GetJobs().GetAssignments().GetAssignments(); len(found) > 0 {
		assignment = found[0]
	} else if !errors.Is(err, client.ErrNotFound) {
		// A first-release cluster has only this query. It returns no secrets, and access control refuses it to agents.
		assignment = &pb.TaskAssignment{}
		assignment.Job, err = s.Client.Job(ctx, entry.Job)
	}
	if err != nil && !errors.Is(err, client.ErrNotFound) {
		return nil, err
	}
	job := assignment.GetJob()
	if job.GetSerial() != entry.Serial || job.GetSpec().GetId() != entry.Job || !belongsTo(entry.Dir, job) {
		return nil, nil
	}
	return assignment, nil
}

// adopt writes a record for a workspace of the first release, if the job's latest attempt ran in it.
func (s *session) adopt(w workspace.Dir, job *pb.Job) (r record) {
	rank := slices.IndexFunc(job.GetTasks(), func(task *pb.Task) bool { return task.GetNode() == s.Name })
	if rank < 0 || job.GetSpec().GetCheckpointStorage() == nil {
		return r
	}
	status := job.GetTasks()[rank].GetStatus()
	if status.GetState() < pb.TaskState_TASK_STATE_EXITED || len(status.GetProcesses()) == 0 {
		return r
	}
	saved := strings.HasPrefix(status.GetStorageNote(), pb.StorageSaved)
	_ = s.dir.updateRecord(w, func(now *record) { // it is kept in memory in any case
		if now.Attempt == 0 {
			*now = record{
				Attempt: job.GetStatus().GetAttempt(), NodeRank: uint32(rank), Pending: !saved, Saved: saved,
				Running: !saved && job.GetStatus().GetState() != pb.JobState_JOB_STATE_SUCCEEDED,
			}
		}
		r = *now
	})
	return r
}

// resume makes the last copy of a task that is gone, unless an attempt is using the workspace.
func (s *session) resume(leaving context.Context, assignment *pb.TaskAssignment, r record) {
	job := assignment.GetJob()
	at := newAttempt(leaving, s, assignment, r.Attempt)
	at.kill(nil)
	close(at.gone)
	s.attempts.Go(func() {
		release, _ := s.dir.use(at.Workspace, job.GetStatus().GetSubmittedUnixMs()) // it already exists
		defer release()
		w := at.acquire(false)
		if w == nil {
			return
		}
		if r, _ = s.dir.record(at.Workspace); !r.Pending || r.Attempt != at.number || w.outputs == nil {
			w.release()
			return
		}
		at.log.Info("finishing a last copy to storage")
		w.outputs.SetCutOff(r.CutOff)
		w.updateRecord(func(r *record) { r.Failing = false })
		at.status.State = pb.TaskState_TASK_STATE_EXITED
		var earlier *pb.TaskWork
		if tasks := job.GetTasks(); int(r.NodeRank) < len(tasks) && tasks[r.NodeRank].GetNode() == s.Name {
			earlier = tasks[r.NodeRank].GetStatus().GetWork()
		}
		if earlier == nil && int(r.NodeRank) < len(job.GetSources()) && !job.GetSpec().RanksMove() {
			earlier = job.GetSources()[r.NodeRank].GetWork()
		}
		w.announce(r.Written || earlier.GetWritten(), earlier.GetFolders())
		finished := make(chan struct{})
		go func() {
			defer close(finished)
			defer w.release()
			w.save(leaving, 0)
		}()
		at.report(leaving, finished)
		<-finished
	})
}
