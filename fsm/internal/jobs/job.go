package jobs

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unique"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm/internal/canon"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	queued    = pb.JobState_JOB_STATE_QUEUED
	starting  = pb.JobState_JOB_STATE_STARTING
	running   = pb.JobState_JOB_STATE_RUNNING
	stopping  = pb.JobState_JOB_STATE_STOPPING
	succeeded = pb.JobState_JOB_STATE_SUCCEEDED
	failed    = pb.JobState_JOB_STATE_FAILED
	cancelled = pb.JobState_JOB_STATE_CANCELLED
	timedOut  = pb.JobState_JOB_STATE_TIMED_OUT

	taskReady   = pb.TaskState_TASK_STATE_READY
	taskRunning = pb.TaskState_TASK_STATE_RUNNING
	taskServing = pb.TaskState_TASK_STATE_SERVING
	taskExited  = pb.TaskState_TASK_STATE_EXITED
	taskLost    = pb.TaskState_TASK_STATE_LOST
)

type job struct {
	// A pass reads the first fields of every job that it meets. They are together, and
	// follow no pointer, because its time goes on cache misses.
	is       standing
	mayShare bool
	class    int
	teamKey  unique.Handle[string]
	shapeKey unique.Handle[shape]
	shape    shape

	*pb.Job
	secrets   map[string]string
	labels    []label
	specBytes int
}

// standing follows from the status, and is set when a job is stored.
type standing struct {
	startable bool
	// impatient jobs would rather fail than wait for their first start.
	impatient bool
	// leaving jobs' processes can be counted on to go soon. Those that are long
	// overdue cannot, and nothing is made to wait for them.
	leaving   bool
	evictable bool
	// inQueue includes a job that is stopping in order to start again: otherwise its
	// nodes would be given away one by one as its tasks exit.
	inQueue bool
}

func (j *job) standing() standing {
	leaving := j.state() == stopping && j.Status.GetDeadlineMs() != 0
	// A job that awaits a lost node may do so for ever, so no room is kept for it.
	free := len(j.Status.GetAwaitedNodes()) == 0
	return standing{
		startable: free && j.state() == queued && !j.backingOff(),
		impatient: j.Spec.GetWhenShort() == pb.WhenShort_WHEN_SHORT_THROW_ERROR && j.state() == queued && j.Status.GetAttempt() == 0,
		leaving:   leaving,
		evictable: j.spot() && j.active(),
		inQueue:   free && (j.state() == queued || (leaving && j.Status.GetNext() == queued)),
	}
}

// label is a key and its value.
type label = unique.Handle[[2]string]

func labelsOf(labels map[string]string) (all []label) {
	for _, key := range slices.Sorted(maps.Keys(labels)) {
		all = append(all, unique.Make([2]string{key, labels[key]}))
	}
	return all
}

// shape is what a job asks for, in a form that can be a map's key.
type shape struct {
	// nodes is zero if total GPUs may be spread at will; each then has one GPU, the least on any node.
	nodes, total int
	each         amount
	selector
}

// selector says which nodes a job may use, whatever their size.
type selector struct {
	labels unique.Handle[string]
	// restores is set while the job waits to resume from checkpoints.
	restores bool
}

var (
	tierRank     = map[pb.Tier]int{pb.Tier_TIER_PREMIUM: 0, pb.Tier_TIER_STANDARD: 1, pb.Tier_TIER_BASIC: 2, pb.Tier_TIER_SPOT: 3}
	priorityRank = map[pb.Priority]int{pb.Priority_PRIORITY_HIGH: 0, pb.Priority_PRIORITY_MEDIUM: 1, pb.Priority_PRIORITY_LOW: 2}
)

var firstSpotClass = tierRank[pb.Tier_TIER_SPOT] * len(priorityRank)

func newJob(record *pb.Job, secrets map[string]string) *job {
	spec, asked := record.GetSpec(), record.GetSpec().GetResources()
	labels := labelsOf(asked.GetNodeLabels())
	j := &job{
		Job: record, secrets: secrets, labels: labels, teamKey: unique.Make(spec.GetTeam()),
		mayShare:  spec.GetWhenShort() == pb.WhenShort_WHEN_SHORT_IGNORE,
		class:     tierRank[spec.GetTier()]*len(priorityRank) + priorityRank[spec.GetPriority()],
		specBytes: spec.SizeVT() + (&pb.JobSpec{Secrets: secrets}).SizeVT(),
		shape: shape{
			nodes: int(asked.GetInstanceCount()), total: asked.GPUs(), selector: selector{labels: unique.Make(labelText(labels))},
			each: amount{gpus: int(asked.GetGpusPerInstance()), cpus: int64(asked.GetCpusPerInstance()), memory: asked.GetMemoryBytesPerInstance(), tasks: 1},
		},
	}
	if j.shape.nodes == 0 {
		j.shape.each.gpus = 1
	}
	j.shapeKey = unique.Make(j.shape)
	return j
}

func labelText(labels []label) string {
	var pairs []string
	for _, l := range labels {
		pairs = append(pairs, fmt.Sprintf("%q=%q", l.Value()[0], l.Value()[1]))
	}
	return strings.Join(pairs, ", ")
}

// with is what the job takes of a node on which it has so many GPUs.
func (s shape) with(gpus int) amount {
	s.each.gpus = gpus
	return s.each
}

// weightless jobs ask for nothing, so they neither hold nodes nor wait for those that do.
func (s shape) weightless() bool { return s.each == amount{tasks: 1} }

// queueOrder is tier, then priority, then submission. A job that is queued again keeps its place.
func queueOrder(a, b *job) int {
	return cmp.Or(cmp.Compare(a.class, b.class), cmp.Compare(a.Serial, b.Serial))
}

// edit returns a copy whose status may be changed. Its slices are still shared.
func (j *job) edit() *job {
	edited := *j
	edited.Job = &pb.Job{
		Spec: j.Spec, Serial: j.Serial, Owner: j.Owner, Status: proto.CloneOf(j.Status),
		Tasks: j.Tasks, History: j.History, Sources: j.Sources,
	}
	return &edited
}

// endedCost is what a job counts for against maxEndedBytes. It is not canon.Size of
// the whole, since each of a large job's tasks may report after its end.
func (j *job) endedCost() int {
	cost := j.Spec.SizeVT() + len(j.Owner) + canon.Size(j.Status)
	for _, task := range j.Tasks {
		cost += task.SizeVT()
	}
	for _, source := range j.Sources {
		cost += source.SizeVT()
	}
	cost += (&pb.JobSpec{Secrets: j.secrets}).SizeVT()
	for _, attempt := range j.History {
		cost += canon.ProseBytes
		for _, name := range attempt.GetNodes() {
			cost += len(name)
		}
	}
	return cost
}

func (j *job) setTask(rank int, status *pb.TaskStatus) {
	old := j.Tasks[rank]
	j.Tasks = slices.Clone(j.Tasks)
	j.Tasks[rank] = &pb.Task{Node: old.Node, Address: old.Address, Gpus: old.Gpus, Status: status}
}

func (j *job) id() string         { return j.Spec.GetId() }
func (j *job) team() string       { return j.Spec.GetTeam() }
func (j *job) state() pb.JobState { return j.Status.GetState() }
func (j *job) spot() bool         { return j.class >= firstSpotClass }
func (j *job) timer() timer       { return timer{j.Status.GetDeadlineMs(), j.Serial} }

// active reports whether an attempt is under way, and nobody has asked it to stop.
func (j *job) active() bool { return j.state() == starting || j.state() == running }

func (j *job) backingOff() bool {
	return j.state() == queued && j.Status.GetAttempt() > 0 && j.Status.GetDeadlineMs() != 0
}

// reached reports whether every task has come as far as a state.
func (j *job) reached(state pb.TaskState) bool {
	return !slices.ContainsFunc(j.Tasks, func(task *pb.Task) bool { return task.GetStatus().GetState() < state })
}

// nodesBefore names the nodes whose tasks have not come as far as a state.
func (j *job) nodesBefore(state pb.TaskState) []string {
	var names []string
	for _, task := range j.Tasks {
		if task.GetStatus().GetState() < state {
			names = append(names, task.GetNode())
		}
	}
	return names
}
