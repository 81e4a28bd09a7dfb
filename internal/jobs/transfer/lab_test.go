package transfer_test

import (
	"context"
	"os"
	"path/filepath"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// lab is three members and two nodes. The nodes serve their files as agents do,
// and the test writes them.
type lab struct {
	*membertest.Cluster
	t     *testing.T
	ctx   context.Context
	user  *client.Client
	nodes map[string]*node
}

type node struct {
	lease   client.LeaseID
	workDir string
	stop    func()
}

func newLab(t *testing.T) *lab {
	ctx := membertest.Context(t)
	l := &lab{Cluster: membertest.Start(t, 3), t: t, ctx: ctx, nodes: map[string]*node{}}
	l.user = l.Client()
	for _, name := range []string{"a", "b"} {
		lease, err := l.user.Grant(ctx, time.Hour)
		require.NoError(t, err)
		_, err = agentcalls.RegisterNode(ctx, l.user, &pb.NodeSpec{Name: name, Address: "127.0.0.1", AgentId: name},
			lease)
		require.NoError(t, err)
		l.nodes[name] = &node{lease: lease, workDir: t.TempDir()}
		l.serve(name, l.Client())
	}
	return l
}

func (l *lab) serve(name string, through *client.Client) {
	ctx, cancel := context.WithCancel(l.ctx)
	n := l.nodes[name]
	var serving sync.WaitGroup
	answer := func(query *pb.FileQuery) (*pb.FileAnswer, error) {
		return workspace.Of(n.workDir, query.GetJob(), query.GetSerial()).Answer(query)
	}
	serving.Go(func() { _ = agentcalls.ServeFiles(ctx, through, name, answer) })
	n.stop = func() { cancel(); serving.Wait() }
	l.t.Cleanup(n.stop)
}

func specOf(id string) *pb.JobSpec {
	return &pb.JobSpec{Id: id, Command: "true", Resources: &pb.JobResources{InstanceCount: 2}}
}

// run starts a job with ranks 0 and 1 on node a, and 2 and 3 on b.
func (l *lab) run(spec *pb.JobSpec) (a, b workspace.Dir) {
	_, err := l.user.SubmitJob(l.ctx, spec)
	require.NoError(l.t, err)
	job := l.report(spec.GetId(), pb.TaskState_TASK_STATE_RUNNING)
	a, b = workspace.Of(l.nodes["a"].workDir, spec.GetId(), job.GetSerial()),
		workspace.Of(l.nodes["b"].workDir, spec.GetId(), job.GetSerial())
	for rank, dir := range []workspace.Dir{a, a, b, b} {
		l.append(dir.Log(rank), "")
	}
	return a, b
}

func (l *lab) report(id string, state pb.TaskState) *pb.Job {
	job, err := l.user.AwaitJob(l.ctx, &pb.GetJob{Id: id, Until: pb.JobState_JOB_STATE_STARTING})
	require.NoError(l.t, err)
	for i, name := range []string{"a", "b"} {
		require.NoError(l.t, agentcalls.ReportTask(l.ctx, l.user, &pb.ReportTask{
			Node: name, Lease: int64(l.nodes[name].lease), Job: job.GetSerial(), Attempt: job.GetStatus().GetAttempt(),
			Status: &pb.TaskStatus{State: state,
				Processes: []*pb.TaskProcess{{Rank: uint32(2 * i)}, {Rank: uint32(2*i + 1)}}},
		}))
	}
	return job
}

// lose ends a node's agent, and its lease with it.
func (l *lab) lose(name string) {
	l.nodes[name].stop()
	require.NoError(l.t, l.user.Revoke(l.ctx, l.nodes[name].lease))
}

func (l *lab) append(path, text string) {
	require.NoError(l.t, os.MkdirAll(filepath.Dir(path), 0o755))
	file, err := os.OpenFile(path, os.O_APPEND|os.O_CREATE|os.O_WRONLY, 0o644)
	require.NoError(l.t, err)
	_, err = file.WriteString(text)
	require.NoError(l.t, err)
	require.NoError(l.t, file.Close())
}
