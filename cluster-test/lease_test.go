package clustertest

import (
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
)

const (
	holderTTL = 3 * time.Second
	// reconnectGrace is what a holder may get after an outage, once per renewal.
	reconnectGrace = 3 * time.Second
)

// passClusterTime waits until cluster time has advanced by d, as the leader
// among the given members tells it. It advances only while a lease exists.
func (c *cluster) passClusterTime(d time.Duration, among ...*testbed.Member) {
	c.t.Helper()
	now := func() (time.Duration, bool) {
		status := c.statusOf(c.leader(among...))
		return time.Duration(status.GetClusterTimeMs()) * time.Millisecond, status.GetLeases() > 0
	}
	began, _ := now()
	eventually(c.t, "cluster time advances by "+d.String(), func() bool {
		at, running := now()
		return at >= began+d || !running
	})
}

func TestRenewedLeasesSurviveAPausedLeader(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	const holders = 100
	c := startCluster(t, 3)
	stores, ctx := []*client.Client{c.client(), c.client(), c.client()}, testContext(t)
	for i := range holders {
		store := stores[i%len(stores)]
		lease, err := store.Grant(ctx, holderTTL)
		require.NoError(t, err)
		t.Cleanup(store.KeepAlive(t.Context(), lease).Stop)
		require.NoError(t, store.Set(ctx, strconv.Itoa(i), nil, client.WithLease(lease)))
	}
	requireAllHeld := func(when string) {
		held, err := stores[0].NumKeys(ctx)
		require.NoError(t, err)
		require.EqualValues(t, holders, held, "leases left %s", when)
	}

	// When the old leader wakes, every deadline it knows of has passed.
	old := c.leader()
	old.Pause()
	c.passClusterTime(holderTTL+reconnectGrace, c.Others(old)...)
	requireAllHeld("during the pause")
	old.Resume()
	c.waitHealthy()
	c.passClusterTime(holderTTL)
	requireAllHeld("after the pause")

	// With everyone frozen, no renewal can be taken, so no time may pass.
	for _, m := range c.Members {
		m.Pause()
	}
	time.Sleep(holderTTL + time.Second)
	for _, m := range c.Members {
		m.Resume()
	}
	c.passClusterTime(holderTTL + reconnectGrace)
	requireAllHeld("after a pause of every member")
}
