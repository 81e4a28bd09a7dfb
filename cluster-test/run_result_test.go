package clustertest

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const unconfirmed = "this node's ranks succeeded, but the other nodes' are not known to have"

func TestNodeWhosePeerWasKilledDoesNotSucceed(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`[ $NODE = a ] || gate never`, "--nnodes=2", "--join-timeout=8s")
	b, a := j.node("b", "--node-ttl=2s"), j.node("a")
	b.rankPID(1)
	b.Kill()
	ended := a.wait()
	assert.Equal(t, 1, ended.status)
	assert.Contains(t, ended.stderr, unconfirmed)
	assert.Contains(t, ended.stderr, "nothing more was heard from b")
}

func TestNodeThatCannotHearOfItsPeersDoesNotSucceed(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`[ $NODE = a ] || gate never; gate end`, "--nnodes=2")
	a, b := j.node("a", "--cluster-timeout=5s"), j.node("b")
	a.rankPID(1)
	b.rankPID(1)
	j.Members[0].Kill()
	j.open("end")
	ended := a.wait()
	assert.Equal(t, 3, ended.status)
	assert.Contains(t, ended.stderr, unconfirmed)
}

func TestRunFollowsKubeflowsVariables(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	pod := func(rank string) *process {
		return start(t, withEnv(c.muster("run", "sh", "-c", "echo $RANK of $WORLD_SIZE"),
			"PET_NNODES=2", "PET_NPROC_PER_NODE=2", "PET_RDZV_ID=tune", "PET_NODE_RANK="+rank, "WORLD_SIZE=4", "RANK="+rank))
	}
	second, first := pod("1"), pod("0")
	assert.ElementsMatch(t, []string{"0", "1"}, allMatches(`(\d) of 4`, first.succeed()))
	assert.ElementsMatch(t, []string{"2", "3"}, allMatches(`(\d) of 4`, second.succeed()))
}

func TestRunDoesNotTrainAloneInALargerJob(t *testing.T) {
	t.Parallel()
	launch := func(settings string, flags ...string) outcome {
		cmd := muster(t, append(append([]string{"run", "--nproc-per-node=2"}, flags...), "echo", "trained")...)
		return run(t, withEnv(cmd, append(strings.Fields(settings), "TMPDIR="+t.TempDir())...))
	}
	for settings, named := range map[string]string{
		"WORLD_SIZE=4":                    "WORLD_SIZE=4",
		"WORLD_SIZE=2 RANK=1":             "WORLD_SIZE=2",
		"WORLD_SIZE=2 NODE_RANK=1":        "WORLD_SIZE=2",
		"WORLD_SIZE=4 PET_NNODES=1":       "WORLD_SIZE=4",
		"WORLD_SIZE=4 PET_NNODES=1:1":     "WORLD_SIZE=4",
		"MUSTER_NODE_COUNT=2 NODE_RANK=1": "MUSTER_NODE_COUNT=2",
		"PET_NNODES=2 PET_RDZV_ID=none":   "PET_NNODES=2",
		"PET_NODE_RANK=first":             "PET_NODE_RANK",
	} {
		ended := launch(settings)
		assert.Equal(t, 2, ended.status, settings)
		assert.Contains(t, ended.stderr, named)
		assert.Empty(t, ended.stdout, settings)
	}
	assert.Equal(t, 2, launch("WORLD_SIZE=2 RANK=0", "--nproc-per-node=3").status, "this size counts nodes")

	for _, settings := range []string{"WORLD_SIZE=2", "WORLD_SIZE=2 NODE_RANK=0", "WORLD_SIZE=2 RANK=0 PET_NNODES=1"} {
		assert.Zero(t, launch(settings).status, settings)
	}
	assert.Zero(t, launch("WORLD_SIZE=2 NODE_RANK=0 MUSTER_NODE_COUNT=1", "--nproc-per-node=3").status)
	overruled := launch("WORLD_SIZE=4 RANK=1 PET_NNODES=2", "--nnodes=1")
	assert.Zero(t, overruled.status)
	assert.Contains(t, overruled.stderr, "the flags overrule what the environment suggests: PET_NNODES=2")
}

func TestPodsThatAreJobsOfTheirOwnEachRunTheCommand(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job("")
	var pods []*process
	for _, rank := range []string{"0", "1"} {
		cmd := j.muster("run", "--nnodes=1", "sh", "-c", `echo working; until [ -e "$0/end" ]; do sleep 0.05; done`, j.dir)
		pod := start(t, withEnv(cmd, "PET_NNODES=2", "PET_RDZV_ID=tune", "PET_NODE_RANK="+rank))
		pod.waitLine(`working`)
		pods = append(pods, pod)
	}
	j.open("end")
	for _, pod := range pods {
		pod.succeed()
	}
}

func TestTorchrunDoesNotTrainAloneInALargerJob(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`echo trained`)
	for _, settings := range []string{"WORLD_SIZE=2 RANK=1", "WORLD_SIZE=2 PET_NNODES=1"} {
		ended := run(t, withEnv(j.torchrunCommand(j.Endpoints(), "a"), strings.Fields(settings)...))
		assert.NotZero(t, ended.status, settings)
		assert.Contains(t, ended.stderr, "WORLD_SIZE=2")
		assert.Empty(t, ended.stdout, settings)
	}
}

func TestLogDirectoryThatTakesNoNewFileStopsNoJob(t *testing.T) {
	t.Parallel()
	logs := filepath.Join(t.TempDir(), "logs")
	j := startCluster(t, 1).job(`gate end; [ $MUSTER_ROUND = 2 ]`, "--max-restarts=1", "--log-dir", logs)
	a := j.node("a")
	a.rankPID(1)
	require.NoError(t, os.RemoveAll(logs))
	j.open("end")
	assert.Contains(t, a.succeed(), "in round 2")
	assert.Contains(t, a.Stderr(), "the job goes on, but rank 0 has no log in this round")
}

func TestProgressFilesThatCannotBeMadeAtARestartStopNoJob(t *testing.T) {
	t.Parallel()
	temp := t.TempDir()
	j := startCluster(t, 1).job(`gate end; [ $MUSTER_ROUND = 2 ] && touch "$MUSTER_PROGRESS_FILE"`,
		"--max-restarts=1", "--progress-timeout=1h")
	a := start(t, withEnv(j.muster(j.args("a", nil)...), "TMPDIR="+temp))
	a.rankPID(1)
	require.NoError(t, os.RemoveAll(temp))
	j.open("end")
	assert.Contains(t, a.succeed(), "in round 2")
	assert.Contains(t, a.Stderr(), "the job goes on, but its progress is not watched in this round")
}

func TestFullStderrHoldsUpNeitherRunNorRegister(t *testing.T) {
	t.Parallel()
	c, stderr := startCluster(t, 1), newLogPipe(t)
	stderr.fill()
	for _, args := range [][]string{{"run", "--max-restarts=1", "--log-level=trace"}, {"register", "key", "value"}} {
		ended := run(t, stderr.asStderrOf(c.muster(append(args, "--", "false")...)))
		assert.Equal(t, 1, ended.status, args[0])
	}
}
