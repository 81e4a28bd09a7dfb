package cli

import (
	"encoding/json"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestJobNodeAndTeamCommands(t *testing.T) {
	t.Parallel()
	cluster, ctx := membertest.Start(t, 1), t.Context()
	muster := func(args ...string) *invocation {
		return invoke(t, "", append([]string{args[0], args[1], "--endpoints=" + cluster.Endpoints()[0],
			"--timeout=30s"}, args[2:]...)...)
	}
	output := func(args ...string) string {
		run := muster(args...)
		require.Equal(t, clikit.ExitDone, run.wait(), run.stderr.String())
		assert.NotContains(t, run.stdout.String(), "\033")
		assert.NotContains(t, run.stdout.String(), "hunter2")
		return run.stdout.String()
	}
	c := cluster.Client()
	lease, err := c.Grant(ctx, time.Hour)
	require.NoError(t, err)
	_, err = agentcalls.RegisterNode(ctx, c,
		&pb.NodeSpec{Name: "gpu1", Address: "10.0.0.1", Gpus: 2, Labels: map[string]string{"kind": "\033[2J"}}, lease)
	require.NoError(t, err)
	for _, id := range []string{"a", "b", "c"} {
		_, err = c.SubmitJob(ctx, &pb.JobSpec{
			Id: id, DisplayName: "\033[2J", Command: "train", Secrets: map[string]string{"key": "hunter2"},
			Resources: &pb.JobResources{InstanceCount: 1, GpusPerInstance: 2},
		})
		require.NoError(t, err)
	}
	report := func(id string, status *pb.TaskStatus) {
		job, err := c.AwaitJob(ctx, &pb.GetJob{Id: id, Until: pb.JobState_JOB_STATE_STARTING})
		require.NoError(t, err)
		require.NoError(t, agentcalls.ReportTask(ctx, c, &pb.ReportTask{
			Node: "gpu1", Lease: int64(lease), Job: job.GetSerial(), Attempt: 1, Status: status,
		}))
	}
	board := &pb.ServiceAddress{Name: "board", Type: "tensor_board", Address: "10.0.0.1:6006"}
	report("a", &pb.TaskStatus{State: pb.TaskState_TASK_STATE_RUNNING, Services: []*pb.ServiceAddress{board}})

	assert.Regexp(t, `(?s)State: +running.*gpu1 +10.0.0.1 +0,1 +running.*board +tensor_board +gpu1 +10.0.0.1:6006`,
		output("job", "show", "a"))
	var shown struct{ ID, State string }
	require.NoError(t, json.Unmarshal([]byte(output("job", "show", "a", "--json")), &shown))
	assert.Equal(t, struct{ ID, State string }{"a", "running"}, shown)
	assert.Regexp(t, `^ID .*\nb +queued +default +standard +medium +1 +2 .*\nc .*\n$`,
		output("job", "list", "--state=Queued"))
	assert.Equal(t, 3, strings.Count(output("job", "list", "--json"), "\n"))
	assert.Regexp(t, `(?s)number 1 in the queue.*GPU shortfall: 2\n.*\na +running`, output("job", "why", "b"))
	assert.Regexp(t, `gpu1 +draining \(fan\) +10.0.0.1 +0 of 2 .* a\n`, output("node", "drain", "gpu1", "--reason=fan"))
	assert.Contains(t, output("job", "why", "b"), "1 draining node")
	output("node", "resume", "gpu1")
	assert.Contains(t, output("node", "list", "--json"),
		`"name":"gpu1","state":"up","gpus":2,"free_gpus":0,"jobs":["a"]`)
	output("team", "cap", "default", "4")
	assert.Regexp(t, `default +2 +4\n`, output("team", "list"))

	waitA, waitB := muster("job", "wait", "a"), muster("job", "wait", "b")
	muster("job", "wait", "c", "--timeout=1s").fails(t, clikit.ExitNo, "job c has not ended")
	muster("job", "kill", "c", "--wait").prints(t, "cancelled\n")
	muster("job", "stop", "a").prints(t, "stopping\n")
	report("a", &pb.TaskStatus{State: pb.TaskState_TASK_STATE_EXITED, ExitCode: 143})
	waitA.fails(t, clikit.ExitNo, "job a did not succeed: stopped on request")
	report("b", &pb.TaskStatus{State: pb.TaskState_TASK_STATE_EXITED})
	waitB.prints(t, "succeeded\n")

	muster("job", "show", "none").fails(t, clikit.ExitNo, `there is no job "none"`)
	muster("job", "list", "--state=done").fails(t, clikit.ExitBadInput, `there is no state "done"`)
	muster("team", "cap", "default", "many").fails(t, clikit.ExitBadInput, "neither a number")
	muster("node", "remove", "gpu1").fails(t, clikit.ExitBadInput, "stop its agent first")
	require.NoError(t, c.Revoke(ctx, lease))
	assert.Contains(t, output("node", "list"), "lost for")
	output("node", "remove", "gpu1")
	muster("node", "drain", "gpu1").fails(t, clikit.ExitNo, `there is no node "gpu1"; 'muster node list' lists them`)
}
