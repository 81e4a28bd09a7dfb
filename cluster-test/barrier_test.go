package clustertest

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/testbed"
)

func (c *cluster) waitArrived(member *testbed.Member, name string, ranks int) {
	c.t.Helper()
	eventually(c.t, fmt.Sprint(ranks, " ranks have arrived"), func() bool {
		resp, _ := member.Ask(testContext(c.t), ops.GetBarrier(name))
		return int(resp.GetRendezvous().GetBarrier().GetArrived()) == ranks
	})
}

func TestKilledCallerFailsTheBarrier(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	waiter := start(t, c.muster("barrier", "sync", "--rank", "0", "--size", "3"))
	victim := start(t, c.muster("barrier", "sync", "--rank", "1", "--size", "3", "--ttl", "3s", "--node-name", "gpu1"))
	c.waitArrived(c.leader(), "sync", 2)
	victim.Kill()
	ended := waiter.wait()
	assert.Equal(t, 1, ended.status)
	assert.Contains(t, ended.stderr, "rank 1 on gpu1 was lost: its lease expired")
}

func TestBarrierInAJobBelongsToItsRound(t *testing.T) {
	t.Parallel()
	j := startCluster(t, 1).job(fmt.Sprintf(`muster=%q
		if [ $MUSTER_ROUND = 2 ]; then exec "$muster" barrier sync --value "$NODE"; fi
		if [ $NODE = b ]; then gate never; fi
		exec "$muster" barrier sync --value stale --timeout 1s`, binary(t)), "--nnodes", "2", "--max-restarts", "1")
	a, b := j.node("a"), j.node("b", "--nproc-per-node", "2")
	assert.Contains(t, a.succeed(), "[rank 0] a\n[rank 0] b\n[rank 0] b\n")
	b.succeed()
	assert.Regexp(t, `ranks 1-2 have not arrived \(ranks 1-2 on b, last heartbeat [\d.]+s ago\)`, a.Stderr())
}
