package client_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

func oneGPUJob(id string) *pb.JobSpec {
	return &pb.JobSpec{Id: id, Command: "train", Resources: &pb.JobResources{InstanceCount: 1, GpusPerInstance: 1}}
}

func TestTheQueueAndItsWaitersOutliveTheLeader(t *testing.T) {
	t.Parallel()
	ctx := membertest.Context(t)
	cluster := membertest.Start(t, 3)
	c := cluster.Client()
	lease, err := c.Grant(ctx, 2*membertest.Timeout)
	require.NoError(t, err)
	news, err := agentcalls.RegisterNode(ctx, c, &pb.NodeSpec{Name: "n", Gpus: 1}, lease)
	require.NoError(t, err)
	const jobs = 3
	for i := range jobs {
		_, err := c.SubmitJob(ctx, oneGPUJob(fmt.Sprint(i)))
		require.NoError(t, err)
	}
	failFast := oneGPUJob("fail-fast")
	failFast.WhenShort = pb.WhenShort_WHEN_SHORT_THROW_ERROR
	_, err = c.SubmitJob(ctx, failFast)
	require.ErrorIs(t, err, client.ErrConflict)
	require.ErrorContains(t, err, "short of 1 GPU")

	last := make(chan *pb.Job)
	go func() {
		job, _ := c.WaitJob(ctx, fmt.Sprint(jobs-1))
		last <- job
	}()
	cluster.Stop(cluster.Leader())
	for i := range jobs {
		news, err = agentcalls.AwaitAssignments(ctx, c, "n", lease, news.GetVersion())
		require.NoError(t, err)
		require.Len(t, news.GetAssignments(), 1)
		job := news.GetAssignments()[0].GetJob()
		require.Equal(t, fmt.Sprint(i), job.GetSpec().GetId())
		exited := &pb.TaskStatus{State: pb.TaskState_TASK_STATE_EXITED}
		require.NoError(t, agentcalls.ReportTask(ctx, c, &pb.ReportTask{
			Node: "n", Lease: int64(lease), Job: job.GetSerial(), Attempt: 1, Status: exited,
		}))
	}
	require.Equal(t, pb.JobState_JOB_STATE_SUCCEEDED, (<-last).GetStatus().GetState())

	var listed []string
	for job, err := range c.Jobs(ctx, &pb.ListJobs{Limit: 2, States: []pb.JobState{pb.JobState_JOB_STATE_SUCCEEDED}}) {
		require.NoError(t, err)
		listed = append(listed, job.GetSpec().GetId())
	}
	require.Equal(t, []string{"0", "1", "2"}, listed)
	require.NoError(t, c.Revoke(ctx, lease))
	_, err = agentcalls.AwaitAssignments(ctx, c, "n", lease, news.GetVersion())
	require.ErrorIs(t, err, client.ErrFenced)
}

func TestOneOpenMemberClosesTheWholeClusterToJobs(t *testing.T) {
	t.Parallel()
	cluster := membertest.Start(t, 3, func(config *server.Config) { config.GuardsJobs = config.Name == "m1" })
	for member := range 3 {
		for _, req := range []*pb.Request{ops.SubmitJob(oneGPUJob("a")), ops.RegisterNode(&pb.NodeSpec{Name: "n"}, 1)} {
			_, err := cluster.Server(member).Do(t.Context(), req)
			require.ErrorContains(t, err, "other hosts can reach member m1")
		}
	}
}
