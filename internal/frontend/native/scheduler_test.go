package native_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

func TestSchedulerService(t *testing.T) {
	ctx := membertest.Context(t)
	cluster := membertest.Start(t, 1)
	agent := cluster.Client()
	lease, err := agent.Grant(ctx, time.Hour)
	require.NoError(t, err)
	_, err = agentcalls.RegisterNode(ctx, agent, &pb.NodeSpec{Name: "n", Gpus: 2}, lease)
	require.NoError(t, err)
	conn := membertest.Dial(t, cluster.Endpoints()[0])
	scheduler := musterrpc.NewSchedulerServiceClient(conn)
	ok := func(_ any, err error) { t.Helper(); require.NoError(t, err) }

	ok(scheduler.DrainNode(ctx, &pb.DrainNode{Name: "n"}))
	ok(scheduler.SetTeamCap(ctx, &pb.SetTeamCap{Team: "default", Gpus: proto.Uint32(1)}))
	ok(scheduler.SubmitJob(ctx, &pb.JobSpec{Id: "a", Command: "train", Resources: &pb.JobResources{TotalGpus: 1}}))
	why, _ := scheduler.ExplainJob(ctx, &pb.ExplainJob{Id: "a"})
	require.Contains(t, why.String(), "draining")
	ok(scheduler.ResumeNode(ctx, &pb.ResumeNode{Name: "n"}))
	ok(scheduler.GetJob(ctx, &pb.GetJob{Id: "a", Until: pb.JobState_JOB_STATE_STARTING}))
	nodes, _ := scheduler.ListNodes(ctx, &pb.ListNodes{})
	require.Equal(t, []string{"a"}, nodes.GetNodes()[0].GetJobs())
	teams, _ := scheduler.ListTeams(ctx, &pb.ListTeams{})
	require.EqualValues(t, 1, teams.GetTeams()[0].GetGpusInUse())
	ok(scheduler.StopJob(ctx, &pb.StopJob{Id: "a"}))
	list, _ := scheduler.ListJobs(ctx, &pb.ListJobs{})
	require.Equal(t, pb.JobState_JOB_STATE_STOPPING, list.GetJobs()[0].GetStatus().GetState())
	_, err = scheduler.RemoveNode(ctx, &pb.RemoveNode{Name: "none"})
	require.Equal(t, codes.NotFound, status.Code(err))
}
