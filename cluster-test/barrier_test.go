package clustertest

import (
	"fmt"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/testbed"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (c *cluster) waitArrived(member *testbed.Member, name string, ranks int) {
	c.t.Helper()
	eventually(c.t, fmt.Sprint(ranks, " ranks have arrived"), func() bool {
		resp, _ := member.Ask(patient(c.t), ops.GetBarrier(name))
		return int(resp.GetRendezvous().GetBarrier().GetArrived()) == ranks
	})
}

// The leader dies with five of eight ranks at the barrier, and the fifth has not
// heard that its arrival, or the add before it, counted.
func TestBarrierSurvivesItsLeader(t *testing.T) {
	t.Parallel()
	const size = 8
	c := startCluster(t, 3)
	ctx, witness := patient(t), c.leader()
	var ranks errgroup.Group
	var want [][]byte
	for rank := range size {
		want = append(want, []byte(strconv.Itoa(rank)))
	}
	arrive := func(store *client.Client, rank int) {
		counted := store.Start(ctx, ops.Batch(ops.Add([]byte("count"), 1, pb.AddOp_ENCODING_DECIMAL)))
		ranks.Go(func() error {
			_, err := counted()
			return err
		})
		ranks.Go(func() error {
			values, err := store.Gather(ctx, "sync", client.Arrival{Size: size, Ranks: []int{rank}, Values: want[rank : rank+1]})
			assert.Equal(t, want, values)
			return err
		})
	}
	for rank := range 4 {
		arrive(c.client(), rank)
	}
	c.waitArrived(witness, "sync", 4)

	fifth := c.client()
	_, err := fifth.Add(ctx, "open a session", 1)
	require.NoError(t, err)
	for _, m := range c.Members {
		m.Clients().DropReplies()
	}
	arrive(fifth, 4)
	c.waitArrived(witness, "sync", 5)
	witness = c.Others(c.killLeader())[0]
	c.Heal()

	arrive(c.client(), 5)
	arrive(c.client(), 6)
	c.waitArrived(witness, "sync", 7)
	arrive(c.client(), 7)
	require.NoError(t, ranks.Wait())
	assert.Equal(t, "8\n", run(t, c.muster("get", "count")).stdout)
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
