package jobs_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/fsmtest"
	pb "github.com/muster/muster/proto/muster/v1"
)

const minute = 60 * 1000

func absolute(s *pb.JobSpec)  { s.Outputs = map[string]*pb.JobData{"o": {Path: "/shared/run"}} }
func secretive(s *pb.JobSpec) { s.Secrets = map[string]string{"key": "hunter2"} }

func ended(save pb.TaskWork_Save) *pb.TaskStatus {
	return &pb.TaskStatus{State: exited, Work: &pb.TaskWork{Save: save}}
}

// reload goes on from a snapshot.
func (l *lab) reload() { l.machine = load(l, save(l, l.machine)) }

func TestAJobEndsOnlyOnceItsLastCopyIsMadeOrGivenUp(t *testing.T) {
	for name, test := range map[string]struct {
		then    func(*lab)
		unsaved bool
	}{
		"saved":    {func(l *lab) { l.reportOn("n0", "a", ended(pb.TaskWork_SAVE_DONE)) }, false},
		"given up": {func(l *lab) { l.reportOn("n0", "a", ended(pb.TaskWork_SAVE_FAILED)) }, true},
		"too late": {func(l *lab) { l.advance(65 * minute) }, true},
		"killed":   {func(l *lab) { l.log.Must(ops.StopJob(&pb.StopJob{Id: "a", Kill: true})) }, true},
		"removed":  {func(l *lab) { l.lose("n0"); l.log.Must(ops.RemoveNode("n0")) }, true},
		"by the next agent": {func(l *lab) {
			l.lose("n0")
			l.expect("a stopping")
			l.register(&pb.NodeSpec{Name: "n0", Gpus: 1})
			require.Contains(l, l.ask(ops.GetAssignment("n0", l.leases["n0"], 1)).String(), "hunter2")
			l.reportOn("n0", "a", ended(pb.TaskWork_SAVE_DONE))
		}, false},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, 1, 0)
			l.submit("a", 1, 1, secretive)
			l.submit("b", 1, 1)
			l.reportOn("n0", "a", ended(pb.TaskWork_SAVE_PENDING))
			l.expect("a stopping", "b starting n0:0")
			assert.Contains(t, l.why("a")[0], "it will be succeeded once n0 has made the last copy to storage, or in 3900 s")
			assert.NotContains(t, l.ask(ops.GetAssignment("n1", l.leases["n1"], 1)).String(), "hunter2")
			l.reload()
			test.then(l)
			l.expect("a succeeded")
			assert.Equal(t, test.unsaved, l.machine.Job("a").GetTasks()[0].Unsaved())
			if name != "removed" {
				given := l.ask(ops.GetAssignment("n0", l.leases["n0"], 1)).GetAssignments().GetAssignments()[0]
				assert.Equal(t, test.unsaved, len(given.GetSecrets()) > 0, "secrets are kept only for a copy")
			}
		})
	}
}

func TestANodesFaultCostsAJobNothingAFewTimes(t *testing.T) {
	l := newLab(t, 1, 1, 1)
	l.submit("a", 2, 1)
	faulty := &pb.TaskStatus{State: exited, NodeFault: "its disk is full"}
	for i := range 4 {
		l.expect("a starting n0:0 n1:0")
		l.reportOn("n0", "a", &pb.TaskStatus{State: exited, ExitCode: 1}) // the peer fails first
		l.reportOn("n1", "a", faulty)
		assert.EqualValues(t, min(i+1, 3), l.status("a").GetRequeues())
	}
	l.expect("a failed")
	assert.Contains(t, l.status("a").GetReason(), "node n1 is faulty: its disk is full")

	l.submit("b", 1, 1, restarts(1))
	spec := &pb.NodeSpec{Name: "n0", AgentId: "n0", Gpus: 1, Cpus: 16, MemoryBytes: 64 << 30, Fault: "its disk is full"}
	l.log.Must(ops.RegisterNode(spec, l.leases["n0"]))
	l.reportOn("n0", "b", &pb.TaskStatus{State: exited, Failure: "no space", NodeFault: spec.GetFault()})
	l.expect("b starting n1:0")
	assert.Zero(t, l.status("b").GetRestarts())
	node := l.ask(ops.ListNodes()).GetNodes()[0].GetNode()
	assert.Equal(t, "draining its disk is full", node.Word()+" "+node.GetDrainReason())
}

func TestARestoreHasTimeWhileItMovesAndItsFailureIsFinal(t *testing.T) {
	l := newLab(t, 1)
	l.submit("a", 1, 1, restarts(5))
	for i := range 3 {
		l.reportOn("n0", "a", &pb.TaskStatus{RestoreNote: fmt.Sprint(i, " of 3 files")})
		l.advance(9 * minute)
	}
	l.expect("a starting n0:0")
	assert.Contains(t, l.why("a"), "on node n0: 2 of 3 files")
	l.reportOn("n0", "a", &pb.TaskStatus{State: exited, Failure: "gone", WorkLost: true})
	l.expect("a failed")
}

func TestAJobWithAnAbsoluteOutputAwaitsItsLostNode(t *testing.T) {
	for name, then := range map[string]func(*lab){
		"returns": func(l *lab) { l.register(&pb.NodeSpec{Name: "n0"}) },
		"removed": func(l *lab) { l.log.Must(ops.RemoveNode("n0")) },
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, 1, 1)
			l.submit("a", 1, 1, absolute)
			l.lose("n0")
			l.advance(60 * minute)
			l.submit("b", 1, 1)
			l.expect("a queued", "b starting n1:0")
			assert.Contains(t, l.why("a")[0], "attempt 1 may still be running on n0")
			l.report(exited, "b")
			l.reload()
			then(l)
			l.schedule()
			l.expect("a starting n1:0")
		})
	}
}

func TestVersion1KeepsItsRulesForJobs(t *testing.T) {
	l := &lab{TB: t, machine: fsm.New(), leases: map[string]int64{}, woken: map[string]bool{}}
	l.log = fsmtest.NewAtVersion(t, l, 1)
	for _, name := range []string{"n0", "n1", "n2"} {
		l.register(&pb.NodeSpec{Name: name, Gpus: 1})
	}
	l.submit("a", 2, 1, absolute)
	l.reportOn("n1", "a", &pb.TaskStatus{State: running, Processes: []*pb.TaskProcess{{Rank: 1}}})
	l.lose("n0")
	l.reportOn("n1", "a", &pb.TaskStatus{State: exited, Processes: []*pb.TaskProcess{{Rank: 1}}})
	l.advance(minute)
	l.expect("a starting n1:0 n2:0")
	assert.Empty(t, l.machine.Job("a").GetSources())

	// What an agent of the first release ran is followed once the version has risen.
	l.log.Version = 2
	l.log.Must(ops.DrainNode(&pb.DrainNode{Name: "n1", Evict: true}))
	l.register(&pb.NodeSpec{Name: "n3", Gpus: 1})
	l.reportOn("n1", "a", &pb.TaskStatus{State: exited, Processes: []*pb.TaskProcess{{}}})
	l.reportOn("n2", "a", &pb.TaskStatus{State: exited, Processes: []*pb.TaskProcess{{Rank: 1}}})
	l.expect("a starting n3:0 n2:0")
	assert.Equal(t, "n1", l.machine.Job("a").GetSources()[0].GetNode())
	l.report(exited, "a")
	l.expect("a succeeded")
}

func TestATaskThatReportsNoWorkDoesNotHideEarlierCheckpoints(t *testing.T) {
	l := newLab(t, 1, 1, 1)
	l.submit("a", 1, 1)
	l.log.Must(ops.DrainNode(&pb.DrainNode{Name: "n0", Evict: true}))
	l.reportOn("n0", "a", &pb.TaskStatus{State: exited, Work: &pb.TaskWork{Written: true}})
	l.log.Must(ops.DrainNode(&pb.DrainNode{Name: "n1", Evict: true}))
	l.reportOn("n1", "a", &pb.TaskStatus{State: exited, Processes: []*pb.TaskProcess{{}}})
	l.expect("a starting n2:0")
	assert.Equal(t, "n0", l.machine.Job("a").GetSources()[0].GetNode())
}

func TestAJobThatFillsTheOnlyNodesThatSuitItFails(t *testing.T) {
	full := &pb.TaskStatus{State: exited, ExitCode: 1, Failure: "no space", NodeFault: "its disk is full"}
	for _, allowed := range []uint32{0, 5} {
		l := newLab(t, 2, 1)
		l.submit("a", 1, 2, restarts(allowed))
		l.reportOn("n0", "a", full)
		l.expect("a failed")
		assert.Equal(t, "on node n0: no space; node n0 is faulty: its disk is full, and no other could take its place",
			l.status("a").GetReason())
		assert.EqualValues(t, 1, l.status("a").GetExitCode())

		l = newLab(t, 1, 1, 1)
		l.submit("gang", 2, 1, restarts(allowed))
		l.reportOn("n0", "gang", full)
		l.reportOn("n1", "gang", full)
		l.expect("gang failed")
	}
}

func TestAKillDuringTheLastCopyKeepsAJobsFailure(t *testing.T) {
	l := newLab(t, 1)
	l.submit("a", 1, 1)
	status := ended(pb.TaskWork_SAVE_PENDING)
	status.Failure = "out of memory"
	l.reportOn("n0", "a", status)
	l.log.Must(ops.StopJob(&pb.StopJob{Id: "a"}))
	l.expect("a stopping")
	l.log.Must(ops.StopJob(&pb.StopJob{Id: "a", Kill: true}))
	l.expect("a failed")
	assert.Equal(t, "on node n0: out of memory", l.status("a").GetReason())
}

func TestAJobWithCheckpointsAvoidsAgentsThatCannotRestoreThem(t *testing.T) {
	l := newLab(t, 2)
	l.submit("a", 1, 1)
	l.submit("blank", 1, 1)
	l.register(&pb.NodeSpec{Name: "old", Gpus: 2})
	l.log.Must(ops.DrainNode(&pb.DrainNode{Name: "n0", Evict: true}))
	l.reportOn("n0", "a", &pb.TaskStatus{State: exited, Work: &pb.TaskWork{Written: true}})
	l.reportOn("n0", "blank", &pb.TaskStatus{State: exited, Work: &pb.TaskWork{}})
	l.reload()
	l.schedule()
	l.expect("a queued", "blank starting old:0")
	assert.Contains(t, l.why("a"), "it has checkpoints, which the agent on old is too old to restore; upgrade it")
	l.register(&pb.NodeSpec{Name: "upgraded", Gpus: 4})
	l.schedule()
	l.expect("a starting upgraded:0")
}

func TestAnEggrollJobHasASourceForEachRank(t *testing.T) {
	l := newLab(t, 2, 1)
	l.submit("a", 0, 0, total(3), func(s *pb.JobSpec) {
		s.Distribution = &pb.Distribution{Type: pb.Distribution_TYPE_EGGROLL}
	})
	l.register(&pb.NodeSpec{Name: "n2", Gpus: 1})
	l.register(&pb.NodeSpec{Name: "n3", Gpus: 1})
	l.log.Must(ops.DrainNode(&pb.DrainNode{Name: "n0", Evict: true}))
	for _, node := range []string{"n0", "n1"} {
		l.reportOn(node, "a", &pb.TaskStatus{State: exited, Work: &pb.TaskWork{Written: true}})
	}
	l.expect("a starting n2:0 n3:0 n1:0")
	var nodes []string
	for _, source := range l.machine.Job("a").GetSources() {
		nodes = append(nodes, source.GetNode())
	}
	assert.Equal(t, []string{"n0", "n0", "n1"}, nodes)
}

func TestATaskThatIsLostBeforeItsFirstReportMayHaveLeftFiles(t *testing.T) {
	l := newLab(t, 1, 1)
	l.submit("a", 1, 1)
	l.lose("n0")
	l.advance(minute)
	l.expect("a starting n1:0")
	assert.Equal(t, "n0", l.machine.Job("a").GetSources()[0].GetNode())
}
