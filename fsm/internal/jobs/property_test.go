package jobs_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// world is a cluster whose agents keep their own books of what runs where. They
// learn only what a woken query tells them.
type world struct {
	*lab
	random *rand.Rand
	agents []*agent
	// plans and reports have been sent, and may arrive late or again.
	plans   []*logpb.Plan
	reports []*pb.ReportTask

	submitted []string
	// started has each task that any agent began, and nodesOf counts them by attempt.
	started map[task]bool
	nodesOf map[attempt]int
	// atRest is set while the last plan was empty and nothing has woken the scheduler.
	atRest bool
	seen   map[string]int
}

type attempt struct {
	job    uint64
	number uint32
}

type task struct {
	attempt
	node string
}

type agent struct {
	spec      *pb.NodeSpec
	up        bool
	version   uint64
	processes map[uint64]*process
}

type process struct {
	*pb.TaskAssignment
	state pb.TaskState
}

func (p *process) attempt() attempt {
	return attempt{p.GetJob().GetSerial(), p.GetJob().GetStatus().GetAttempt()}
}
func (p *process) gpus() []uint32 { return p.GetJob().GetTasks()[p.GetNodeRank()].GetGpus() }

func pick[T any](w *world, from ...T) T { return from[w.random.IntN(len(from))] }

func (w *world) oneIn(n int) bool { return w.random.IntN(n) == 0 }

func TestRandomHistoriesKeepEveryPromise(t *testing.T) {
	seen := map[string]int{}
	for seed := range uint64(20) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			w := &world{lab: newLab(t), random: rand.New(rand.NewPCG(seed, 0)), started: map[task]bool{}, nodesOf: map[attempt]int{}, seen: seen}
			w.twin = load(t, save(t, w.machine))
			for i := range 5 {
				labels := map[string]string{"pool": pick(w, "a", "b"), "rack": "1", "zone": "z"}
				a := &agent{spec: &pb.NodeSpec{Name: fmt.Sprint("n", i), Gpus: pick[uint32](w, 2, 4, 4), Labels: labels, AllowSharing: w.oneIn(4)}}
				w.agents = append(w.agents, a)
				w.boot(a)
			}
			w.setCap("x", 4)
			for range 600 {
				w.step()
				w.check()
			}
			w.finish()
		})
	}
	for _, event := range []string{"succeeded", "failed", "cancelled", "timed_out", "eviction", "restart", "shared", "refusal", "stale start"} {
		require.Positive(t, seen[event], "no history had a %q", event)
	}
}

func (w *world) step() {
	a := pick(w, w.agents...)
	switch dice := w.random.IntN(100); {
	case dice < 12:
		w.submitAny()
	case dice < 30:
		w.plan()
	case dice < 36 && len(w.plans) > 0:
		plan := pick(w, w.plans[max(len(w.plans)-3, 0):]...)
		w.seen["stale start"] += len(plan.GetStarts())
		w.commit(plan)
	case dice < 39 && len(w.reports) > 0:
		w.log.Write(ops.ReportTask(pick(w, w.reports...)))
	case dice < 40 && a.up:
		a.up, a.processes = false, nil // its lease lasts until a later step
	case dice < 44 && !a.up && w.oneIn(2):
		w.log.Write(ops.Revoke(w.leases[a.spec.GetName()]))
	case dice < 50 && !a.up:
		w.boot(a)
	case dice < 52:
		w.operate(a.spec.GetName())
	case dice < 57:
		w.log.Advance(w.random.Int64N(3000))
	case dice < 58:
		saved := save(w, w.machine)
		require.Equal(w, saved, save(w, w.twin), "replicas differ")
		w.twin = load(w, saved)
		require.Equal(w, saved, save(w, w.twin), "a snapshot does not round-trip")
		require.True(w, proto.Equal(w.machine.Plan(), w.twin.Plan()), "equal states gave different plans")
	case dice < 66 && len(w.submitted) > 0:
		w.commit(w.blindPlan())
	case a.up:
		w.listen(a)
		w.work(a, 3)
	}
}

func (w *world) boot(a *agent) {
	a.up, a.version, a.processes = true, 0, map[uint64]*process{}
	w.register(proto.CloneOf(a.spec))
}

func (w *world) submitAny() {
	s := spec("", pick[uint32](w, 1, 1, 1, 2, 3), pick[uint32](w, 0, 1, 1, 2, 4), team(pick(w, "x", "y")))
	if w.oneIn(6) {
		s.Resources = &pb.JobResources{TotalGpus: 1 + w.random.Uint32N(7)}
	}
	s.Resources.CpusPerInstance, s.Tags, s.Secrets = pick[uint32](w, 0, 0, 6), map[string]string{"a": "", "b": "", "c": ""}, map[string]string{"d": "", "e": ""}
	s.Tier, s.Priority = pick[pb.Tier](w, 0, 1, 2, 3, 3, 3), pick[pb.Priority](w, 0, 1, 2)
	s.TimeoutMs, s.QueueTimeoutMs = pick[int64](w, 0, 0, 4000), pick[int64](w, 0, 0, 5000)
	for _, change := range []option{pool(pick(w, "a", "b")), restarts(2), failFast, sharing} {
		if w.oneIn(5) {
			change(s)
		}
	}
	reply := w.log.Write(ops.SubmitJob(s))
	if job := reply.GetResponse().GetJobs().GetJob(); job != nil {
		w.submitted = append(w.submitted, job.GetSpec().GetId())
	} else {
		require.Contains(w, reply.GetError().GetMessage(), "can never start")
	}
}

func (w *world) operate(node string) {
	switch w.random.IntN(5) {
	case 0:
		w.log.Must(ops.DrainNode(&pb.DrainNode{Name: node, Evict: w.oneIn(2)}))
	case 1:
		w.setCap("x", 2+w.random.Uint32N(8))
	case 2:
		w.log.Must(ops.ResumeNode(node))
	default:
		w.log.Write(ops.StopJob(&pb.StopJob{Id: fmt.Sprint("job-", w.random.IntN(len(w.submitted)+1)), Kill: w.oneIn(2)}))
	}
}

func (w *world) plan() {
	plan := w.machine.Plan()
	require.False(w, plan != nil && w.atRest && !w.woken[fsm.PlanTopic], "the scheduler has work, and was not woken: %v", plan)
	delete(w.woken, fsm.PlanTopic)
	if w.atRest = plan == nil; w.atRest {
		return
	}
	if w.plans = append(w.plans, plan); w.oneIn(4) {
		return
	}
	w.commit(plan)
	status := func(serial uint64) *pb.JobStatus { return w.status(fmt.Sprint("job-", serial)) }
	for _, start := range plan.GetStarts() {
		require.Equal(w, start.GetAttempt()+1, status(start.GetJob()).GetAttempt(), "Apply refused a fresh plan: %v", start)
	}
	for _, eviction := range plan.GetEvictions() {
		require.Equal(w, pb.JobState_JOB_STATE_STOPPING, status(eviction.GetJob()).GetState())
	}
	w.seen["refusal"] += len(plan.GetRefusals())
}

// blindPlan places a recent job with no regard for the state, as the stalest of plans might.
func (w *world) blindPlan() *logpb.Plan {
	job := w.machine.Job(pick(w, w.submitted[max(len(w.submitted)-5, 0):]...))
	start, asks := &logpb.Plan_Start{Job: job.GetSerial(), Attempt: job.GetStatus().GetAttempt(), Shared: w.oneIn(8)}, job.GetSpec().GetResources()
	for range asks.GetInstanceCount() {
		seat := &logpb.Plan_Seat{Node: pick(w, w.agents...).spec.GetName()}
		for _, gpu := range w.random.Perm(4)[:asks.GetGpusPerInstance()] {
			seat.Gpus = append(seat.Gpus, uint32(gpu))
		}
		start.Seats = append(start.Seats, seat)
	}
	return &logpb.Plan{Starts: []*logpb.Plan_Start{start}}
}

// commit requires that a plan takes no team further past its cap.
func (w *world) commit(plan *logpb.Plan) {
	before := map[string]uint32{}
	for _, team := range w.ask(ops.ListTeams()).GetTeams() {
		before[team.GetName()] = team.GetGpusInUse()
	}
	w.log.Commit(plan)
	for _, team := range w.ask(ops.ListTeams()).GetTeams() {
		if team.GpuCap != nil {
			require.LessOrEqual(w, team.GetGpusInUse(), max(team.GetGpuCap(), before[team.GetName()]), "a team passed its cap")
		}
	}
}

func (w *world) listen(a *agent) {
	name := a.spec.GetName()
	news := w.ask(ops.AwaitAssignments(name, w.leases[name], a.version)).GetAssignments()
	require.False(w, news != nil && !w.woken["node/"+name], "%s has news, and was not woken", name)
	delete(w.woken, "node/"+name)
	for _, assigned := range news.GetAssignments() {
		if known := a.processes[assigned.GetJob().GetSerial()]; known != nil {
			require.Equal(w, known.attempt(), (&process{TaskAssignment: assigned}).attempt(), "a new attempt came before the old one was gone")
			known.TaskAssignment = assigned
		} else {
			w.begin(a, &process{TaskAssignment: assigned})
		}
	}
	a.version = max(a.version, news.GetVersion())
}

func (w *world) begin(a *agent, p *process) {
	job, began := p.GetJob(), task{p.attempt(), a.spec.GetName()}
	require.False(w, w.started[began], "a task was started twice: %v", began)
	w.started[began] = true
	w.nodesOf[began.attempt]++
	require.LessOrEqual(w, w.nodesOf[began.attempt], len(job.GetTasks()), "an attempt was placed twice")
	gpus := 0
	for _, task := range job.GetTasks() {
		gpus += len(task.GetGpus())
	}
	require.Equal(w, job.GetSpec().GetResources().GPUs(), gpus, "part of a gang was placed")
	for _, other := range w.agents {
		if earlier := other.processes[job.GetSerial()]; earlier != nil {
			require.Equal(w, p.attempt(), earlier.attempt(), "two attempts run at once")
		}
	}
	for _, other := range a.processes {
		overlap := slices.ContainsFunc(p.gpus(), func(gpu uint32) bool { return slices.Contains(other.gpus(), gpu) })
		allowed := a.spec.GetAllowSharing() && (job.GetStatus().GetShared() || other.GetJob().GetStatus().GetShared())
		require.False(w, overlap && !allowed, "a GPU of %s was given twice", began.node)
	}
	a.processes[job.GetSerial()] = p
}

// work moves each process on with a chance of one in so many.
func (w *world) work(a *agent, odds int) {
	for _, serial := range slices.Sorted(maps.Keys(a.processes)) {
		p, status := a.processes[serial], &pb.TaskStatus{Ports: map[string]uint32{"a": 1, "b": 2}}
		switch {
		case !w.oneIn(odds):
			continue
		case p.GetJob().GetStatus().GetState() == pb.JobState_JOB_STATE_STOPPING:
			status.State, status.ExitCode = exited, 143
		case p.state == 0:
			status.State = ready
		case !p.GetAllReady() || p.state == serving:
			continue
		case p.state == ready:
			status.State = running
		case w.oneIn(5):
			status.State, status.ExitCode = exited, 1
		default:
			status.State = pick(w, exited, exited, serving)
		}
		if p.state = status.State; p.state == exited {
			delete(a.processes, serial)
		}
		report := &pb.ReportTask{Node: a.spec.GetName(), Lease: w.leases[a.spec.GetName()], Job: serial, Attempt: p.attempt().number, Status: status}
		w.reports = append(w.reports, report)
		w.log.Must(ops.ReportTask(report))
	}
}

// check compares the teams' accounts with the tasks, and asks why one job waits.
func (w *world) check() {
	held := map[string]uint32{}
	var waiting []string
	for _, id := range w.submitted {
		job := w.machine.Job(id)
		if job == nil {
			w.Fatalf("job %s was lost", id)
		}
		for _, task := range job.GetTasks() {
			if task.GetStatus().GetState() < exited && len(task.GetGpus()) > 0 {
				held[job.GetSpec().GetTeam()] += uint32(len(task.GetGpus()))
			}
		}
		if job.GetStatus().GetState() == pb.JobState_JOB_STATE_QUEUED {
			waiting = append(waiting, id)
		}
	}
	for _, team := range w.ask(ops.ListTeams()).GetTeams() {
		require.Equal(w, held[team.GetName()], team.GetGpusInUse())
		delete(held, team.GetName())
	}
	require.Empty(w, held)
	if len(waiting) > 0 {
		id := pick(w, waiting...)
		require.NotEmpty(w, w.ask(ops.ExplainJob(id)).GetExplanation().GetReasons(), "%s waits for no reason", id)
	}
}

// finish heals every fault, after which every job must end.
func (w *world) finish() {
	w.log.Must(ops.SetTeamCap(&pb.SetTeamCap{Team: "x"}))
	for _, a := range w.agents {
		if w.log.Must(ops.ResumeNode(a.spec.GetName())); !a.up {
			w.boot(a)
		}
	}
	live := func(id string) bool { return !w.status(id).GetState().Final() }
	for round := 0; slices.ContainsFunc(w.submitted, live); round++ {
		require.Less(w, round, 1000, "some jobs never end")
		w.plan()
		w.log.Advance(500)
		for _, a := range w.agents {
			w.listen(a)
			w.work(a, 1)
		}
	}
	for _, id := range w.submitted {
		status := w.status(id)
		w.seen[status.GetState().Word()]++
		w.seen["eviction"] += int(status.GetEvictions())
		w.seen["restart"] += int(status.GetRestarts())
		if status.GetShared() {
			w.seen["shared"]++
		}
	}
	for _, use := range w.ask(ops.ListNodes()).GetNodes() {
		require.Empty(w, use.GetJobs())
	}
	require.Equal(w, save(w, w.machine), save(w, w.twin))
}
