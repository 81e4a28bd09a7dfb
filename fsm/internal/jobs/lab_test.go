package jobs_test

import (
	"bytes"
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/fsmtest"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	day     = 24 * 60 * 60 * 1000
	forEver = 1000 * day

	ready   = pb.TaskState_TASK_STATE_READY
	running = pb.TaskState_TASK_STATE_RUNNING
	serving = pb.TaskState_TASK_STATE_SERVING
	exited  = pb.TaskState_TASK_STATE_EXITED
)

// lab plays the log, the leader's scheduler and the agents for a whole machine.
type lab struct {
	testing.TB
	machine *fsm.Machine
	log     *fsmtest.Log
	leases  map[string]int64
	// woken has the topics that entries have woken since a test last cleared it.
	woken map[string]bool
	// twin, if set, gets every entry too.
	twin *fsm.Machine
}

// newLab has nodes n0, n1 and so on, with so many GPUs.
func newLab(t testing.TB, gpus ...uint32) *lab {
	l := &lab{TB: t, machine: fsm.New(), leases: map[string]int64{}, woken: map[string]bool{}}
	l.log = fsmtest.New(t, l)
	for i, n := range gpus {
		l.register(&pb.NodeSpec{Name: fmt.Sprint("n", i), Gpus: n})
	}
	return l
}

func (l *lab) Apply(index, term uint64, data []byte) (*fsm.Applied, error) {
	if l.twin != nil {
		if _, err := l.twin.Apply(index, term, data); err != nil {
			return nil, err
		}
	}
	applied, err := l.machine.Apply(index, term, data)
	if err == nil {
		for _, topic := range applied.Topics {
			l.woken[topic] = true
		}
	}
	return applied, err
}

func (l *lab) grant(millis int64) int64 {
	return l.log.Must(ops.Grant(&pb.LeaseGrant{TtlMs: millis})).GetLease().GetId()
}

func (l *lab) register(spec *pb.NodeSpec) {
	spec.AgentId, spec.Cpus, spec.MemoryBytes = spec.GetName(), 16, 64<<30
	spec.RestoresFiles = l.log.Version >= 2 && !strings.HasPrefix(spec.GetName(), "old")
	l.leases[spec.GetName()] = l.grant(forEver)
	l.log.Must(ops.RegisterNode(spec, l.leases[spec.GetName()]))
}

func (l *lab) lose(node string) {
	l.log.Must(&pb.Request{Body: &pb.Request_LeaseRevoke{LeaseRevoke: &pb.LeaseRevoke{Id: l.leases[node], Abandon: true}}})
}

func (l *lab) setCap(team string, gpus uint32) {
	l.log.Must(ops.SetTeamCap(&pb.SetTeamCap{Team: team, Gpus: &gpus}))
}

type option = func(*pb.JobSpec)

func premium(s *pb.JobSpec)  { s.Tier = pb.Tier_TIER_PREMIUM }
func basic(s *pb.JobSpec)    { s.Tier = pb.Tier_TIER_BASIC }
func spot(s *pb.JobSpec)     { s.Tier = pb.Tier_TIER_SPOT }
func high(s *pb.JobSpec)     { s.Priority = pb.Priority_PRIORITY_HIGH }
func low(s *pb.JobSpec)      { s.Priority = pb.Priority_PRIORITY_LOW }
func failFast(s *pb.JobSpec) { s.WhenShort = pb.WhenShort_WHEN_SHORT_THROW_ERROR }
func sharing(s *pb.JobSpec)  { s.WhenShort = pb.WhenShort_WHEN_SHORT_IGNORE }

func team(name string) option  { return func(s *pb.JobSpec) { s.Team = name } }
func restarts(n uint32) option { return func(s *pb.JobSpec) { s.MaxRestarts = &n } }
func total(n uint32) option    { return func(s *pb.JobSpec) { s.Resources.TotalGpus = n } }
func pool(name string) option {
	return func(s *pb.JobSpec) { s.Resources.NodeLabels = map[string]string{"pool": name} }
}

func spec(id string, nodes, gpus uint32, options ...option) *pb.JobSpec {
	s := &pb.JobSpec{Id: id, Command: "train", Resources: &pb.JobResources{InstanceCount: nodes, GpusPerInstance: gpus}}
	for _, change := range options {
		change(s)
	}
	return s
}

// submit lets the scheduler act on the job too.
func (l *lab) submit(id string, nodes, gpus uint32, options ...option) {
	l.log.Must(ops.SubmitJob(spec(id, nodes, gpus, options...)))
	l.schedule()
}

func (l *lab) schedule() {
	for range 1000 {
		plan := l.machine.Plan()
		if plan == nil {
			return
		}
		l.log.Commit(plan)
	}
	l.Fatal("the scheduler does not come to rest")
}

func (l *lab) advance(millis int64) {
	const withinSession = 5 * 60 * 1000
	for ; millis > 0; millis -= withinSession {
		l.log.Advance(min(millis, withinSession))
		l.log.Must(ops.Batch(ops.Delete([]byte("none"))))
	}
	l.schedule()
}

func (l *lab) reportOn(node, id string, status *pb.TaskStatus) {
	job := l.machine.Job(id)
	l.log.Must(ops.ReportTask(&pb.ReportTask{Node: node, Lease: l.leases[node], Job: job.GetSerial(), Attempt: job.GetStatus().GetAttempt(), Status: status}))
	l.schedule()
}

// report speaks for all of each job's tasks.
func (l *lab) report(state pb.TaskState, ids ...string) {
	for _, id := range ids {
		for _, task := range l.machine.Job(id).GetTasks() {
			if task.GetStatus().GetState() < exited {
				l.reportOn(task.GetNode(), id, &pb.TaskStatus{State: state})
			}
		}
	}
}

func (l *lab) ask(req *pb.Request) *pb.JobResult {
	resp, _, err := l.machine.Read(req)
	require.Nil(l, err)
	return resp.GetJobs()
}

func (l *lab) status(id string) *pb.JobStatus { return l.machine.Job(id).GetStatus() }

// expect takes such lines as "a running n0:0,1 n1:2" and "b queued". Seats count only while they are held.
func (l *lab) expect(lines ...string) {
	l.Helper()
	for _, want := range lines {
		job := l.machine.Job(strings.Fields(want)[0])
		got := job.GetSpec().GetId() + " " + job.GetStatus().GetState().Word()
		for _, task := range job.GetTasks() {
			if task.GetStatus().GetState() < exited {
				got += " " + task.GetNode() + ":" + strings.ReplaceAll(strings.Trim(fmt.Sprint(task.GetGpus()), "[]"), " ", ",")
			}
		}
		require.Equal(l, want, got, job.GetStatus().GetReason())
	}
}

// why gives the reasons, then the shortfall and the jobs in the way.
func (l *lab) why(id string) (lines []string) {
	why := l.ask(ops.ExplainJob(id)).GetExplanation()
	for _, reason := range why.GetReasons() {
		lines = append(lines, reason.GetMessage())
	}
	last := fmt.Sprint("short ", why.GetGpuShortfall())
	for _, other := range why.GetInTheWay() {
		last += " " + other.GetId()
	}
	return append(lines, last)
}

func (l *lab) refused(req *pb.Request, code pb.Code, text string) {
	l.Helper()
	before := proto.CloneOf(l.ask(ops.ListJobs(&pb.ListJobs{})))
	err := l.log.Write(req).GetError()
	require.Equal(l, code, err.GetCode(), err.GetMessage())
	require.Contains(l, err.GetMessage(), text)
	require.True(l, proto.Equal(before, l.ask(ops.ListJobs(&pb.ListJobs{}))))
}

func save(t testing.TB, machine *fsm.Machine) []byte {
	var saved bytes.Buffer
	require.NoError(t, machine.Snapshot().Save(&saved))
	return saved.Bytes()
}

func load(t testing.TB, saved []byte) *fsm.Machine {
	machine := fsm.New()
	require.NoError(t, machine.Restore(bytes.NewReader(saved)))
	return machine
}
