package clustertest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/needs"
)

// This file has the users of a cluster that is being upgraded.

const (
	userPassword = "the secret of a user"
	storedKeys   = 50
)

// site is a cluster with access control, and its users' programs.
type site struct {
	*cluster
	programs programs
}

// as gives cmd the cluster's endpoints and a user's password.
func (s site) as(user string, cmd *exec.Cmd) *exec.Cmd {
	password := userPassword
	if user == "root" {
		password = rootPassword
	}
	return withEnv(cmd, "MUSTER_ENDPOINTS="+strings.Join(s.Endpoints(), ","), "MUSTER_USER="+user, "MUSTER_PASSWORD="+password,
		"MUSTER_BINARY="+s.programs.muster, "PYTHONPATH="+s.programs.python, "PYTHONDONTWRITEBYTECODE=1", "OMP_NUM_THREADS=1")
}

// command returns a command of the users' muster.
func (s site) command(user string, args ...string) *exec.Cmd {
	return s.as(user, exec.Command(s.programs.muster, args...))
}

// do runs a command of the users' muster, which must succeed.
func (s site) do(user string, args ...string) string {
	s.t.Helper()
	return start(s.t, s.command(user, args...)).succeed()
}

// login returns this checkout's client, which keeps to the endpoints if any are given.
func (s site) login(user, password string, endpoints ...string) *client.Client {
	s.t.Helper()
	config := client.Config{Endpoints: endpoints, FixedEndpoints: endpoints != nil, User: user, Password: password}
	if endpoints == nil {
		config.Endpoints = s.Endpoints()
	}
	store, err := client.New(config)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = store.Close() })
	return store
}

// addUsers turns access control on. The user "ana" has the prefix "vision" and may submit jobs.
func (s site) addUsers() {
	passwordFile := func(password string) string {
		path := filepath.Join(s.t.TempDir(), "password")
		require.NoError(s.t, os.WriteFile(path, []byte(password), 0o600))
		return " --new-password-file " + path
	}
	for _, line := range []string{
		"role add vision", "role grant vision readwrite vision", "role grant vision jobs default",
		"role add agents", "role grant agents agent",
		"user add root --role root" + passwordFile(rootPassword),
		"user add ana --role vision" + passwordFile(userPassword),
		"user add agent --role agents" + passwordFile(userPassword),
		"auth enable",
	} {
		s.do("root", strings.Fields(line)...)
	}
}

// addKeys stores what requireContents looks for.
func (s site) addKeys() {
	ctx, store := testContext(s.t), s.login("ana", userPassword).WithPrefix("vision")
	for i := range storedKeys {
		require.NoError(s.t, store.Set(ctx, fmt.Sprint("stored/", i), []byte(strconv.Itoa(i))))
	}
	lease, err := store.Grant(ctx, 30*testTimeout)
	require.NoError(s.t, err)
	require.NoError(s.t, store.Set(ctx, "leased", []byte("held"), client.WithLease(lease)))
}

// requireContents checks the keys, the lease, the user's permissions and the queued jobs.
func (s site) requireContents(endpoints ...string) {
	t, ctx, ana := s.t, testContext(s.t), s.login("ana", userPassword, endpoints...)
	t.Helper()
	store := ana.WithPrefix("vision")
	for i := range storedKeys {
		kv, err := store.Get(ctx, fmt.Sprint("stored/", i))
		require.NoError(t, err)
		require.Equal(t, strconv.Itoa(i), string(kv.Value))
	}
	leased, err := store.Get(ctx, "leased")
	require.NoError(t, err)
	lease, err := store.Lease(ctx, leased.Lease)
	require.NoError(t, err)
	require.Equal(t, []string{"leased"}, lease.Keys)
	require.ErrorIs(t, ana.Set(ctx, "speech/k", nil), client.ErrPermissionDenied)
	for _, id := range queuedJobs {
		job, err := ana.Job(ctx, id)
		require.NoError(t, err)
		require.Zero(t, job.GetStatus().GetAttempt(), "job %s is still queued", id)
	}
}

var queuedJobs = []string{"queued1", "queued2"}

// submit submits a job whose code is a script.
func (s site) submit(name, script string) {
	file, src := jobFolder(s.t, "command: sh run.sh\nname: "+name)
	require.NoError(s.t, os.WriteFile(filepath.Join(src, "run.sh"), []byte(script), 0o600))
	s.do("ana", "job", "submit", file)
}

func (s site) requireJobPrints(name, want string) {
	s.t.Helper()
	s.do("ana", "job", "wait", name)
	assert.Equal(s.t, want, s.do("ana", "job", "logs", name))
}

// startAgent starts the agent of a node.
func (s site) startAgent(node string) *process {
	agent := start(s.t, s.command("agent", "agent", "--name", node, "--work-dir", s.t.TempDir(), "--gpus", "0"))
	agent.waitLine("registered")
	return agent
}

// workers are programs that use the cluster until they are stopped, and print each step.
type workers struct {
	t        *testing.T
	stopFile string
	// nodes run the ranks of a PyTorch job.
	clients, nodes []*process
}

// startClients starts a program on the Python package, and the one on the Go client if there is one.
func (s site) startClients(name string) *workers {
	w := &workers{t: s.t, stopFile: filepath.Join(s.t.TempDir(), "stop")}
	w.clients = []*process{start(s.t, s.as("ana", exec.Command(needs.Torch(s.t), "testdata/upgrade/names.py", "vision/python/"+name, w.stopFile)))}
	if s.programs.goClient != "" {
		w.clients = append(w.clients, start(s.t, s.as("ana", exec.Command(s.programs.goClient, "vision/go/"+name, w.stopFile))))
	}
	return w
}

// startTraining adds a PyTorch job of two nodes to the workers.
func (s site) startTraining(w *workers) {
	for _, node := range []string{"a", "b"} {
		w.nodes = append(w.nodes, start(s.t, s.command("ana", "run", "--prefix", "vision", "--rdzv-id", "training", "--nnodes", "2",
			"--node-name", node, "--", "sh", "-c", `echo "started in round $MUSTER_ROUND"; exec "$@"`, "sh",
			needs.Torch(s.t), "testdata/upgrade/train.py", w.stopFile)))
	}
}

// awaitSteps waits until every worker has made a whole step from now on.
func (w *workers) awaitSteps() {
	w.t.Helper()
	next := map[*process]int{}
	for _, worker := range append(w.clients, w.nodes...) {
		next[worker] = strings.Count(worker.Stdout(), "step ") + 2
	}
	for worker, step := range next {
		worker.waitLine(fmt.Sprintf(`step %d$`, step))
	}
}

// finish requires that no worker has failed, and that no rank has restarted.
func (w *workers) finish() {
	w.t.Helper()
	require.NoError(w.t, os.WriteFile(w.stopFile, nil, 0o600))
	for _, program := range w.clients {
		assert.Contains(w.t, program.succeed(), "step 1\n")
	}
	if w.nodes != nil {
		requireSameWeights(w.t, len(w.nodes), w.nodes...)
	}
	for _, node := range w.nodes {
		assert.Equal(w.t, []string{"1"}, allMatches(`started in round (\d+)`, node.Stdout()), "no rank may restart")
	}
}

const printRank = `echo "rank $RANK of $WORLD_SIZE"`

func (s site) requireTwoRanks(launcher *process) {
	s.t.Helper()
	assert.ElementsMatch(s.t, []string{"0", "1"}, allMatches(`rank (\d) of 2`, launcher.succeed()))
}

// startTorchrun forms a round of two ranks through the Python package's back end.
func (s site) startTorchrun() *process {
	cmd := exec.Command(filepath.Join(filepath.Dir(needs.Torch(s.t)), "torchrun"), "--rdzv-backend=muster", "--rdzv-id=vision",
		"--rdzv-endpoint="+strings.Join(s.Endpoints(), ","), "--nnodes=1", "--nproc-per-node=2", "--no-python", "sh", "-c", printRank)
	return start(s.t, withEnv(s.as("ana", cmd), "TMPDIR="+s.t.TempDir()))
}

// requireProgramsWork starts new clients, a launcher and an agent, and has each do its work.
// No other node may take jobs.
func (s site) requireProgramsWork(name string) {
	s.t.Helper()
	clients, agent := s.startClients(name), s.startAgent(name)
	s.requireTwoRanks(start(s.t, s.command("ana", "run", "--prefix", "vision", "--rdzv-id", name, "--nproc-per-node", "2", "--", "sh", "-c", printRank)))
	s.submit(name, "echo "+name)
	s.requireJobPrints(name, name+"\n")
	agent.Signal(syscall.SIGTERM)
	agent.succeed()
	clients.finish()
}
