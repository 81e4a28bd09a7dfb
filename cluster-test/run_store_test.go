package clustertest

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/testkit/needs"
)

func TestStoreStaysOpenWhileAnotherNodesRanksSave(t *testing.T) {
	needs.Integration(t)
	// Node 0, which serves the store, is quick to stop. The test is the save of the other node's rank.
	const script = printStore + `[ $WORLD_SIZE != 3 ] || exit 0
		if [ $NODE = a ]; then gate fail; exit 1; fi
		trap 'echo saving; gate saved; exit' TERM; echo ready; gate never`
	underEachLauncher(t, func(t *testing.T, l launcher) {
		for name, end := range map[string]func(j *job, a *process){
			"growth":           func(j *job, _ *process) { l.start(j, "c") },
			"a peer's failure": func(j *job, _ *process) { j.open("fail") },
			"a peer's SIGTERM": func(_ *job, a *process) { a.Signal(syscall.SIGTERM) },
		} {
			t.Run(name, func(t *testing.T) {
				j := startCluster(t, 1).job(script, "--nnodes=2:3", "--max-restarts=0")
				a, b := l.start(j, "a"), l.start(j, "b")
				first, store := a.rankPID(1), b.dialStore(1)
				b.waitLine(`ready`)
				requireSum(t, store, 1)
				end(j, a)
				b.waitLine(`saving`)
				requireGone(t, first)
				outlastEchoes()
				if name == "a peer's SIGTERM" {
					a.Signal(syscall.SIGTERM) // a repeated signal does not end node 0's wait
					outlastEchoes()
					assert.NotContains(t, a.Stderr(), "Traceback")
				}
				requireSum(t, store, 2)
				requireSum(t, b.dialStore(1), 3)
				j.open("saved")
				assert.Equal(t, name == "growth", a.wait().status == 0)
				assert.Equal(t, name == "growth", b.wait().status == 0)
				assert.Equal(t, "0\n", start(t, j.muster("count")).succeed())
			})
		}
	})
}

func TestRestartWaitsForASaveThatOutlastsTheJoinTimeout(t *testing.T) {
	t.Parallel()
	const script = printStore + `[ $MUSTER_ROUND = 1 ] || exit 0
		if [ $NODE = a ]; then gate fail; exit 1; fi
		trap 'sleep 8; echo saving; gate saved; exit' TERM; echo ready; gate never`
	j := startCluster(t, 1).job(script, "--nnodes=2", "--max-restarts=1", "--join-timeout=6s")
	a, b := j.node("a"), j.node("b")
	b.waitLine(`ready`)
	spare := j.node("spare")
	spare.waitLine(`waiting as a spare`)
	j.open("fail")
	b.waitLine(`saving`)
	requireSum(t, b.dialStore(1), 1)
	j.open("saved")
	assert.Contains(t, b.succeed(), "in round 2")
	a.succeed()
}

func TestSecondCtrlCEndsTheWaitForOtherNodes(t *testing.T) {
	underEachLauncher(t, func(t *testing.T, l launcher) {
		j := startCluster(t, 1).job(`[ $NODE = a ] || trap '' TERM; echo ready; gate never`, "--nnodes=2",
			l.graceFlag+"=360"+l.second)
		a, b := l.start(j, "a"), l.start(j, "b")
		a.waitLine(`ready`)
		b.waitLine(`ready`)
		a.Signal(syscall.SIGINT)
		a.waitLine(`serving the store until`)
		a.Signal(syscall.SIGINT)
		assert.NotZero(t, a.wait().status)
	})
}

func TestNodeThatHasLeftStopsServingAStoreThatItCannotReach(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`[ $NODE = a ] || trap '' TERM; echo ready; gate never`, "--nnodes=2",
		"--shutdown-grace=1h")
	a, b := j.node("a", "--cluster-timeout=3s"), j.node("b")
	a.waitLine(`ready`)
	b.waitLine(`ready`)
	a.Signal(syscall.SIGTERM)
	a.waitLine(`serving the store until`)
	j.Members[0].Kill()
	assert.Contains(t, a.wait().stderr, "no longer serving the store")
}

func TestStoreIsThereWhenEveryLauncherReturns(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(printStore+`gate end`, "--nnodes=2", "--node-ttl=3s")
	nodes := []*process{j.node("a"), j.node("b")}
	store := nodes[1].dialStore(1)
	requireSum(t, store, 1)
	for _, node := range nodes {
		node.Signal(syscall.SIGSTOP)
	}
	j.waitShown(`(?s)lease ended.*lease ended`)
	for _, node := range nodes {
		node.Signal(syscall.SIGCONT)
	}
	requireSum(t, store, 2)
	j.open("end")
	for _, node := range nodes {
		node.succeed()
	}
}
