package clustertest

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (j *job) awaitRunState(state string) {
	j.t.Helper()
	eventually(j.t, "the run is "+state, func() bool {
		resp, err := j.leader().Ask(testContext(j.t),
			ops.RendezvousQuery(&pb.RendezvousQuery{Query: &pb.RendezvousQuery_GetRun{GetRun: &pb.GetRun{Id: "job"}}}))
		return err == nil && resp.GetRendezvous().GetRun().GetState().String() == "RUN_STATE_"+state
	})
}

func TestJoinTimeoutNamesTheAbsent(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`true`, "--nnodes", "4", "--join-timeout", "5s")
	a, c := j.node("a", "--node-rank", "0"), j.node("c", "--node-rank", "2")
	for _, ended := range []outcome{a.wait(), c.wait()} {
		assert.Equal(t, 1, ended.status)
		assert.Contains(t, ended.stderr, "2 of at least 4 nodes joined (a and c); absent: node ranks 1 and 3")
	}
}

func TestSpareReplacesANodeThatAlwaysFails(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`gate spare; [ $NODE != bad ] || exit 1; gate end; echo "$NODE is rank $RANK"`,
		"--nnodes", "2", "--max-restarts", "2")
	bad, good := j.node("bad"), j.node("good")
	bad.rankPID(1)
	spare := j.node("spare")
	spare.waitLine(`waiting as a spare`)
	j.open("spare")
	bad.waitLine(`this node sits out: it was first to fail in rounds 1 and 2`)
	spare.rankPID(3)
	j.open("end")

	assert.Contains(t, spare.succeed(), "spare is rank 0")
	assert.Contains(t, good.succeed(), "good is rank 1")
	assert.NotContains(t, bad.succeed(), "round 3")
}

func TestJobGrowsOnceHoweverShortTheLastCall(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`[ $WORLD_SIZE = 2 ] || exec sleep 600`, "--nnodes", "1:2", "--last-call", "0s")
	a := j.node("a")
	a.rankPID(1)
	j.node("b", "--health-check", "sleep 0.2").succeed()
	assert.Equal(t, []string{"1", "2"}, allMatches(`in round (\d+)`, a.succeed()))
}

func TestUnhealthyNodeSitsOut(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(`true`, "--nnodes", "2")
	sick := j.node("a", "--health-check", "echo checking; echo GPU 3 fell off the bus; exit 4")
	sick.waitLine(`this node sits out: its health check exited with status 4: GPU 3 fell off the bus`)
	b, c := j.node("b", "--health-check", "true"), j.node("c")
	b.succeed()
	c.succeed()
	assert.Empty(t, sick.succeed())
}

func TestNodeThatOutlastsItsLeaseIsFenced(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(printStore+`gate end`, "--nnodes", "2", "--max-restarts", "1", "--store", "local")
	a, b := j.nodeApart("a"), j.node("b", "--node-ttl", "3s")
	stale, fenced := b.dialStore(1), b.rankPID(1)
	spare := j.nodeApart("spare")
	spare.waitLine(`waiting as a spare`)

	j.Members[0].Clients().BlackHole()
	a.waitLine(`round 1 ended: contact was lost with b \(rank 1\)`)
	successor := spare.dialStore(2)
	requireSum(t, successor, 1)
	refused := make(chan error)
	go func() {
		_, err := stale.Add("counter", 100)
		refused <- err
	}()
	j.Heal()
	assert.Error(t, <-refused)
	requireGone(t, fenced)
	requireSum(t, successor, 2)

	b.waitLine(`waiting as a spare`)
	j.open("end")
	for _, node := range []*process{a, b, spare} {
		node.succeed()
	}
}

func TestRankThatStopsFirstIsNamed(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	// Rank 0 has exited, which is no stall; rank 2 hangs after its first step.
	j := startCluster(t, 1).job(`[ $RANK != 0 ] || exit 0
		while touch "$MUSTER_PROGRESS_FILE"; do [ $RANK != 2 ] || { echo stuck; sleep 600; }; sleep 0.1; done`,
		"--nnodes", "2", "--nproc-per-node", "2", "--progress-timeout", "3s")
	a, b := j.node("a"), j.node("b")
	for _, ended := range []outcome{a.wait(), b.wait()} {
		assert.Equal(t, 1, ended.status)
		assert.Regexp(t, `(?s)failed: rank 2 on b made no progress for [\d.]+s\nthe last lines of rank 2:.*\| stuck`,
			ended.stderr)
	}
}

func TestRelaunchWaitsForADeadJobsLeases(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`[ $NODE = new ] || sleep 600`)
	dead := j.node("dead", "--node-ttl", "3s")
	dead.rankPID(1)
	dead.Kill()
	assert.Contains(t, j.node("new").succeed(), "in round 1")
}

func TestRelaunchStaysTogetherWhileADeadJobsLeasesExpireOneByOne(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`[ ${NODE#new} != $NODE ] || sleep 600`, "--nnodes", "2")
	first, second := j.node("a", "--node-ttl", "3s"), j.node("b", "--node-ttl", "10m")
	first.rankPID(1)
	second.rankPID(1)
	early := j.node("new1")
	early.waitLine(`waiting as a spare`)
	first.Kill()
	second.waitLine(`the lease of a \(rank 0\) has expired`)
	second.Kill()
	late := j.node("new2")
	early.succeed()
	late.succeed()
}

func TestSurvivorsWaitForNeitherALastCallNorADeadNodesLease(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`[ $MUSTER_ROUND = 1 ] || exit 0; [ $NODE = b ] || exec sleep 600; gate killed; exit 1`,
		"--nnodes", "2:3", "--last-call", "1h", "--join-timeout", "1h", "--node-ttl", "1h")
	a, b, c := j.node("a"), j.node("b"), j.node("c")
	a.rankPID(1)
	a.Kill()
	j.open("killed")
	b.succeed()
	c.succeed()
}

func TestNodeThatIsSlowToStopKeepsItsPlace(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	j := startCluster(t, 1).job(`[ $MUSTER_ROUND = 1 ] || exit 0; [ $NODE = slow ] || { gate fail; exit 1; }
		trap '' TERM; echo ready; sleep 600`, "--nnodes", "2", "--max-restarts", "1", "--shutdown-grace", "6s")
	a, slow := j.node("a"), j.node("slow")
	slow.waitLine(`ready`)
	spare := j.node("spare")
	spare.waitLine(`waiting as a spare`)
	j.open("fail")
	assert.Contains(t, slow.succeed(), "in round 2")
	assert.Empty(t, spare.succeed())
	a.succeed()
}
