package jobs

import (
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Commit carries out the steps of a plan that still hold. A step can fail only
// because of a change since the plan was made, and that change has woken PlanTopic.
func (t *Table) Commit(plan *logpb.Plan) {
	for _, start := range plan.GetStarts() {
		if j := t.job(start.GetJob()); j != nil && j.is.startable && j.Status.GetAttempt() == start.GetAttempt() {
			if tasks := t.admit(j, start); tasks != nil {
				t.start(j.edit(), tasks, start.GetShared())
			}
		}
	}
	for _, eviction := range plan.GetEvictions() {
		victim, claimant := t.job(eviction.GetJob()), t.job(eviction.GetForJob())
		if victim != nil && victim.is.evictable && victim.Status.GetAttempt() == eviction.GetAttempt() &&
			claimant != nil && claimant.is.inQueue && !claimant.spot() {
			t.evict(victim, victim.evictedFor(claimant))
		}
	}
	for _, refusal := range plan.GetRefusals() {
		if j := t.job(refusal.GetJob()); j != nil && j.is.impatient {
			edited := j.edit()
			t.end(edited, failed, refusal.GetReason())
			t.save(edited)
		}
	}
}

// admit returns the tasks of a whole gang, or nil if any of it does not fit.
func (t *Table) admit(j *job, start *logpb.Plan_Start) []*pb.Task {
	used, _ := t.gpusInUse.Get(j.team())
	if limit, capped := t.caps.Get(j.team()); capped && j.shape.total > 0 && used+j.shape.total > limit {
		return nil
	}
	if start.GetShared() && !j.mayShare {
		return nil
	}
	var tasks []*pb.Task
	gpus, taken := 0, map[string]bool{}
	for _, seat := range start.GetSeats() {
		n, ok := t.nodes.Get(seat.GetNode())
		if !ok || taken[seat.GetNode()] || !n.admits(j, seat.GetGpus(), start.GetShared()) {
			return nil
		}
		taken[seat.GetNode()], gpus = true, gpus+len(seat.GetGpus())
		tasks = append(tasks, &pb.Task{Node: n.name(), Address: n.Spec.GetAddress(), Gpus: seat.GetGpus(), Status: &pb.TaskStatus{}})
	}
	if gpus != j.shape.total || (j.shape.nodes > 0 && len(tasks) != j.shape.nodes) {
		return nil
	}
	return tasks
}

func (n *node) admits(j *job, gpus []uint32, shared bool) bool {
	set, need, used := setOf(gpus), j.shape.with(len(gpus)), n.used()
	switch {
	case !n.usable() || !n.matches(j) || !n.size().covers(need):
		return false
	case set.len() != len(gpus) || len(gpus) < j.shape.each.gpus || set>>n.Spec.GetGpus() != 0:
		return false
	case shared && n.Spec.GetAllowSharing():
		return used.tasks < maxTasksOnNode
	}
	return set&used.busy == 0 && n.size().minus(used.amount).covers(need)
}
