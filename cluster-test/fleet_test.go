package clustertest

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/tools/testbed"
	pb "github.com/muster/muster/proto/muster/v1"
)

// gpusPerAgent is what each of a fleet's agents offers.
const gpusPerAgent = 2

// fleet is three members and the three agents a1, a2 and a3.
type fleet struct {
	*cluster
	store  *client.Client
	agents []*fleetAgent
	// dir is shared with the jobs of scriptJob, as $DIR.
	dir string
}

// fleetAgent is one agent, through all its restarts.
type fleetAgent struct {
	*process
	name, workDir string
	command       func() *exec.Cmd
}

// startFleet starts a fleet on loopback. env is added to the agents' own.
func startFleet(t *testing.T, env ...string) *fleet {
	t.Helper()
	c := startCluster(t, 3)
	return c.startAgents(env, func(_ int, args ...string) *exec.Cmd { return c.muster(args...) })
}

// startFleetOnHosts starts a fleet in a network with no route out. The agents a1
// and a2 share a host, and a3 has another.
func startFleetOnHosts(t *testing.T, env ...string) *fleet {
	t.Helper()
	hosts := startHosts(t, "h1", "h2", "h3")
	c := startClusterOn(t, hosts, "--unsafe-open-jobs")
	return c.startAgents(env, func(i int, args ...string) *exec.Cmd { return c.musterOn(hosts[i/2], args...) })
}

func (c *cluster) startAgents(env []string, muster func(agent int, args ...string) *exec.Cmd) *fleet {
	c.t.Helper()
	f := &fleet{cluster: c, store: c.client(), dir: c.t.TempDir()}
	// A killed agent leaves its tasks' temporary directories, and t.TempDir is too long for their sockets.
	temp, err := os.MkdirTemp("", "")
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = os.RemoveAll(temp) })
	for i := range 3 {
		a := &fleetAgent{name: "a" + strconv.Itoa(i+1), workDir: c.t.TempDir()}
		a.command = func() *exec.Cmd {
			cmd := muster(i, "agent", "--name", a.name, "--work-dir", a.workDir, "--label", "agent="+a.name,
				"--gpus", strconv.Itoa(gpusPerAgent), "--node-ttl", "5s")
			return withEnv(cmd, slices.Concat([]string{"TMPDIR=" + temp, "CUDA_VISIBLE_DEVICES="}, env)...)
		}
		f.agents = append(f.agents, a)
		f.launch(a)
	}
	for _, a := range f.agents {
		a.waitLine(`registered`)
	}
	return f
}

func (f *fleet) launch(a *fleetAgent) {
	f.t.Helper()
	started := start(f.t, a.command())
	a.process = started
	f.t.Cleanup(func() {
		if f.t.Failed() {
			logs, _ := filepath.Glob(filepath.Join(a.workDir, "jobs/*/user_logs/*"))
			for _, path := range logs {
				text, _ := os.ReadFile(path)
				f.t.Logf("%s on %s:\n%s", strings.TrimPrefix(path, a.workDir), a.name, testbed.Tail(string(text)))
			}
		}
		// So that no job writes to the test's directories as they are removed.
		started.Signal(syscall.SIGCONT)
		started.Signal(syscall.SIGTERM)
		ctx, cancel := context.WithTimeout(context.Background(), testTimeout)
		defer cancel()
		_, _ = started.Wait(ctx)
	})
}

// restartAgent starts an agent that has ended, and waits until it has registered.
func (f *fleet) restartAgent(a *fleetAgent) {
	f.t.Helper()
	f.launch(a)
	a.waitLine(`registered`)
}

// agentOf returns the agent of one of a job's nodes.
func (f *fleet) agentOf(job *pb.Job, nodeRank int) *fleetAgent {
	name := job.GetTasks()[nodeRank].GetNode()
	return f.agents[slices.IndexFunc(f.agents, func(a *fleetAgent) bool { return a.name == name })]
}

// scriptJob returns a job whose command is a shell script, in which "gate NAME"
// waits for the test to open that gate.
func (f *fleet) scriptJob(id string, nodes, gpusPerNode uint32, script string) *pb.JobSpec {
	return &pb.JobSpec{
		Id: id, Command: `gate() { until [ -e "$DIR/$1" ]; do sleep 0.05; done; }; ` + script,
		Resources:            &pb.JobResources{InstanceCount: nodes, GpusPerInstance: gpusPerNode},
		EnvironmentVariables: map[string]string{"DIR": f.dir},
	}
}

func (f *fleet) open(gate string) {
	f.t.Helper()
	require.NoError(f.t, os.WriteFile(filepath.Join(f.dir, gate), nil, 0o600))
}

func (f *fleet) submit(spec *pb.JobSpec) (id string) {
	f.t.Helper()
	job, err := f.store.SubmitJob(testContext(f.t), spec)
	require.NoError(f.t, err)
	return job.GetSpec().GetId()
}

// submitFile runs "muster job submit".
func (f *fleet) submitFile(path string) (id string) {
	f.t.Helper()
	return strings.TrimSpace(start(f.t, f.muster("job", "submit", path)).succeed())
}

// awaitJob waits until a job meets a condition, which it must before it ends.
func (f *fleet) awaitJob(id string, condition func(*pb.Job) bool) (job *pb.Job) {
	f.t.Helper()
	for ctx := testContext(f.t); ; {
		next, err := f.store.AwaitJob(ctx, &pb.GetJob{Id: id, AfterVersion: job.GetStatus().GetVersion()})
		require.NoError(f.t, err, "the job was last seen as %v", job)
		if job = next; condition(job) {
			return job
		}
		require.False(f.t, job.GetStatus().GetState().Final(), "the job has ended: %v", job)
	}
}

// awaitRunning waits until an attempt runs on all its nodes.
func (f *fleet) awaitRunning(id string, attempt uint32) *pb.Job {
	f.t.Helper()
	return f.awaitJob(id, func(job *pb.Job) bool {
		return job.GetStatus().GetState() == pb.JobState_JOB_STATE_RUNNING && job.GetStatus().GetAttempt() == attempt
	})
}

// awaitEnd waits until a job has ended, which it must in the given state.
func (f *fleet) awaitEnd(id string, state pb.JobState) *pb.Job {
	f.t.Helper()
	return f.awaitJob(id, func(job *pb.Job) bool { return job.GetStatus().GetState() == state })
}

// workspace returns a job's workspace on one of its nodes.
func (f *fleet) workspace(job *pb.Job, nodeRank int) workspace.Dir {
	return workspace.Of(f.agentOf(job, nodeRank).workDir, job.GetSpec().GetId(), job.GetSerial())
}

// rankLog returns what a rank has printed so far, from its node's disk.
func (f *fleet) rankLog(job *pb.Job, nodeRank, rank int) string {
	text, _ := os.ReadFile(f.workspace(job, nodeRank).Log(rank)) // it may not be there yet
	return string(text)
}

// awaitPrinted waits until a rank prints a match of pattern, and returns the first group of its last.
func (f *fleet) awaitPrinted(job *pb.Job, nodeRank, rank int, pattern string) string {
	f.t.Helper()
	var found []string
	eventually(f.t, "rank "+strconv.Itoa(rank)+" prints "+pattern, func() bool {
		found = allMatches(pattern, f.rankLog(job, nodeRank, rank))
		return len(found) > 0
	})
	return found[len(found)-1]
}
