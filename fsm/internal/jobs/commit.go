package jobs

import (
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Commit applies the steps of a plan that are still valid. A step can fail only because of a change since the plan was
// made, and that change has already woken PlanTopic.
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
		if j := t.job(refusal.GetJob()); j != nil && j.is.failFast {
			edited := j.edit()
			t.end(edited, failed, refusal.GetReason())
			t.save(edited)
		}
	}
}

// admit returns the tasks of a whole gang, or nil if any part of it no longer fits.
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
	for _, placement := range start.GetSeats() {
		n, ok := t.nodes.Get(placement.GetNode())
		if !ok || taken[placement.GetNode()] || !n.admits(j, placement.GetGpus(), start.GetShared()) {
			return nil
		}
		taken[placement.GetNode()] = true
		gpus += len(placement.GetGpus())
		tasks = append(tasks, &pb.Task{
			Node: n.name(), Address: n.Spec.GetAddress(), Gpus: placement.GetGpus(), Status: &pb.TaskStatus{},
		})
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
	return set&used.busy == 0 && n.size().minus(used.resources).covers(need)
}
