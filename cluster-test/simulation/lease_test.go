package simulation

import (
	"errors"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/internal/testkit/simnet"
)

const (
	holderTTL = 3 * time.Second
	// reconnectGrace is what a holder may get after an outage, once per renewal.
	reconnectGrace = 3 * time.Second
)

// passClusterTime waits until cluster time has advanced by d, as the leader
// among the given members tells it. It advances only while a lease exists.
func (c cluster) passClusterTime(d time.Duration, among ...*simcluster.Member) {
	c.t.Helper()
	began := c.Leader(among...).Status().GetClusterTimeMs()
	c.Eventually("cluster time has advanced by "+d.String(), func() bool {
		status := c.Leader(among...).Status()
		return status.GetClusterTimeMs() >= began+d.Milliseconds() || status.GetLeases() == 0
	})
}

// No term lasts as long as the lease, so a new leader that refilled leases
// would keep this one for ever.
func TestDeadHoldersLeaseExpiresAcrossElections(t *testing.T) {
	const term = holderTTL / 3
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		store, ctx := c.Client(), c.Context()
		lease, err := store.Grant(ctx, holderTTL)
		require.NoError(t, err)
		require.NoError(t, store.Set(ctx, "holder", nil, client.WithLease(lease)))

		for lived := time.Duration(0); ; lived += term {
			if _, err = store.Get(ctx, "holder"); errors.Is(err, client.ErrKeyNotFound) {
				break
			}
			require.NoError(t, err)
			require.LessOrEqual(t, lived, holderTTL+reconnectGrace+term, "elections keep the lease alive")
			c.killLeader()
			c.Leader()
			c.Restart()
			c.passClusterTime(term)
		}
		_, err = store.Renew(ctx, lease)
		require.ErrorIs(t, err, client.ErrLeaseNotFound)
		c.WaitConverged()
	})
}

func TestRenewedLeasesSurviveAStalledLeaderDisk(t *testing.T) {
	const holders, ttl, stall = 100, 5 * time.Second, 15 * time.Second
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		ctx, old := c.Context(), c.Leader()
		// Each client starts on the leader, so each must find its own way out.
		for _, m := range c.Others(old) {
			c.Network.Break(simnet.Fault{From: simcluster.ClientHost, To: m.Name, Refuse: true})
		}
		stores := []*client.Client{c.Client(), c.Client(), c.Client()}
		for i := range holders {
			store := stores[i%len(stores)]
			lease, err := store.Grant(ctx, ttl)
			require.NoError(t, err)
			t.Cleanup(store.KeepAlive(t.Context(), lease).Stop)
			require.NoError(t, store.Set(ctx, strconv.Itoa(i), nil, client.WithLease(lease)))
		}
		tied := c.Client(old)
		stranded, err := tied.Grant(ctx, ttl)
		require.NoError(t, err)
		c.Network.Heal()
		requireAllHeld := func(when string) {
			held, err := stores[0].NumKeys(ctx)
			require.NoError(t, err)
			require.EqualValues(t, holders, held, "leases left %s", when)
		}

		repair := old.StallDisk()
		began := time.Now()
		c.Leader(c.Others(old)...)
		renewed := make(chan error, 1)
		c.passClusterTime(ttl+reconnectGrace+time.Second, c.Others(old)...)
		// This lease has run out, which the old leader cannot know.
		go func() { _, err := tied.Renew(ctx, stranded); renewed <- err }()
		require.NotEmpty(t, old.Status().GetTrouble())
		time.Sleep(stall - time.Since(began))
		requireAllHeld("during the stall")

		repair()
		require.ErrorIs(t, <-renewed, client.ErrLeaseNotFound)
		c.WaitHealthy()
		c.passClusterTime(ttl + reconnectGrace)
		requireAllHeld("after the stall")

		// With every disk stalled, no renewal can be taken, so no time may pass.
		for _, m := range c.Members {
			time.AfterFunc(ttl+reconnectGrace, m.StallDisk())
		}
		time.Sleep(ttl + reconnectGrace)
		c.WaitHealthy()
		c.passClusterTime(ttl + reconnectGrace)
		requireAllHeld("after a stall of every disk")
	})
}

func TestWatcherAndKeeperOutlastTheLossOfAQuorum(t *testing.T) {
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		store, ctx := c.Client(), c.Context()
		watcher, err := store.Watch(ctx, "k", client.WatchOptions{})
		require.NoError(t, err)
		id, err := store.Grant(ctx, 3*time.Second)
		require.NoError(t, err)
		keeper := store.KeepAlive(ctx, id)
		defer keeper.Stop()
		require.NoError(t, store.Set(ctx, "k", []byte("before"), client.WithLease(id)))

		leader := c.Leader()
		require.NoError(t, c.Others(leader)[0].Terminate(ctx))
		require.NoError(t, leader.Terminate(ctx))
		c.Eventually("the keeper is uncertain", keeper.Uncertain)
		leader.Restart()
		c.Eventually("the keeper has renewed", func() bool { return !keeper.Uncertain() })
		require.NoError(t, store.Set(ctx, "k", []byte("after"), client.WithLease(id)), "an outage ends no lease")

		var values []string
		for event, err := range watcher.Events() {
			require.NoError(t, err)
			if values = append(values, string(event.Value)); len(values) == 2 {
				break
			}
		}
		assert.Equal(t, []string{"before", "after"}, values)
	})
}
