package jobs

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/muster/muster/proto/muster/v1"
)

// An attempt goes through STARTING, RUNNING and STOPPING, and ends only when every task has exited or been lost. So a
// job never has two attempts on live nodes.
//
// The functions here that take an edited job modify it in place. settle then stores it.

const (
	startLimitMillis = 10 * 60 * 1000
	// overdueMillis is how long past its grace period a job may take to stop before it counts as overdue.
	overdueMillis      = 2 * 60 * 1000
	firstBackoffMillis = 1000
	maxBackoffMillis   = 30_000
	// lostNodeRestarts is how often a job without max_restarts is restarted after losing a node.
	lostNodeRestarts = 3
	keptAttempts     = 10
)

func (t *Table) start(edited *job, tasks []*pb.Task, shared bool) {
	if t.followsWork() {
		tasks = edited.assignNodeRanks(tasks)
	}
	s := edited.Status
	s.State = starting
	s.Attempt++
	s.Shared = shared
	s.Reason, s.ExitCode, s.BackoffMs = "", 0, 0
	s.PlacedMs = t.host.Now()
	s.StartedUnixMs = cmp.Or(s.StartedUnixMs, t.host.UnixMillis())
	t.allowTimeToStart(edited)
	edited.Tasks = tasks
	for rank := range tasks {
		t.allocate(edited, rank)
	}
	t.notifyAgents(edited)
	t.save(edited)
}

func (t *Table) allowTimeToStart(edited *job) {
	s := edited.Status
	s.DeadlineMs = t.host.Now() + startLimitMillis
	if limit := edited.timeLimit(); limit != 0 {
		s.DeadlineMs = min(s.DeadlineMs, limit)
	}
}

// timeLimit returns when the current attempt reaches the job's timeout, or zero if it has none.
func (j *job) timeLimit() int64 {
	if j.Spec.GetTimeoutMs() == 0 {
		return 0
	}
	return j.Status.GetPlacedMs() + j.Spec.GetTimeoutMs() - j.Status.GetRanMs()
}

func (j *job) timeLimitText() string {
	return "it reached its time limit of " + seconds(j.Spec.GetTimeoutMs())
}

func (t *Table) stop(edited *job, next pb.JobState, reason string) {
	s := edited.Status
	if s.State != stopping {
		s.State, s.DeadlineMs = stopping, t.host.Now()+edited.Spec.GetStopGraceMs()+overdueMillis
		t.notifyAgents(edited)
	}
	s.Next, s.Reason = next, truncateReason(reason)
}

// fail stops an attempt. The job is requeued if it has a restart left, and otherwise fails.
func (t *Table) fail(edited *job, reason string, nodeLost bool) {
	s, allowed := edited.Status, edited.Spec.GetMaxRestarts()
	if nodeLost && edited.Spec.MaxRestarts == nil {
		allowed = lostNodeRestarts
	}
	switch {
	case s.Restarts < allowed:
		s.BackoffMs = min(int64(firstBackoffMillis)<<min(s.Restarts, 16), maxBackoffMillis)
		s.Restarts++
		t.stop(edited, queued, reason)
	case s.Restarts > 0:
		t.stop(edited, failed, fmt.Sprintf("%s, after %s", reason, count(int(s.Restarts), "restart")))
	default:
		t.stop(edited, failed, reason)
	}
}

func (t *Table) evict(j *job, reason string) {
	edited := j.edit()
	edited.Status.Evictions++
	t.stop(edited, queued, reason)
	t.settle(edited)
}

// settle advances the job's state to match its tasks' states, and stores the job.
func (t *Table) settle(edited *job) {
	s := edited.Status
	if s.State == starting && edited.reached(taskRunning) {
		s.State, s.DeadlineMs = running, edited.timeLimit()
	}
	if s.State == running && edited.reached(taskServing) {
		t.stop(edited, succeeded, "")
	}
	if s.State == stopping && edited.reached(taskExited) && !t.awaitSave(edited) {
		t.endAttempt(edited)
	}
	t.save(edited)
}

func (t *Table) endAttempt(edited *job) {
	s := edited.Status
	ended := &pb.JobAttempt{Number: s.Attempt, Reason: s.Reason, EndedUnixMs: t.host.UnixMillis()}
	for _, task := range edited.Tasks {
		ended.Nodes = append(ended.Nodes, task.GetNode())
	}
	edited.History = append(slices.Clone(edited.History[max(len(edited.History)+1-keptAttempts, 0):]), ended)
	next := s.Next
	s.RanMs += t.host.Now() - s.PlacedMs
	s.Next, s.Kill, s.Saving = 0, false, false
	switch limit := edited.Spec.GetTimeoutMs(); {
	case next != queued:
		t.end(edited, next, s.Reason)
	case limit > 0 && s.RanMs >= limit:
		t.end(edited, timedOut, edited.timeLimitText())
	case s.BackoffMs > 0:
		s.State, s.DeadlineMs = queued, t.host.Now()+s.BackoffMs
	default:
		s.State, s.DeadlineMs = queued, 0
	}
}

func (t *Table) end(edited *job, state pb.JobState, reason string) {
	s := edited.Status
	s.State, s.Reason = state, truncateReason(reason)
	s.EndedUnixMs = t.host.UnixMillis()
	s.DeadlineMs = t.host.Now() + keepMillis
	s.AwaitedNodes = nil
	edited.dropSecrets()
}

func (t *Table) cancel(user string, stop *pb.StopJob) (*pb.JobResult, *pb.Error) {
	j, err := t.findJob(stop.GetId())
	if err != nil {
		return nil, err
	}
	if j.state().Final() {
		return &pb.JobResult{Job: j.Job}, nil
	}
	edited, reason := j.edit(), "stopped"
	if stop.GetKill() {
		reason = "killed"
	}
	if user != "" {
		reason += " by " + user
	} else {
		reason += " on request"
	}
	switch next := j.Status.GetNext(); {
	case j.state() == queued:
		t.end(edited, cancelled, reason)
	case j.Status.GetSaving(): // the final state is already decided; only the last upload is pending
	case next != succeeded && next != timedOut && (next != cancelled || !j.Status.GetKill()):
		t.stop(edited, cancelled, reason)
	}
	if edited.state() == stopping && stop.GetKill() && !j.Status.GetKill() {
		edited.Status.Kill = true
		t.notifyAgents(edited)
	}
	t.settle(edited)
	return &pb.JobResult{Job: edited.Job}, nil
}

func (t *Table) deadlinePassed(j *job) {
	edited := j.edit()
	switch limit := j.timeLimit(); {
	case j.Status.GetSaving():
		t.endAttempt(edited)
	case j.backingOff() || j.state() == stopping:
		edited.Status.DeadlineMs = 0
	case j.state() == queued:
		t.end(edited, failed, fmt.Sprintf("its queue timeout of %s passed before it could get %s",
			seconds(j.Spec.GetQueueTimeoutMs()), j.shape))
	case limit != 0 && limit <= t.host.Now():
		t.stop(edited, timedOut, j.timeLimitText())
	default:
		t.fail(edited, fmt.Sprintf("it had not started on %s after %s",
			joinNames(j.nodesBefore(taskRunning)), seconds(startLimitMillis)), false)
	}
	t.settle(edited)
}

func (t *Table) report(report *pb.ReportTask) *pb.Error {
	if _, err := t.heldNode(report.GetNode(), report.GetLease()); err != nil {
		return err
	}
	j := t.job(report.GetJob())
	if j == nil || j.Status.GetAttempt() != report.GetAttempt() {
		return nil
	}
	rank := slices.IndexFunc(j.Tasks, func(task *pb.Task) bool { return task.GetNode() == report.GetNode() })
	if rank < 0 {
		return nil
	}
	was, status := j.Tasks[rank].GetStatus(), cmp.Or(report.GetStatus(), &pb.TaskStatus{})
	edited := j.edit()
	switch {
	case t.followsWork() && was.GetState() >= taskExited && status.GetWork() != nil:
		note, work := status.GetStorageNote(), status.GetWork()
		status = proto.CloneOf(was)
		status.StorageNote, status.Work = note, work
	case status.GetState() < was.GetState():
		return nil
	case was.GetState() == taskExited:
		note := status.GetStorageNote()
		status = proto.CloneOf(was)
		status.StorageNote = note
	case status.GetState() == taskExited:
		t.deallocate(j, rank)
	}
	edited.setTask(rank, status)
	if j.state().Final() {
		edited.dropSecrets()
	}
	switch {
	case !j.active():
	case t.followsWork() && status.GetWorkLost():
		t.stop(edited, failed, fmt.Sprintf("on node %s: %s", report.GetNode(), status.GetFailure()))
	case status.GetFailure() != "" || status.GetExitCode() != 0:
		edited.Status.ExitCode = status.GetExitCode()
		cause := cmp.Or(status.GetFailure(), fmt.Sprint("the command exited with status ", status.GetExitCode()))
		t.fail(edited, fmt.Sprintf("on node %s: %s", report.GetNode(), cause), false)
	case !j.reached(taskReady) && edited.reached(taskReady):
		t.notifyAgents(edited)
	}
	if t.followsWork() && edited.state() == starting && status.GetRestoreNote() != was.GetRestoreNote() {
		t.allowTimeToStart(edited)
	}
	if t.followsWork() && status.GetNodeFault() != "" && was.GetNodeFault() == "" {
		t.blameNode(edited, report.GetNode(), status.GetNodeFault())
	}
	t.settle(edited)
	return nil
}

func (t *Table) taskLost(j *job, rank int, reason string, mayBeAlive bool) {
	t.deallocate(j, rank)
	edited, status := j.edit(), &pb.TaskStatus{}
	proto.Merge(status, j.Tasks[rank].GetStatus())
	status.State = taskLost
	edited.setTask(rank, status)
	if t.followsWork() && mayBeAlive && j.hasAbsoluteOutput() {
		edited.Status.AwaitedNodes = append(edited.Status.AwaitedNodes, j.Tasks[rank].GetNode())
	}
	// When a node dies, its peers usually fail before its lease expires. The lost node is then the real cause, and may
	// allow a restart that the peers' failure did not.
	switch s := edited.Status; {
	case j.active() || s.Next == failed:
		s.ExitCode = 0
		t.fail(edited, reason, true)
	case s.Next == queued && s.BackoffMs > 0:
		s.ExitCode, s.Reason = 0, reason
	}
	t.settle(edited)
}
