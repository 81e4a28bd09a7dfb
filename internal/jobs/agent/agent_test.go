package agent

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/frontend/eggroll"
	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/jobs/agent/task"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

const testTimeout = 2 * time.Minute

// lab is a member and some agents, named n0, n1 and so on, with two GPUs each.
type lab struct {
	t        testing.TB
	ctx      context.Context
	cluster  *membertest.Cluster
	store    *client.Client
	workDirs map[string]string
}

func startLab(t testing.TB, agents int) *lab {
	ctx := membertest.Context(t)
	cluster := membertest.Start(t, 1)
	l := &lab{t, ctx, cluster, cluster.Client(), map[string]string{}}
	for i := range agents {
		l.startAgent(l.config(fmt.Sprint("n", i)))
	}
	return l
}

func (l *lab) startAgent(cfg Config) {
	registered, ended := make(chan struct{}, 1), make(chan error, 1)
	cfg.Registered = func() { registered <- struct{}{} }
	l.workDirs[cfg.Name] = cfg.WorkDir
	go func() { ended <- Run(l.ctx, cfg) }()
	select {
	case <-registered:
	case err := <-ended:
		require.FailNow(l.t, "the agent did not register", "%v", err)
	}
	l.t.Cleanup(func() { assert.NoError(l.t, <-ended) })
}

func (l *lab) config(name string) Config {
	return Config{
		Frontends: task.Frontends{Proxy: tcpstore.RoundProxy{}, RegisterEggrollStore: eggroll.RegisterStore},
		Client:    l.store, Name: name, GPUs: []string{"GPU-a", "GPU-b"}, TTL: testTimeout,
		WorkDir: l.t.TempDir(),
		KeepFor: DefaultKeepFor, KeepBytes: DefaultKeepBytes, Env: Inheritable(os.Environ(), []string{"GORACE"}),
		Logger: hclog.NewNullLogger(),
	}
}

func script(id string, nodes, gpus uint32, command string) *pb.JobSpec {
	return &pb.JobSpec{Id: id, Command: command,
		Resources: &pb.JobResources{InstanceCount: nodes, GpusPerInstance: gpus}}
}

func (l *lab) start(spec *pb.JobSpec) *pb.Job {
	l.t.Helper()
	_, err := l.store.SubmitJob(l.ctx, spec)
	require.NoError(l.t, err)
	job, err := l.store.AwaitJob(l.ctx, &pb.GetJob{Id: spec.GetId(), Until: pb.JobState_JOB_STATE_RUNNING})
	require.NoError(l.t, err)
	return job
}

func (l *lab) wait(job *pb.Job, want pb.JobState) *pb.Job {
	l.t.Helper()
	job, err := l.store.WaitJob(l.ctx, job.GetSpec().GetId())
	require.NoError(l.t, err)
	require.Equal(l.t, want, job.GetStatus().GetState(), job.GetStatus().GetReason())
	return job
}

func (l *lab) workspace(job *pb.Job, node int) workspace.Dir {
	return workspace.Of(l.workDirs[job.GetTasks()[node].GetNode()], job.GetSpec().GetId(), job.GetSerial())
}

// line waits until a file has a whole line, and returns all that it has.
func (l *lab) line(path string) (text string) {
	l.t.Helper()
	require.Eventually(l.t, func() bool {
		content, _ := os.ReadFile(path)
		text = string(content)
		return strings.HasSuffix(text, "\n")
	}, testTimeout, 5*time.Millisecond, path)
	return strings.TrimSpace(text)
}

func TestJobGetsItsGPUsAndInputsButNoCredentials(t *testing.T) {
	t.Setenv("MUSTER_PASSWORD", "secret")
	t.Setenv("AWS_SECRET_ACCESS_KEY", "secret")
	t.Setenv("NCCL_DEBUG", "INFO")
	l := startLab(t, 1)
	holder := l.start(script("holder", 1, 1, `echo $CUDA_VISIBLE_DEVICES; sleep 600`))
	assert.Equal(t, "GPU-a", l.line(l.workspace(holder, 0).Log(0)))

	spec := script("env", 1, 1, `echo $CUDA_VISIBLE_DEVICES $NCCL_DEBUG $RATE >${{outputs.out}}/seen
		env; echo $TMPDIR >"$MUSTER_RESULT_DIR/tmp"`)
	spec.Inputs, spec.Outputs = map[string]*pb.JobData{"rate": {Value: "0.5"}}, map[string]*pb.JobData{"out": {}}
	spec.EnvironmentVariables = map[string]string{"RATE": "${{inputs.rate}}", "CUDA_VISIBLE_DEVICES": "GPU-a"}
	spec.Secrets = map[string]string{"key": "secret"}
	w := l.workspace(l.wait(l.start(spec), pb.JobState_JOB_STATE_SUCCEEDED), 0)
	assert.Equal(t, "GPU-b INFO 0.5", l.line(filepath.Join(w.Output("out"), "seen")))
	assert.NotContains(t, l.line(w.Log(0)), "secret")
	assert.NoDirExists(t, l.line(filepath.Join(w.Folder(0, workspace.Result), "tmp")))

	none := l.wait(l.start(script("none", 1, 0, `echo "[${CUDA_VISIBLE_DEVICES-all}]"`)),
		pb.JobState_JOB_STATE_SUCCEEDED)
	assert.Equal(t, "[]", l.line(l.workspace(none, 0).Log(0)))
}

func TestFailureNamesItsRankAndEndsTheOthers(t *testing.T) {
	t.Parallel()
	l := startLab(t, 2)
	for _, kind := range []pb.Distribution_Type{pb.Distribution_TYPE_NONE, pb.Distribution_TYPE_PYTORCH,
		pb.Distribution_TYPE_TENSORFLOW} {
		spec := script(kind.String(), 2, 1, `[ $NODE_RANK = 1 ] || sleep 600; printf 'out of \xff luck\n'; exit 9`)
		spec.Distribution = &pb.Distribution{Type: kind}
		job := l.wait(l.start(spec), pb.JobState_JOB_STATE_FAILED)
		assert.Regexp(t, `(?s)rank 1 .*exited with status 9.*out of .* luck`, job.GetStatus().GetReason())
		assert.EqualValues(t, 9, job.GetStatus().GetExitCode())
	}
}

func TestStopIsGracefulAndThenKills(t *testing.T) {
	t.Parallel()
	l := startLab(t, 1)
	const stubborn = `trap 'echo >told' TERM; (trap '' TERM; echo $BASHPID; exec sleep 600) & while :; do wait; done`
	for id, grace := range map[string]time.Duration{"killed": 10 * time.Minute, "overdue": 50 * time.Millisecond} {
		spec := script(id, 1, 2, stubborn)
		spec.StopGraceMs = new(grace.Milliseconds())
		job := l.start(spec)
		child, err := strconv.Atoi(l.line(l.workspace(job, 0).Log(0)))
		require.NoError(t, err)
		_, err = l.store.StopJob(l.ctx, id)
		require.NoError(t, err)
		if id == "killed" {
			l.line(filepath.Join(l.workspace(job, 0).Code(), "told"))
			nodes, err := l.store.Nodes(l.ctx)
			require.NoError(t, err)
			assert.Zero(t, nodes[0].GetFreeGpus())
			_, err = l.store.KillJob(l.ctx, id)
			require.NoError(t, err)
		}
		l.wait(job, pb.JobState_JOB_STATE_CANCELLED)
		assert.ErrorIs(t, syscall.Kill(child, 0), syscall.ESRCH)
	}
}

func TestTensorFlowTasksShareANodesGPUs(t *testing.T) {
	t.Parallel()
	l := startLab(t, 2)
	spec := script("tf", 2, 2, `echo "[$CUDA_VISIBLE_DEVICES] $TF_CONFIG"; sleep 600`)
	spec.Distribution = &pb.Distribution{Type: pb.Distribution_TYPE_TENSORFLOW, WorkerCount: 3, ParameterServerCount: 1}
	job := l.start(spec)
	at := func(node int, name string) string {
		return fmt.Sprintf(`"127.0.0.1:%d"`, job.GetTasks()[node].GetStatus().GetPorts()[name])
	}
	cluster := fmt.Sprintf(`{"ps":[%s],"worker":[%s,%s,%s]}`, at(1, "ps-0"), at(0, "worker-0"), at(1, "worker-1"),
		at(0, "worker-2"))
	for rank, want := range []struct {
		gpus, role string
		index      int
	}{{"GPU-a", "worker", 0}, {"GPU-a,GPU-b", "worker", 1}, {"GPU-b", "worker", 2}, {"", "ps", 0}} {
		assert.Equal(t,
			fmt.Sprintf(`[%s] {"cluster":%s,"environment":"cloud","task":{"type":%q,"index":%d}}`, want.gpus, cluster,
				want.role, want.index),
			l.line(l.workspace(job, rank%2).Log(rank)))
	}
}

func TestServicesAreListedAndFailAlone(t *testing.T) {
	t.Parallel()
	l := startLab(t, 2)
	spec := script("served", 2, 0, `until [ -e end ]; do sleep 0.02; done`)
	spec.Services = map[string]*pb.JobService{
		"broken": {Type: "custom", Command: "echo no such notebook; exit 3"},
		"web": {Type: "custom", Command: "echo $MUSTER_NODE_ADDRESS:$MUSTER_SERVICE_PORT; sleep 600",
			AllNodes: true},
	}
	job := l.start(spec)
	for job.GetTasks()[0].GetStatus().GetServices()[0].GetFailure() == "" {
		var err error
		job, err = l.store.AwaitJob(l.ctx, &pb.GetJob{Id: "served", AfterVersion: job.GetStatus().GetVersion()})
		require.NoError(t, err)
	}
	assert.Contains(t, job.GetTasks()[0].GetStatus().GetServices()[0].GetFailure(), "no such notebook")
	for node, task := range job.GetTasks() {
		services := task.GetStatus().GetServices()
		require.Len(t, services, 2-node)
		assert.Equal(t, services[1-node].GetAddress(), l.line(l.workspace(job, node).ServiceLog("web")))
		require.NoError(t, os.WriteFile(filepath.Join(l.workspace(job, node).Code(), "end"), nil, 0o600))
	}
	l.wait(job, pb.JobState_JOB_STATE_SUCCEEDED)
}

func TestNodeOnLoopbackIsToldToAdvertiseAnAddress(t *testing.T) {
	t.Parallel()
	l := startLab(t, 1)
	remote := l.config("remote")
	remote.Address = netip.MustParseAddr("192.0.2.1") // nothing dials it
	l.startAgent(remote)
	job := l.wait(l.start(script("apart", 2, 0, "true")), pb.JobState_JOB_STATE_FAILED)
	assert.Contains(t, job.GetStatus().GetReason(),
		"n0 has the address 127.0.0.1, which remote at 192.0.2.1 cannot reach")
}

func TestSecondAgentIsRefused(t *testing.T) {
	t.Parallel()
	l := startLab(t, 1)
	assert.ErrorIs(t, Run(l.ctx, l.config("n0")), client.ErrConflict)
	assert.ErrorIs(t, Run(l.ctx, l.config("no spaces")), client.ErrInvalid)
	squatter := l.config("other")
	squatter.WorkDir = l.workDirs["n0"]
	assert.ErrorContains(t, Run(l.ctx, squatter), "another agent is using the work directory")
}

func TestAgentNeedsOnlyItsOwnPermission(t *testing.T) {
	l := startLab(t, 0)
	require.NoError(t, errors.Join(
		l.store.AddUser(l.ctx, "root", "pw"), l.store.GrantRole(l.ctx, "root", "root"),
		l.store.AddUser(l.ctx, "nobody", "pw"),
		l.store.AddRole(l.ctx, "agents"), l.store.GrantPermission(l.ctx, "agents",
			&pb.Permission{Kind: pb.Permission_KIND_AGENT}),
		l.store.AddUser(l.ctx, "agent", "pw"), l.store.GrantRole(l.ctx, "agent", "agents"), l.store.EnableAuth(l.ctx),
	))
	as := func(user string) *client.Client {
		return membertest.Connect(t, client.Config{Endpoints: l.cluster.Endpoints(), User: user, Password: "pw"})
	}
	l.store = as("nobody")
	require.ErrorIs(t, Run(l.ctx, l.config("n0")), client.ErrPermissionDenied)

	// PyTorch's tasks meet in a round and Ray's through keys, for which Ray itself is not needed.
	programs := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(programs, "ray"), []byte("#!/bin/sh\n"), 0o700))
	t.Setenv("PATH", programs+":"+os.Getenv("PATH"))
	l.store = as("agent")
	l.startAgent(l.config("n0"))
	l.startAgent(l.config("n1"))
	l.store = as("root")
	for _, kind := range []pb.Distribution_Type{pb.Distribution_TYPE_PYTORCH, pb.Distribution_TYPE_RAY} {
		spec := script(kind.String(), 2, 1, "true")
		spec.Distribution = &pb.Distribution{Type: kind}
		l.wait(l.start(spec), pb.JobState_JOB_STATE_SUCCEEDED)
	}
	keys, err := l.store.NumKeys(l.ctx)
	require.NoError(t, err)
	assert.Zero(t, keys, "the tasks left keys behind")
}

func TestAnAgentWhoseTokenHasEndedKillsNoJob(t *testing.T) {
	l := startLab(t, 0)
	require.NoError(t, errors.Join(
		l.store.AddUser(l.ctx, "root", "pw"), l.store.GrantRole(l.ctx, "root", "root"),
		l.store.AddUser(l.ctx, "agent", "pw"), l.store.GrantRole(l.ctx, "agent", "root"), l.store.EnableAuth(l.ctx),
	))
	token, err := l.store.Login(l.ctx, "agent", "pw")
	require.NoError(t, err)
	cfg := l.config("n0")
	cfg.Client, cfg.TTL = l.store.WithToken(token), 5*time.Second
	l.startAgent(cfg)
	l.store = membertest.Connect(t, client.Config{Endpoints: l.cluster.Endpoints(), User: "root", Password: "pw"})
	files := t.TempDir()
	spec := script("job", 1, 0, fmt.Sprintf("cd %q; echo >began; until [ -e go ]; do sleep 0.05; done; echo alive "+
		">ended", files))
	spec.MaxRestarts = new(uint32(0))
	job := l.start(spec)
	l.line(filepath.Join(files, "began"))

	require.NoError(t, l.store.SetPassword(l.ctx, "agent", "another"))
	l.wait(job, pb.JobState_JOB_STATE_FAILED) // the lease has run out, which the agent cannot hear
	require.NoError(t, os.WriteFile(filepath.Join(files, "go"), nil, 0o600))
	assert.Equal(t, "alive", l.line(filepath.Join(files, "ended")))
}

// BenchmarkSubmitToRunning times a PyTorch gang of three on an idle cluster, until its processes have started.
func BenchmarkSubmitToRunning(b *testing.B) {
	l := startLab(b, 3)
	for i := 0; b.Loop(); i++ {
		spec := script(fmt.Sprint("job", i), 3, 2, "true")
		spec.Distribution = &pb.Distribution{Type: pb.Distribution_TYPE_PYTORCH, ProcessCountPerInstance: 2}
		job := l.start(spec)
		b.StopTimer()
		l.wait(job, pb.JobState_JOB_STATE_SUCCEEDED)
		b.StartTimer()
	}
}
