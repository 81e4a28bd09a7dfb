// Package jobs is the replicated state of the scheduler: jobs, nodes and teams.
//
// View.Plan decides what should run. It is a pure function of a frozen view, so the leader runs it concurrently with
// Apply. Table.Commit then checks the plan against the state at the time its log entry is applied.
package jobs

import (
	"cmp"
	"strconv"
	"unique"

	"github.com/tidwall/btree"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Apply enforces these limits, so changing one changes how old logs replay.
const (
	maxLiveJobs  = 50_000
	maxLiveBytes = 128 << 20
	// Beyond these limits, the jobs that ended first are deleted early.
	maxEndedJobs  = 10_000
	maxEndedBytes = 128 << 20
	keepMillis    = 7 * 24 * 60 * 60 * 1000

	maxTasksOnNode = 256
	maxCappedTeams = 4096
)

// PlanTopic is woken by every change that could lead to another plan.
const PlanTopic = "plan"

func jobTopic(serial uint64) string { return "job/" + strconv.FormatUint(serial, 10) }
func nodeTopic(name string) string  { return "node/" + name }

// Host is the rest of the state machine, as this package sees it.
type Host interface {
	// Now is cluster time in milliseconds.
	Now() int64
	// UnixMillis is the wall-clock time of the entry being applied, for display only.
	UnixMillis() int64
	// Version is the cluster version of the entry being applied.
	Version() uint32
	CheckLease(id int64) *pb.Error
	// Wake retries the queries that are blocked on a topic, once the entry has been applied.
	Wake(topic string)
}

// View is the state that plans and queries read. Jobs and nodes are copied on write, so a frozen view and its query
// results can share them.
type View struct {
	// now is set only in a frozen view.
	now        int64
	lastSerial uint64
	jobs       *btree.Map[uint64, *job]
	serials    *btree.Map[string, uint64]
	// queue has the jobs that are inQueue, in the order they are served.
	queue *btree.BTreeG[*job]
	nodes *btree.Map[string, *node]
	// caps and gpusInUse are by team.
	caps, gpusInUse *btree.Map[string, int]
}

// Table is a writable View. It is not safe for concurrent use.
type Table struct {
	View
	host Host

	// timers has the deadlines of live jobs, and ended those of the rest.
	timers, ended         *btree.BTreeG[timer]
	liveBytes, endedBytes int
	// holders maps each agent's lease to its node.
	holders map[int64]string
	// awaiting has the jobs that are waiting for a lost node to return or be removed.
	awaiting btree.Set[uint64]
}

type timer struct {
	at  int64
	job uint64
}

func (a timer) before(b timer) bool {
	return cmp.Or(cmp.Compare(a.at, b.at), cmp.Compare(a.job, b.job)) < 0
}

func New(host Host) *Table {
	unlocked := btree.Options{NoLocks: true}
	return &Table{
		View: View{
			jobs: &btree.Map[uint64, *job]{}, serials: &btree.Map[string, uint64]{}, nodes: &btree.Map[string, *node]{},
			queue: btree.NewBTreeGOptions(func(a, b *job) bool { return queueOrder(a, b) < 0 }, unlocked),
			caps:  &btree.Map[string, int]{}, gpusInUse: &btree.Map[string, int]{},
		},
		host:   host,
		timers: btree.NewBTreeGOptions(timer.before, unlocked), ended: btree.NewBTreeGOptions(timer.before, unlocked),
		holders: map[int64]string{},
	}
}

// Freeze takes a copy-on-write snapshot of the state, in constant time. The caller must hold the write lock.
func (t *Table) Freeze() *View {
	return &View{
		now: t.host.Now(), lastSerial: t.lastSerial, jobs: t.jobs.Copy(), serials: t.serials.Copy(),
		queue: t.queue.Copy(), nodes: t.nodes.Copy(), caps: t.caps.Copy(), gpusInUse: t.gpusInUse.Copy(),
	}
}

// Apply runs a valid command for a user. If it returns an error, nothing has changed.
func (t *Table) Apply(user string, cmd *pb.JobCommand) (*pb.JobResult, *pb.Error) {
	switch cmd := cmd.GetCommand().(type) {
	case *pb.JobCommand_Submit:
		return t.submit(user, cmd.Submit)
	case *pb.JobCommand_Stop:
		return t.cancel(user, cmd.Stop)
	case *pb.JobCommand_DrainNode:
		return t.drain(cmd.DrainNode)
	case *pb.JobCommand_ResumeNode:
		return t.resume(cmd.ResumeNode.GetName())
	case *pb.JobCommand_RemoveNode:
		return t.remove(cmd.RemoveNode.GetName())
	case *pb.JobCommand_SetTeamCap:
		return t.setCap(cmd.SetTeamCap)
	case *pb.JobCommand_RegisterNode:
		return t.register(cmd.RegisterNode)
	case *pb.JobCommand_ReportTask:
		return &pb.JobResult{}, t.report(cmd.ReportTask)
	}
	return nil, errUnknownKind()
}

// Expire acts on the deadlines that cluster time has reached.
func (t *Table) Expire() {
	if t.jobs.Len() == 0 {
		return
	}
	now := t.host.Now()
	for next, ok := t.timers.Min(); ok && next.at <= now; next, ok = t.timers.Min() {
		t.deadlinePassed(t.job(next.job))
	}
	for oldest, ok := t.ended.Min(); ok; oldest, ok = t.ended.Min() {
		if oldest.at > now && t.ended.Len() <= maxEndedJobs && t.endedBytes <= maxEndedBytes {
			break
		}
		j := t.job(oldest.job)
		t.unindex(j)
		t.jobs.Delete(j.Serial)
		t.serials.Delete(j.id())
	}
}

// HasDeadlines reports whether a live job needs cluster time to advance. Ended jobs do not count, or an idle cluster
// would keep writing for a week.
func (t *Table) HasDeadlines() bool { return t.timers.Len() > 0 }

// save stores a new job, or an edited copy of a stored one.
func (t *Table) save(j *job) {
	j.Status.Version++
	old, _ := t.jobs.Set(j.Serial, j)
	if old != nil {
		t.unindex(old)
	}
	t.index(j)
	t.host.Wake(jobTopic(j.Serial))
	if !j.active() || !old.active() {
		t.host.Wake(PlanTopic)
	}
}

func (t *Table) index(j *job) {
	j.is = j.jobFlags()
	if restores := j.is.inQueue && j.hasCheckpoints(); restores != j.shape.restores {
		j.shape.restores = restores
		j.shapeKey = unique.Make(j.shape)
	}
	if j.state().Final() {
		t.ended.Set(j.timer())
		t.endedBytes += j.endedCost()
		return
	}
	t.liveBytes += j.specBytes
	if j.Status.DeadlineMs != 0 {
		t.timers.Set(j.timer())
	}
	if j.Status.GetSaving() || len(j.Status.GetAwaitedNodes()) > 0 {
		t.awaiting.Insert(j.Serial)
	}
	if j.is.inQueue {
		t.queue.Set(j)
	}
}

func (t *Table) unindex(j *job) {
	if j.state().Final() {
		t.ended.Delete(j.timer())
		t.endedBytes -= j.endedCost()
		return
	}
	t.liveBytes -= j.specBytes
	t.timers.Delete(j.timer())
	t.queue.Delete(j)
	t.awaiting.Delete(j.Serial)
}

func (v *View) job(serial uint64) *job {
	j, _ := v.jobs.Get(serial)
	return j
}

func (v *View) findJob(id string) (*job, *pb.Error) {
	serial, ok := v.serials.Get(id)
	if !ok {
		return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND,
			"there is no job %.200q: it was never submitted, or ended long ago", id)
	}
	return v.job(serial), nil
}

func (v *View) findNode(name string) (*node, *pb.Error) {
	n, ok := v.nodes.Get(name)
	if !ok {
		return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND, "there is no node %.200q", name)
	}
	return n, nil
}

func errUnknownKind() *pb.Error {
	return pb.Errorf(pb.Code_CODE_INVALID, "the job request is empty, or of a kind that this version does not know")
}
