package jobs

import (
	"fmt"
	"slices"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// This file has the rules that move a job's files with it, and that keep a node's fault from counting against the job.
// They apply from cluster version 2. An agent that reports no TaskWork is never waited for.

const (
	// saveLimitMillis is a little over the hour for which an agent retries the final upload.
	saveLimitMillis = 65 * 60 * 1000
	// freeRequeues is small, since it may be the job that fills each node's disk.
	freeRequeues = 3
)

func (t *Table) followsWork() bool { return t.host.Version() >= 2 }

// sourceCount is how many entries of the job's sources belong to a task.
func (j *job) sourceCount(task *pb.Task) int {
	if j.Spec.RanksMove() {
		return len(task.GetGpus())
	}
	return 1
}

// assignNodeRanks records where the files of the attempt that has ended are, and returns the next attempt's tasks in
// the order of their node ranks.
func (j *job) assignNodeRanks(tasks []*pb.Task) []*pb.Task {
	needed := 0
	for _, task := range tasks {
		needed += j.sourceCount(task)
	}
	sources := slices.Clone(j.Sources)
	for len(sources) < max(needed, len(j.Tasks)) {
		sources = append(sources, &pb.WorkSource{})
	}
	rank := 0
	for _, task := range j.Tasks {
		s := task.GetStatus()
		source := &pb.WorkSource{
			Node: task.GetNode(), Attempt: j.Status.GetAttempt(), Work: s.GetWork(), Lost: s.GetState() == taskLost,
		}
		for range j.sourceCount(task) {
			// An agent of the first release fetches nothing, so its task does not replace known checkpoints.
			ran := len(s.GetProcesses()) > 0 && !sources[rank].GetWork().GetWritten()
			mayHaveRun := source.Lost && sources[rank].GetNode() == ""
			if s.GetWork() != nil || ran || mayHaveRun {
				sources[rank] = source
			}
			rank++
		}
	}
	j.Sources = sources
	return j.orderBySource(tasks, sources[:needed])
}

// orderBySource gives a node the rank whose files it already has, where that is possible.
func (j *job) orderBySource(tasks []*pb.Task, sources []*pb.WorkSource) (ordered []*pb.Task) {
	hasFiles, unplaced := map[string]bool{}, map[string]*pb.Task{}
	for _, source := range sources {
		hasFiles[source.GetNode()] = true
	}
	var newcomers, holders []*pb.Task
	for _, task := range tasks {
		unplaced[task.GetNode()] = task
		if hasFiles[task.GetNode()] {
			holders = append(holders, task)
		} else {
			newcomers = append(newcomers, task)
		}
	}
	others := slices.Concat(newcomers, holders)
	for rank := 0; rank < len(sources); {
		task := unplaced[sources[rank].GetNode()]
		for ; task == nil; others = others[1:] {
			task = unplaced[others[0].GetNode()]
		}
		delete(unplaced, task.GetNode())
		ordered = append(ordered, task)
		rank += j.sourceCount(task)
	}
	return ordered
}

// hasCheckpoints reports whether the next attempt must not start without the files of earlier ones.
func (j *job) hasCheckpoints() bool {
	return slices.ContainsFunc(j.Tasks, func(task *pb.Task) bool { return task.GetStatus().GetWork().GetWritten() }) ||
		slices.ContainsFunc(j.Sources, func(source *pb.WorkSource) bool { return source.GetWork().GetWritten() })
}

// ranOn reports whether a node has a task of the latest attempt, or of one that is remembered.
func (j *job) ranOn(name string) bool {
	return slices.ContainsFunc(j.Tasks, func(task *pb.Task) bool { return task.GetNode() == name }) ||
		slices.ContainsFunc(j.History, func(a *pb.JobAttempt) bool { return slices.Contains(a.GetNodes(), name) })
}

// savers returns the nodes whose final uploads are worth waiting for.
func (v *View) savers(j *job) (names []string) {
	for _, task := range j.Tasks {
		s := task.GetStatus()
		if s.GetState() != taskExited || s.GetWork().GetSave() != pb.TaskWork_SAVE_PENDING {
			continue
		}
		if _, known := v.nodes.Get(task.GetNode()); known {
			names = append(names, task.GetNode())
		}
	}
	return names
}

// awaitSave reports whether a job whose processes have exited must wait for its final uploads before it ends.
func (t *Table) awaitSave(edited *job) bool {
	s := edited.Status
	if s.Next == queued || s.Kill || len(t.savers(edited)) == 0 {
		return false
	}
	if !s.Saving {
		s.Saving, s.DeadlineMs = true, t.host.Now()+saveLimitMillis
	}
	return true
}

// dropSecrets deletes an ended job's secrets, unless an agent may still need them to finish an upload.
func (j *job) dropSecrets() {
	if !slices.ContainsFunc(j.Tasks, (*pb.Task).Unsaved) {
		j.secrets = nil
	}
}

// failedAttempt reports whether a stopping job stops because of a failure.
func (j *job) failedAttempt() bool {
	s := j.Status
	return s.State == stopping && (s.Next == failed || s.Next == queued && s.BackoffMs > 0)
}

// blameNode refunds the restart that a failed attempt cost its job, even if the node's peers reported their failures
// first. A job that has no other nodes to run on fails, since its own files may be what keeps its nodes drained.
func (t *Table) blameNode(edited *job, name, fault string) {
	s, reason := edited.Status, fmt.Sprintf("node %s is faulty: %s", name, fault)
	faultyPeer := func(task *pb.Task) bool { return task.GetNode() != name && task.GetStatus().GetNodeFault() != "" }
	unpaid := edited.failedAttempt()
	if !unpaid && (s.Next != queued || !slices.ContainsFunc(edited.Tasks, faultyPeer)) {
		return
	}
	if unpaid && s.Next == queued {
		s.Restarts, s.BackoffMs = s.Restarts-1, 0
	}
	if !t.fitsElsewhere(edited) {
		t.stop(edited, failed, fmt.Sprintf("%s; %s, and no other could take its place", s.Reason, reason))
		return
	}
	if !unpaid {
		return
	}
	if s.Requeues >= freeRequeues {
		t.stop(edited, failed, fmt.Sprintf("%s; %d of its attempts had failed in that way before", reason, s.Requeues))
		return
	}
	s.Requeues, s.ExitCode = s.Requeues+1, 0
	t.stop(edited, queued, reason)
}

// fitsElsewhere reports whether a job could run without the faulty nodes. A job that will restart anyway may wait for
// lost or drained nodes, as any queued job does.
func (v *View) fitsElsewhere(j *job) bool {
	faulty := map[string]bool{}
	for _, task := range j.Tasks {
		faulty[task.GetNode()] = task.GetStatus().GetNodeFault() != ""
	}
	var nodes, gpus int
	for name, n := range v.nodes.Scan {
		awaited := j.Status.GetNext() == queued && (n.lost() || n.Spec.GetFault() == "")
		if !faulty[name] && (n.usable() || awaited) && n.matches(j) && n.size().covers(j.shape.each) {
			if nodes, gpus = nodes+1, gpus+n.size().gpus; nodes >= j.shape.nodes && gpus >= j.shape.total {
				return true
			}
		}
	}
	return false
}

// hasAbsoluteOutput reports whether two attempts could write the same file, where muster cannot fence them.
func (j *job) hasAbsoluteOutput() bool {
	for _, output := range j.Spec.GetOutputs() {
		if strings.HasPrefix(output.GetPath(), "/") {
			return true
		}
	}
	return false
}

// stopAwaiting is called when a lost node is removed, or its agent confirms that its old tasks are gone.
func (t *Table) stopAwaiting(name string) {
	for _, serial := range t.awaiting.Keys() {
		j := t.job(serial)
		at := slices.Index(j.Status.GetAwaitedNodes(), name)
		if at < 0 && (!j.Status.GetSaving() || len(t.savers(j)) > 0) {
			continue
		}
		edited := j.edit()
		if at >= 0 {
			edited.Status.AwaitedNodes = slices.Delete(edited.Status.AwaitedNodes, at, at+1)
		}
		t.settle(edited)
	}
}

func (v *View) getAssignment(get *pb.GetAssignment) (*pb.JobResult, *pb.Error) {
	if _, err := v.heldNode(get.GetNode(), get.GetLease()); err != nil {
		return nil, err
	}
	j := v.job(get.GetJob())
	if j == nil {
		return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND, "there is no job with the serial %d", get.GetJob())
	}
	assignment := &pb.TaskAssignment{Job: j.Job}
	if j.ranOn(get.GetNode()) {
		assignment.Secrets = j.secrets
	}
	return &pb.JobResult{Assignments: &pb.TaskAssignments{Assignments: []*pb.TaskAssignment{assignment}}}, nil
}

// explainWork says what a job that is not in the queue waits for, if that has to do with its files.
func (v *View) explainWork(e *explanation, j *job) {
	const kind, mostNotes, second = pb.JobExplanation_Reason_KIND_STATE, 5, 1000
	if awaited := j.Status.GetAwaitedNodes(); len(awaited) > 0 {
		e.say(pb.JobExplanation_Reason_KIND_NODES, "attempt %d may still be running on %s and writing to an absolute "+
			"output, so the job waits for that to return; if it is switched off, run 'muster node remove %s'",
			j.Status.GetAttempt(), joinNames(awaited), awaited[0])
	}
	if j.Status.GetSaving() {
		e.say(kind, "its processes are gone, and it will be %s once %s has made the last copy to storage, or in %s; "+
			"'muster job kill' ends the wait",
			j.Status.GetNext().Word(), joinNames(v.savers(j)), seconds((j.Status.GetDeadlineMs()-v.now)/second*second))
	}
	for _, task := range j.Tasks {
		switch s := task.GetStatus(); {
		case len(e.Reasons) > mostNotes:
		case j.state() == starting && s.GetRestoreNote() != "":
			e.say(kind, "on node %s: %s", task.GetNode(), s.GetRestoreNote())
		case j.Status.GetSaving() && task.Unsaved() && s.GetStorageNote() != "":
			e.say(kind, "on node %s: %s", task.GetNode(), s.GetStorageNote())
		}
	}
}
