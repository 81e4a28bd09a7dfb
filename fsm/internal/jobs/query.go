package jobs

import (
	"cmp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	maxPageJobs  = 1000
	maxPageBytes = 2 << 20
)

// Parks reports whether a query may block. Such queries are cheap. The cost of the others grows with the cluster, so
// they must run on a frozen view.
func Parks(q *pb.JobQuery) bool { return q.GetGetJob() != nil || q.GetAwaitAssignments() != nil }

// Query answers q. If it returns neither a result nor an error, call it again once topic is woken.
func (v *View) Query(q *pb.JobQuery) (result *pb.JobResult, topic string, err *pb.Error) {
	switch q := q.GetQuery().(type) {
	case *pb.JobQuery_GetJob:
		return v.getJob(q.GetJob)
	case *pb.JobQuery_AwaitAssignments:
		n, err := v.heldNode(q.AwaitAssignments.GetNode(), q.AwaitAssignments.GetLease())
		switch {
		case err != nil:
			return nil, "", err
		case n.Version <= q.AwaitAssignments.GetAfterVersion():
			return nil, nodeTopic(n.name()), nil
		}
		return &pb.JobResult{Assignments: v.assignments(n)}, "", nil
	case *pb.JobQuery_GetAssignment:
		result, err = v.getAssignment(q.GetAssignment)
		return result, "", err
	case *pb.JobQuery_ListJobs:
		return &pb.JobResult{Jobs: v.listJobs(q.ListJobs)}, "", nil
	case *pb.JobQuery_ExplainJob:
		j, err := v.findJob(q.ExplainJob.GetId())
		if err != nil {
			return nil, "", err
		}
		return &pb.JobResult{Explanation: v.explain(j)}, "", nil
	case *pb.JobQuery_ListNodes:
		return &pb.JobResult{Nodes: v.Nodes()}, "", nil
	case *pb.JobQuery_ListTeams:
		result = &pb.JobResult{}
		names := slices.Sorted(slices.Values(append(v.caps.Keys(), v.gpusInUse.Keys()...)))
		for _, name := range slices.Compact(names) {
			result.Teams = append(result.Teams, v.describeTeam(name))
		}
		return result, "", nil
	}
	return nil, "", errUnknownKind()
}

func (v *View) getJob(get *pb.GetJob) (*pb.JobResult, string, *pb.Error) {
	j, err := v.findJob(get.GetId())
	if err != nil {
		return nil, "", err
	}
	if !j.state().Final() && (j.Status.GetVersion() <= get.GetAfterVersion() || !j.hasBeen(get.GetUntil())) {
		return nil, jobTopic(j.Serial), nil
	}
	return &pb.JobResult{Job: j.Job}, "", nil
}

// hasBeen reports whether a live job satisfies a wait for a state.
func (j *job) hasBeen(state pb.JobState) bool {
	switch state {
	case starting:
		return j.Status.GetAttempt() > 0
	case running:
		return j.state() == running
	}
	return j.state() >= state
}

func (v *View) assignments(n *node) *pb.TaskAssignments {
	all := &pb.TaskAssignments{Version: n.Version}
	for _, alloc := range n.allocs {
		j := v.job(alloc.job)
		all.Assignments = append(all.Assignments, &pb.TaskAssignment{
			Job: j.Job, NodeRank: uint32(alloc.rank), AllReady: j.reached(taskReady), Secrets: j.secrets,
		})
	}
	return all
}

func (v *View) listJobs(list *pb.ListJobs) *pb.JobList {
	page, size := &pb.JobList{}, 0
	limit := int(min(cmp.Or(list.GetLimit(), maxPageJobs), maxPageJobs))
	matches := func(filter, value string) bool { return filter == "" || filter == value }
	states := slices.Compact(slices.Sorted(slices.Values(list.GetStates())))
	wanted := func(state pb.JobState) bool {
		_, listed := slices.BinarySearch(states, state)
		return listed || len(states) == 0
	}
	v.jobs.Ascend(list.GetAfterSerial(), func(serial uint64, j *job) bool {
		switch {
		case serial == list.GetAfterSerial() || !wanted(j.state()):
		case !matches(list.GetTeam(), j.team()) || !matches(list.GetExperimentName(), j.Spec.GetExperimentName()):
		case len(page.Jobs) == limit || size >= maxPageBytes:
			page.Next = page.Jobs[len(page.Jobs)-1].GetSerial()
		default:
			page.Jobs = append(page.Jobs, j.Job)
			size += j.SizeVT()
		}
		return page.Next == 0
	})
	return page
}

// Nodes describes every node, in the order of their names.
func (v *View) Nodes() (nodes []*pb.NodeUse) {
	for _, n := range v.nodes.Scan {
		nodes = append(nodes, v.describeNode(n))
	}
	return nodes
}

func (v *View) describeNode(n *node) *pb.NodeUse {
	free := n.size().minus(n.used().resources)
	use := &pb.NodeUse{
		Node: n.Node, FreeGpus: uint32(free.gpus), FreeCpus: uint32(free.cpus), FreeMemoryBytes: free.memory,
	}
	if fault := n.Spec.GetFault(); fault != "" && !n.lost() {
		use.Node = n.edit().Node
		use.Node.Draining, use.Node.DrainReason = true, strings.TrimPrefix(n.DrainReason+"; "+fault, "; ")
	}
	for _, alloc := range n.allocs {
		use.Jobs = append(use.Jobs, v.job(alloc.job).id())
	}
	return use
}

func (v *View) describeTeam(name string) *pb.Team {
	used, _ := v.gpusInUse.Get(name)
	team := &pb.Team{Name: name, GpusInUse: uint32(used)}
	if limit, capped := v.caps.Get(name); capped {
		team.GpuCap = proto.Uint32(uint32(limit))
	}
	return team
}

// Job returns nil for an unknown id.
func (v *View) Job(id string) *pb.Job {
	if j, _ := v.findJob(id); j != nil {
		return j.Job
	}
	return nil
}

// All yields every job that is kept, in the order of submission.
func (v *View) All(yield func(*pb.Job) bool) {
	v.jobs.Scan(func(_ uint64, j *job) bool { return yield(j.Job) })
}
