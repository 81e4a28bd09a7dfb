package jobs

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/muster/muster/fsm/checks"
	pb "github.com/muster/muster/proto/muster/v1"
)

type node struct {
	*pb.Node
	labels []label
	// allocs are the tasks that have neither exited nor been lost, sorted by job. Only they hold the node's resources.
	allocs []alloc
}

type alloc struct {
	job  uint64
	rank int
	each resources
	gpus gpuSet
}

// edit returns a copy whose own fields may be changed.
func (n *node) edit() *node {
	return &node{labels: n.labels, allocs: n.allocs, Node: &pb.Node{
		Spec: n.Spec, Lease: n.Lease, Draining: n.Draining, DrainReason: n.DrainReason, Version: n.Version,
		SinceUnixMs: n.SinceUnixMs,
	}}
}

func (n *node) name() string { return n.Spec.GetName() }
func (n *node) lost() bool   { return n.Lease == 0 }
func (n *node) usable() bool { return !n.lost() && !n.Draining && n.Spec.GetFault() == "" }

func (n *node) size() resources {
	return resources{
		gpus: int(n.Spec.GetGpus()), cpus: int64(n.Spec.GetCpus()), memory: n.Spec.GetMemoryBytes(),
		tasks: maxTasksOnNode,
	}
}

func (n *node) used() (used usage) {
	for _, alloc := range n.allocs {
		used.add(alloc.each, alloc.gpus)
	}
	return used
}

func (n *node) matches(j *job) bool {
	return n.hasLabelsOf(j) && (!j.shape.restores || n.Spec.GetRestoresFiles())
}

func (n *node) hasLabelsOf(j *job) bool {
	return !slices.ContainsFunc(j.labels, func(l label) bool { return !slices.Contains(n.labels, l) })
}

func (t *Table) editNode(name string, change func(*node)) *node {
	n, _ := t.nodes.Get(name)
	n = n.edit()
	change(n)
	t.nodes.Set(name, n)
	return n
}

func (t *Table) allocate(j *job, rank int) {
	task := j.Tasks[rank]
	t.editNode(task.GetNode(), func(n *node) {
		at, _ := slices.BinarySearchFunc(n.allocs, j.Serial, func(a alloc, job uint64) int {
			return cmp.Compare(a.job, job)
		})
		added := alloc{j.Serial, rank, j.shape.each, setOf(task.GetGpus())}
		n.allocs = slices.Insert(slices.Clone(n.allocs), at, added)
	})
	t.charge(j.team(), len(task.GetGpus()))
}

func (t *Table) deallocate(j *job, rank int) {
	task := j.Tasks[rank]
	t.editNode(task.GetNode(), func(n *node) {
		n.allocs = slices.DeleteFunc(slices.Clone(n.allocs), func(a alloc) bool { return a.job == j.Serial })
	})
	t.charge(j.team(), -len(task.GetGpus()))
	t.host.Wake(PlanTopic)
}

func (t *Table) charge(team string, gpus int) {
	if used, _ := t.gpusInUse.Get(team); used+gpus == 0 {
		t.gpusInUse.Delete(team)
	} else {
		t.gpusInUse.Set(team, used+gpus)
	}
}

// notifyAgents wakes only the agents that still have a task of the job.
func (t *Table) notifyAgents(j *job) {
	for _, name := range j.nodesBefore(taskExited) {
		t.editNode(name, func(n *node) { n.Version++ })
		t.host.Wake(nodeTopic(name))
	}
}

func (v *View) heldNode(name string, lease int64) (*node, *pb.Error) {
	n, ok := v.nodes.Get(name)
	if !ok || n.lost() || n.Lease != lease {
		return nil, pb.Errorf(pb.Code_CODE_FENCED,
			"node %.200q is not registered under lease %d: end its tasks and register it again", name, lease)
	}
	return n, nil
}

func (t *Table) register(register *pb.RegisterNode) (*pb.JobResult, *pb.Error) {
	spec, lease := register.GetSpec(), register.GetLease()
	name := spec.GetName()
	if err := t.host.CheckLease(lease); err != nil {
		return nil, err
	}
	old, known := t.nodes.Get(name)
	switch holder := t.holders[lease]; {
	case holder == name && old.size() == (&node{Node: &pb.Node{Spec: spec}}).size():
	case holder == name:
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT, "node %s needs a new lease to change its size", name)
	case holder != "":
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT, "lease %d already serves node %s", lease, holder)
	case !known && t.nodes.Len() >= checks.MaxNodes:
		return nil, pb.Errorf(pb.Code_CODE_TOO_LARGE,
			"the cluster has %d nodes, which is its limit; remove some that are lost", checks.MaxNodes)
	case !known:
		t.nodes.Set(name, &node{Node: &pb.Node{Spec: spec}})
	case old.lost():
		t.stopAwaiting(name)
	case spec.GetAgentId() == "" || spec.GetAgentId() != old.Spec.GetAgentId():
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT,
			"another agent, at %q, is running as node %s; give this one another name", old.Spec.GetAddress(), name)
	default:
		t.markLost(name, fmt.Sprintf("the agent of node %s restarted", name), false)
	}
	t.holders[lease] = name
	n := t.editNode(name, func(n *node) {
		n.Spec, n.Lease = spec, lease
		n.Version++
		n.SinceUnixMs = t.host.UnixMillis()
		n.labels = labelsOf(spec.GetLabels())
	})
	t.host.Wake(nodeTopic(name))
	t.host.Wake(PlanTopic)
	return &pb.JobResult{Assignments: t.assignments(n)}, nil
}

// LeaseEnded must be called for every lease that expires or is revoked.
func (t *Table) LeaseEnded(id int64, expired bool) {
	switch name, held := t.holders[id]; {
	case held && expired:
		t.markLost(name, fmt.Sprintf("node %s was lost", name), true)
	case held:
		t.markLost(name, fmt.Sprintf("the agent of node %s shut down", name), false)
	}
}

// HoldsNode reports whether a node is registered under a lease.
func (t *Table) HoldsNode(lease int64) bool {
	_, held := t.holders[lease]
	return held
}

// markLost makes a node unusable until its agent registers again. mayBeAlive is set if its tasks may still be running.
func (t *Table) markLost(name, reason string, mayBeAlive bool) {
	n := t.editNode(name, func(n *node) {
		delete(t.holders, n.Lease)
		n.Lease, n.SinceUnixMs = 0, t.host.UnixMillis()
	})
	for _, alloc := range n.allocs {
		t.taskLost(t.job(alloc.job), alloc.rank, reason, mayBeAlive)
	}
	t.host.Wake(nodeTopic(name))
	t.host.Wake(PlanTopic)
}

// ResetAfterRestore prepares a state that was restored from a backup. Agents may have run jobs that the backup does not
// know, so all must register again, and job serials skip ahead.
func (t *Table) ResetAfterRestore() {
	const skipped = 1_000_000
	for _, n := range t.nodes.Values() {
		if !n.lost() {
			t.markLost(n.name(), "the cluster was restored from a backup", true)
		}
	}
	if t.nodes.Len() > 0 {
		t.lastSerial += skipped
	}
}

func (t *Table) drain(drain *pb.DrainNode) (*pb.JobResult, *pb.Error) {
	if _, err := t.findNode(drain.GetName()); err != nil {
		return nil, err
	}
	n := t.editNode(drain.GetName(), func(n *node) {
		n.Draining, n.DrainReason = true, cmp.Or(drain.GetReason(), n.DrainReason)
	})
	for _, alloc := range n.allocs {
		if j := t.job(alloc.job); drain.GetEvict() && j.active() {
			t.evict(j, fmt.Sprintf("node %s was drained", n.name()))
		}
	}
	t.host.Wake(PlanTopic)
	return &pb.JobResult{Nodes: []*pb.NodeUse{t.describeNode(n)}}, nil
}

func (t *Table) resume(name string) (*pb.JobResult, *pb.Error) {
	if _, err := t.findNode(name); err != nil {
		return nil, err
	}
	n := t.editNode(name, func(n *node) { n.Draining, n.DrainReason = false, "" })
	t.host.Wake(PlanTopic)
	return &pb.JobResult{Nodes: []*pb.NodeUse{t.describeNode(n)}}, nil
}

func (t *Table) remove(name string) (*pb.JobResult, *pb.Error) {
	n, err := t.findNode(name)
	if err != nil {
		return nil, err
	}
	if !n.lost() {
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT, "node %s is up; stop its agent first", name)
	}
	t.nodes.Delete(name)
	t.stopAwaiting(name)
	return &pb.JobResult{}, nil
}
