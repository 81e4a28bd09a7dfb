package jobs_test

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

var crashed = &pb.TaskStatus{State: exited, ExitCode: 3}

func TestBadSubmissionsAreRefusedByName(t *testing.T) {
	const invalid = pb.Code_CODE_INVALID
	newLab(t).refused(ops.SubmitJob(spec("a", 1, 0)), invalid, "the cluster has no nodes")
	l := newLab(t, 4, 4)
	l.setCap("t", 2)
	l.submit("taken", 1, 1)
	l.refused(ops.SubmitJob(spec("taken", 1, 1)), pb.Code_CODE_CONFLICT, "job taken already exists (starting)")
	l.refused(ops.SubmitJob(spec("a", 1, 1, func(s *pb.JobSpec) { s.Description = strings.Repeat("x", 300<<10) })), pb.Code_CODE_TOO_LARGE, "over the limit")
	for text, bad := range map[string]*pb.JobSpec{
		"zero nodes":                     spec("a", 0, 1),
		"the most on any is 4 GPUs":      spec("a", 1, 5),
		"only 2 such nodes":              spec("a", 3, 1),
		"with 8 GPUs in all":             spec("a", 0, 0, total(9)),
		`no node has the labels "pool"=`: spec("a", 1, 1, pool("x")),
		"the cap of team t is 2":         spec("a", 1, 3, team("t")),
		"total_gpus cannot be given":     spec("a", 1, 1, total(1)),
		`id "../a"`:                      spec("../a", 1, 1),
		`output "../o"`:                  spec("a", 1, 1, func(s *pb.JobSpec) { s.Outputs = map[string]*pb.JobData{"../o": {}} }),
		"no command":                     spec("a", 1, 1, func(s *pb.JobSpec) { s.Command = "" }),
		"no known tier":                  spec("a", 1, 1, func(s *pb.JobSpec) { s.Tier = 9 }),
		"not UTF-8":                      spec("a", 1, 1, func(s *pb.JobSpec) { s.Command = "\xff" }),
		"the time limit in ms is -1":     spec("a", 1, 1, func(s *pb.JobSpec) { s.TimeoutMs = -1 }),
	} {
		l.refused(ops.SubmitJob(bad), invalid, text)
	}
}

func TestARetriedSubmissionIsAppliedOnce(t *testing.T) {
	l := newLab(t, 1)
	l.submit("job-2", 1, 1)
	call := &pb.Call{Request: ops.SubmitJob(spec("", 1, 1)), Session: l.log.Open(), Sequence: 1}
	for range 2 {
		require.Equal(t, "job-3", l.log.Call(call)[0].GetResponse().GetJobs().GetJob().GetSpec().GetId())
		l.machine = load(t, save(t, l.machine))
	}
	require.Len(t, l.ask(ops.ListJobs(&pb.ListJobs{})).GetJobs().GetJobs(), 2)
}

func TestGPUsAreFreedOnlyWhenTheProcessesAreGone(t *testing.T) {
	l := newLab(t, 1)
	l.submit("a", 1, 1)
	l.submit("b", 1, 1)
	l.report(running, "a")
	l.log.Must(ops.StopJob(&pb.StopJob{Id: "a"}))
	l.advance(day)
	l.expect("a stopping n0:0", "b queued")
	require.False(t, l.status("a").GetKill())
	l.log.Must(ops.StopJob(&pb.StopJob{Id: "a", Kill: true}))
	require.True(t, l.status("a").GetKill())
	l.reportOn("n0", "a", crashed)
	l.expect("a cancelled", "b starting n0:0")
}

func TestRestartsAreCappedAndBackOff(t *testing.T) {
	l := newLab(t, 1, 1)
	l.submit("a", 2, 1, restarts(2))
	l.submit("behind", 1, 1)
	for _, pause := range []int64{1000, 2000} {
		l.reportOn("n1", "a", crashed)
		l.expect("a stopping n0:0", "behind queued")
		l.report(exited, "a")
		l.advance(pause - 1)
		l.expect("a queued", "behind queued")
		require.Contains(t, l.why("a")[0], "is due in 0.1 s")
		l.advance(1)
		l.expect("a starting n0:0 n1:0")
	}
	l.reportOn("n1", "a", crashed)
	l.report(exited, "a")
	l.expect("a failed", "behind starting n1:0")
	require.Equal(t, "on node n1: the command exited with status 3, after 2 restarts", l.status("a").GetReason())
	require.EqualValues(t, 3, l.status("a").GetExitCode())
	require.Len(t, l.machine.Job("a").GetHistory(), 3)
}

func TestALostNodeRestartsTheGangEvenIfItsPeersFailFirst(t *testing.T) {
	l := newLab(t, 1, 1, 1)
	l.submit("a", 2, 1)
	l.report(running, "a")
	l.reportOn("n0", "a", crashed)
	l.lose("n1")
	l.advance(1000)
	l.expect("a starting n0:0 n2:0")
	require.Equal(t, "node n1 was lost", l.machine.Job("a").GetHistory()[0].GetReason())

	stale := &pb.ReportTask{Node: "n1", Lease: l.leases["n1"], Job: 1, Attempt: 1, Status: crashed}
	l.refused(ops.ReportTask(stale), pb.Code_CODE_FENCED, "register it again")
	stale.Node, stale.Lease = "n0", l.leases["n0"]
	l.log.Must(ops.ReportTask(stale))
	l.expect("a starting n0:0 n2:0")

	l.reportOn("n0", "a", crashed)
	l.report(exited, "a")
	l.expect("a failed")
}

func TestAStoppedJobIsNeverRestarted(t *testing.T) {
	l := newLab(t, 1, 1)
	l.submit("a", 2, 1)
	l.reportOn("n0", "a", crashed)
	l.log.Must(ops.StopJob(&pb.StopJob{Id: "a"}))
	l.lose("n1")
	l.expect("a cancelled")
}

func TestOnlyTheSameAgentTakesOverALiveNode(t *testing.T) {
	l := newLab(t, 1)
	l.submit("a", 1, 1)
	l.refused(ops.RegisterNode(&pb.NodeSpec{Name: "n0", AgentId: "other"}, l.grant(day)), pb.Code_CODE_CONFLICT, "another agent")
	l.refused(ops.RegisterNode(&pb.NodeSpec{Name: "n9"}, l.leases["n0"]), pb.Code_CODE_CONFLICT, "already serves node n0")
	l.refused(ops.RemoveNode("n0"), pb.Code_CODE_CONFLICT, "stop its agent first")
	old := l.leases["n0"]
	l.register(&pb.NodeSpec{Name: "n0", Gpus: 1})
	l.log.Must(ops.Revoke(old))
	l.advance(1000)
	l.expect("a starting n0:0")
	require.EqualValues(t, 2, l.status("a").GetAttempt())
}

func TestServersAreStoppedOnceTheWorkIsDone(t *testing.T) {
	l := newLab(t, 1, 1)
	l.submit("a", 2, 1)
	l.reportOn("n1", "a", &pb.TaskStatus{State: serving})
	l.reportOn("n0", "a", &pb.TaskStatus{State: exited})
	l.expect("a stopping n1:0")
	l.reportOn("n1", "a", crashed)
	l.expect("a succeeded")
	l.reportOn("n0", "a", &pb.TaskStatus{State: exited, ExitCode: 9, StorageNote: "retrying"})
	status := l.machine.Job("a").GetTasks()[0].GetStatus()
	require.Equal(t, "retrying", status.GetStorageNote())
	require.Zero(t, status.GetExitCode())
}

func TestTheTimeLimitSpansAttemptsAndDrainCostsNoRestart(t *testing.T) {
	l := newLab(t, 1)
	l.submit("a", 1, 1, func(s *pb.JobSpec) { s.TimeoutMs = 10_000 })
	l.report(running, "a")
	l.log.Must(ops.DrainNode(&pb.DrainNode{Name: "n0"}))
	l.advance(6000)
	l.expect("a running n0:0")
	l.log.Must(ops.DrainNode(&pb.DrainNode{Name: "n0", Evict: true}))
	l.report(exited, "a")
	l.register(&pb.NodeSpec{Name: "n0", Gpus: 1})
	l.advance(day)
	l.expect("a queued")
	l.log.Must(ops.ResumeNode("n0"))
	l.schedule()
	l.report(running, "a")
	l.advance(3999)
	l.expect("a running n0:0")
	l.advance(1)
	l.report(exited, "a")
	l.expect("a timed_out")
	require.Zero(t, l.status("a").GetRestarts())
}

func TestAStartThatHangsFailsAndAStopThatHangsHoldsNobodyUp(t *testing.T) {
	l := newLab(t, 1, 1)
	l.submit("a", 2, 1, restarts(1))
	l.submit("b", 1, 1)
	l.reportOn("n0", "a", &pb.TaskStatus{State: running})
	l.advance(600_000)
	require.Equal(t, "it had not started on n1 after 600 s", l.status("a").GetReason())
	l.reportOn("n0", "a", crashed)
	l.expect("a stopping n1:0", "b queued")
	l.advance(150_000)
	l.expect("a stopping n1:0", "b starting n0:0")
}

func TestEndedJobsAreKeptForAWeekAndInBoundedNumber(t *testing.T) {
	l := newLab(t, 1)
	const kept = 10_000
	var requests []*pb.Request
	for i := range kept + 1 {
		requests = append(requests, ops.SubmitJob(spec(fmt.Sprint(i), 1, 1)), ops.StopJob(&pb.StopJob{Id: fmt.Sprint(i)}))
	}
	l.log.Must(requests...)
	l.advance(7*day - 1)
	require.Nil(t, l.machine.Job("0"))
	listed := 0
	for page := (&pb.JobList{Next: 1}); page.GetNext() != 0; listed += len(page.GetJobs()) {
		page = l.ask(ops.ListJobs(&pb.ListJobs{AfterSerial: page.GetNext()})).GetJobs()
	}
	require.Equal(t, kept, listed)
	l.advance(1)
	require.Empty(t, l.ask(ops.ListJobs(&pb.ListJobs{})).GetJobs().GetJobs())
}

func TestAChangeWakesOnlyTheAgentsItConcerns(t *testing.T) {
	l := newLab(t, slices.Repeat([]uint32{1}, 50)...)
	wakes := func(change func()) []string {
		clear(l.woken)
		change()
		return slices.DeleteFunc(slices.Sorted(maps.Keys(l.woken)), func(topic string) bool { return !strings.HasPrefix(topic, "node/") })
	}
	both := []string{"node/n0", "node/n1"}
	require.Equal(t, both, wakes(func() { l.submit("a", 2, 1) }))
	require.Empty(t, wakes(func() { l.reportOn("n0", "a", &pb.TaskStatus{State: ready, Ports: map[string]uint32{"p": 7}}) }))
	require.Equal(t, both, wakes(func() { l.reportOn("n1", "a", &pb.TaskStatus{State: ready}) }))
	assigned := l.ask(ops.AwaitAssignments("n1", l.leases["n1"], 0)).GetAssignments().GetAssignments()[0]
	require.True(t, assigned.GetAllReady())
	require.EqualValues(t, 7, assigned.GetJob().GetTasks()[0].GetStatus().GetPorts()["p"])
	require.Empty(t, wakes(func() { l.report(running, "a") }))
	require.Equal(t, []string{"node/n1"}, wakes(func() { l.reportOn("n0", "a", crashed) }))
}

func TestOnlyAgentsGetSecrets(t *testing.T) {
	l := newLab(t, 1)
	submitted := l.log.Must(ops.SubmitJob(spec("a", 1, 1, func(s *pb.JobSpec) { s.Secrets = map[string]string{"key": "hunter2"} })))
	l.schedule()
	l.machine = load(t, save(t, l.machine))
	require.NotContains(t, fmt.Sprint(submitted, l.ask(ops.GetJob(&pb.GetJob{Id: "a"})), l.ask(ops.ListJobs(&pb.ListJobs{}))), "hunter2")
	require.Contains(t, l.ask(ops.AwaitAssignments("n0", l.leases["n0"], 0)).String(), "hunter2")
	l.report(exited, "a")
	require.NotContains(t, string(save(t, l.machine)), "hunter2")
}

func TestARestoreFromBackupFencesEveryAgent(t *testing.T) {
	l := newLab(t, 1)
	l.submit("a", 1, 1)
	l.machine.ResetAfterRestore(0)
	_, _, err := l.machine.Read(ops.AwaitAssignments("n0", l.leases["n0"], 99))
	require.Equal(t, pb.Code_CODE_FENCED, err.GetCode())
	l.expect("a queued")
	require.Nil(t, l.machine.Plan())
}
