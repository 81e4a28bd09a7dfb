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
	// A pass reads these first fields of every queued job, and its time goes on cache misses. So they are adjacent, and
	// need no pointer to be followed.
	is       jobFlags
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

// jobFlags are derived from the status whenever a job is stored.
type jobFlags struct {
	startable bool
	// A failFast job fails rather than wait for its first start.
	failFast bool
	// A leaving job is stopping, and its resources can be expected to be free soon. A job that is long overdue does not
	// count as leaving, so nothing waits for it.
	leaving   bool
	evictable bool
	// inQueue includes a job that is stopping in order to restart. Otherwise its nodes would be given away one by one
	// as its tasks exit.
	inQueue bool
}

func (j *job) jobFlags() jobFlags {
	leaving := j.state() == stopping && j.Status.GetDeadlineMs() != 0
	// A job may wait forever for a lost node, so no capacity is reserved for it.
	free := len(j.Status.GetAwaitedNodes()) == 0
	return jobFlags{
		startable: free && j.state() == queued && !j.backingOff(),
		failFast: j.Spec.GetWhenShort() == pb.WhenShort_WHEN_SHORT_THROW_ERROR && j.state() == queued &&
			j.Status.GetAttempt() == 0,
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

// shape is a job's resource request, in a form that can be a map key.
type shape struct {
	// nodes is zero if the total GPUs may be spread over any nodes. each then has one GPU, the minimum for a node.
	nodes, total int
	each         resources
	selector
}

// selector says which nodes a job may use, whatever their size.
type selector struct {
	labels unique.Handle[string]
	// restores is set while the job waits to resume from checkpoints.
	restores bool
}

var (
	tierRank = map[pb.Tier]int{
		pb.Tier_TIER_PREMIUM: 0, pb.Tier_TIER_STANDARD: 1, pb.Tier_TIER_BASIC: 2, pb.Tier_TIER_SPOT: 3,
	}
	priorityRank = map[pb.Priority]int{
		pb.Priority_PRIORITY_HIGH: 0, pb.Priority_PRIORITY_MEDIUM: 1, pb.Priority_PRIORITY_LOW: 2,
	}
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
			nodes: int(asked.GetInstanceCount()), total: asked.GPUs(),
			selector: selector{labels: unique.Make(labelText(labels))},
			each: resources{
				gpus: int(asked.GetGpusPerInstance()), cpus: int64(asked.GetCpusPerInstance()),
				memory: asked.GetMemoryBytesPerInstance(), tasks: 1,
			},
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

// with returns what the job uses of a node on which it has the given number of GPUs.
func (s shape) with(gpus int) resources {
	s.each.gpus = gpus
	return s.each
}

// needsNothing reports whether the job requests no resources. Such a job neither holds nodes nor waits for holds.
func (s shape) needsNothing() bool { return s.each == resources{tasks: 1} }

// queueOrder sorts by tier, then priority, then submission. A requeued job keeps its place.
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

// endedCost is a job's size for maxEndedBytes. It avoids canon.Size of the whole job, which would be recomputed for
// each of a large job's tasks that reports after the job has ended.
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

// active reports whether an attempt is in progress and has not been asked to stop.
func (j *job) active() bool { return j.state() == starting || j.state() == running }

func (j *job) backingOff() bool {
	return j.state() == queued && j.Status.GetAttempt() > 0 && j.Status.GetDeadlineMs() != 0
}

// reached reports whether every task has reached a state.
func (j *job) reached(state pb.TaskState) bool {
	return !slices.ContainsFunc(j.Tasks, func(task *pb.Task) bool { return task.GetStatus().GetState() < state })
}

// nodesBefore returns the nodes whose tasks have not reached a state.
func (j *job) nodesBefore(state pb.TaskState) []string {
	var names []string
	for _, task := range j.Tasks {
		if task.GetStatus().GetState() < state {
			names = append(names, task.GetNode())
		}
	}
	return names
}
