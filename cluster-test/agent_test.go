package clustertest

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (f *fleet) awaitPID(job *pb.Job, nodeRank int, pattern string) int {
	f.t.Helper()
	pid, err := strconv.Atoi(f.awaitPrinted(job, nodeRank, nodeRank, pattern))
	require.NoError(f.t, err)
	return pid
}

// running is false of a zombie, which in a container may never be reaped.
func running(pid int) bool {
	stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
	return syscall.Kill(pid, 0) == nil && !strings.Contains(string(stat), ") Z ")
}

func TestPyTorchJobOutlivesTheLeaderAndAnAgent(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	python := needs.Torch(t)
	f := startFleet(t)
	script, err := filepath.Abs("testdata/gated_reduce.py")
	require.NoError(t, err)
	spec := f.scriptJob("train", 2, 2, python+" "+script+" first second")
	spec.Distribution = &pb.Distribution{Type: pb.Distribution_TYPE_PYTORCH}
	job := f.awaitRunning(f.submit(spec), 1)
	pids := []int{f.awaitPID(job, 0, `began as process (\d+)`), f.awaitPID(job, 1, `began as process (\d+)`)}

	f.killLeader()
	f.open("first")
	for rank := range 2 {
		assert.Equal(t, "3", f.awaitPrinted(job, rank, rank, `attempt 1 passed first with sum (\d+)`))
	}
	assert.Zero(t, f.awaitRunning("train", 1).GetStatus().GetRestarts())

	dead := f.agentOf(job, 1)
	dead.Kill()
	f.awaitRunning("train", 2)
	assert.False(t, running(pids[0]) || running(pids[1]), "a rank of the first attempt is left")
	f.open("second")
	job = f.awaitEnd("train", pb.JobState_JOB_STATE_SUCCEEDED)
	assert.EqualValues(t, 1, job.GetStatus().GetRestarts())
	for rank := range 2 {
		assert.NotSame(t, dead, f.agentOf(job, rank))
		assert.Contains(t, f.rankLog(job, rank, rank), "attempt 2 passed second with sum 3")
	}
}

func TestJobsRunOnWithoutTheClusterUntilTheirNodeIsLost(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	f := startFleet(t)
	job := f.awaitRunning(f.submit(f.scriptJob("steady", 1, 1,
		`echo "pid $$ of $MUSTER_ATTEMPT"; gate ping; echo pong; gate end`)), 1)
	agent, pid := f.agentOf(job, 0), f.awaitPID(job, 0, `pid (\d+) of 1`)

	f.KillAll()
	agent.waitLine(`out of reach`)
	f.open("ping")
	f.awaitPrinted(job, 0, 0, `(pong)`)
	f.restart()
	agent.waitLine(`the cluster is back`)
	f.awaitRunning("steady", 1)
	require.True(t, running(pid))

	agent.Signal(syscall.SIGSTOP)
	moved := f.awaitRunning("steady", 2)
	assert.NotSame(t, agent, f.agentOf(moved, 0))
	agent.Signal(syscall.SIGCONT)
	eventually(t, "the agent registers again", func() bool { return strings.Count(agent.Stderr(), "registered:") == 2 })
	assert.False(t, running(pid), "the node came back with its old job")

	// An agent that is shut down hands its job on, too.
	f.agentOf(moved, 0).Signal(syscall.SIGTERM)
	f.agentOf(moved, 0).succeed()
	f.awaitRunning("steady", 3)
	f.open("end")
	f.awaitEnd("steady", pb.JobState_JOB_STATE_SUCCEEDED)
}

func TestAnAgentThatIsSentSIGTERMTwiceLeavesItsJobTimeToSave(t *testing.T) {
	t.Parallel()
	f := startFleet(t)
	saving := filepath.Join(t.TempDir(), "saving")
	script := `trap 'touch ` + saving + `; echo saving; while [ -e ` + saving +
		` ]; do sleep 0.05; done; echo saved; exit' TERM; ` +
		`echo ready; while :; do sleep 0.05; done`
	job := f.awaitRunning(f.submit(f.scriptJob("saver", 1, 0, script)), 1)
	f.awaitPrinted(job, 0, 0, `(ready)`)
	agent := f.agentOf(job, 0)
	agent.Signal(syscall.SIGTERM)
	f.awaitPrinted(job, 0, 0, `(saving)`)
	agent.Signal(syscall.SIGTERM)
	require.NoError(t, os.Remove(saving))
	agent.succeed()
	f.awaitPrinted(job, 0, 0, `(saved)`)
}

func TestPremiumJobEvictsSpotJobsAndGetsTheirGPUs(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	f := startFleet(t)
	// Making a directory is the claim on a GPU, which fails if it is in use.
	const claim = `gpus=$(for gpu in ${CUDA_VISIBLE_DEVICES//,/ }; do echo "$DIR/$MUSTER_NODE_NAME.$gpu"; done); mkdir $gpus || exit; `
	var spots []*pb.Job
	for i := range 3 {
		spec := f.scriptJob(fmt.Sprint("spot", i), 1, gpusPerAgent,
			claim+`trap 'echo saving; gate saved; rmdir $gpus; exit' TERM; echo "began $MUSTER_ATTEMPT"; gate end; rmdir $gpus`)
		spec.Tier, spec.StopGraceMs = pb.Tier_TIER_SPOT, new(testTimeout.Milliseconds())
		job := f.awaitRunning(f.submit(spec), 1)
		f.awaitPrinted(job, 0, 0, `(began 1)`)
		spots = append(spots, job)
	}

	spec := f.scriptJob("premium", 3, gpusPerAgent, claim+`echo "has $CUDA_VISIBLE_DEVICES"; rmdir $gpus`)
	spec.Tier = pb.Tier_TIER_PREMIUM
	f.submit(spec)
	for _, spot := range spots {
		f.awaitPrinted(spot, 0, 0, `(saving)`)
	}
	f.awaitJob("premium", func(job *pb.Job) bool {
		return assert.Equal(t, pb.JobState_JOB_STATE_QUEUED, job.GetStatus().GetState(),
			"while the spot jobs have processes")
	})
	f.open("saved")
	premium := f.awaitEnd("premium", pb.JobState_JOB_STATE_SUCCEEDED)
	for rank := range 3 {
		assert.Equal(t, "has 0,1\n", f.rankLog(premium, rank, rank))
	}

	f.open("end")
	for _, spot := range spots {
		status := f.awaitEnd(spot.GetSpec().GetId(), pb.JobState_JOB_STATE_SUCCEEDED).GetStatus()
		assert.Equal(t, []uint32{2, 1, 0}, []uint32{status.GetAttempt(), status.GetEvictions(), status.GetRestarts()})
	}
}

func TestCrashedAgentLeavesNoProcesses(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	if runtime.GOOS != "linux" {
		t.Skip("only on Linux can processes that leave their group be found")
	}
	f := startFleet(t)
	// One child has a session of its own, and one has neither a parent nor an environment.
	spec := f.scriptJob("messy", 1, 1, `setsid sleep 600 & a=$!; b=$(env -i sleep 600 >&2 & echo $!); sleep 600 &
		echo "attempt $MUSTER_ATTEMPT: $PPID $$ $a $b $!"; wait`)
	spec.Resources.NodeLabels = map[string]string{"agent": "a1"}
	f.submit(spec)
	agent := f.agents[0]
	family := func(attempt uint32) (pids []int) {
		line := f.awaitPrinted(f.awaitRunning("messy", attempt), 0, 0, fmt.Sprintf(`attempt %d: (.*)\n`, attempt))
		for field := range strings.FieldsSeq(line) {
			pid, err := strconv.Atoi(field)
			require.NoError(t, err)
			pids = append(pids, pid)
		}
		return pids
	}

	// Their guard ends them at once, with no agent.
	pids := family(1)
	agent.Kill()
	eventually(t, "the first attempt's processes are gone", func() bool { return !slices.ContainsFunc(pids, running) })
	f.restartAgent(agent)

	// If the guard dies too, the next agent does, and touches no other agent's job.
	pids = family(2)
	other := f.scriptJob("other", 1, 1, `gate end`)
	other.Resources.NodeLabels = map[string]string{"agent": "a2"}
	f.awaitRunning(f.submit(other), 1)
	require.NoError(t, syscall.Kill(pids[0], syscall.SIGSTOP))
	agent.Kill()
	require.NoError(t, syscall.Kill(pids[0], syscall.SIGKILL))
	require.True(t, running(pids[2]) && running(pids[3]), "the test leaves nothing to clean up")
	f.restartAgent(agent)
	assert.False(t, slices.ContainsFunc(pids, running), "it registered before they were gone")
	f.open("end")
	assert.EqualValues(t, 1, f.awaitEnd("other", pb.JobState_JOB_STATE_SUCCEEDED).GetStatus().GetAttempt())
}

func TestDevRunsJobs(t *testing.T) {
	t.Parallel()
	dev := start(t, withEnv(muster(t, "dev", "--port", "0", "--gpus", "3", "--leader-pid-file="),
		"CUDA_VISIBLE_DEVICES=4,5,6,7"))
	endpoints := dev.waitLine(`MUSTER_ENDPOINTS=\S+`)[0]
	job := func(args ...string) string {
		return start(t, withEnv(muster(t, append([]string{"job"}, args...)...), endpoints)).succeed()
	}
	file := filepath.Join(t.TempDir(), "job.yml")
	require.NoError(t, os.WriteFile(file, []byte("command: echo has $CUDA_VISIBLE_DEVICES\nresources: "+
		"{gpus_per_instance: 3}\n"), 0o600))
	id := strings.TrimSpace(job("submit", file))
	job("wait", id)
	assert.Contains(t, job("logs", id), "has 4,5,6\n")

	store, err := client.New(client.Config{Endpoints: strings.Split(strings.TrimPrefix(endpoints,
		"MUSTER_ENDPOINTS="), ",")})
	require.NoError(t, err)
	defer store.Close()
	enableAuth(t, store)
	job = func(args ...string) string {
		return start(t, withEnv(muster(t, append([]string{"job"}, args...)...), endpoints, "MUSTER_USER=root",
			"MUSTER_PASSWORD="+rootPassword)).succeed()
	}
	job("wait", strings.TrimSpace(job("submit", file)))
	dev.Signal(syscall.SIGINT)
	dev.succeed()
}
