package client_test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestBarriers(t *testing.T) {
	t.Parallel()
	root := membertest.Start(t, 3).Client()
	for name, check := range map[string]func(context.Context, *testing.T, *client.Client){
		"the absent are named": checkAbsentAreNamed,
		"gather":               checkGather,
		"conflicts":            checkBarrierConflicts,
		"lost lease":           checkLostLeaseFailsWaiters,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(membertest.Context(t), t, root.WithPrefix(name))
		})
	}
}

// arrive waits at barrier "sync" in the background, and returns once the arrivals count.
func arrive(ctx context.Context, t *testing.T, c *client.Client, arrivals ...client.Arrival) *errgroup.Group {
	t.Helper()
	var waiting errgroup.Group
	for _, arrival := range arrivals {
		waiting.Go(func() error { return c.Barrier(ctx, "sync", arrival) })
	}
	require.Eventually(t, func() bool {
		resp, _ := c.Do(ctx, ops.GetBarrier("sync"))
		return int(resp.GetRendezvous().GetBarrier().GetArrived()) == len(arrivals)
	}, membertest.Timeout, membertest.Poll)
	return &waiting
}

func checkAbsentAreNamed(ctx context.Context, t *testing.T, c *client.Client) {
	late := []int{4, 23, 40}
	var arrivals []client.Arrival
	for rank := range 80 {
		if !slices.Contains(late, rank) {
			arrivals = append(arrivals, client.Arrival{Size: 80, Ranks: []int{rank}})
		}
	}
	waiting := arrive(ctx, t, c, arrivals...)

	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	err := c.Barrier(brief, "sync", arrivals[0])
	require.EqualError(t, err,
		`barrier "sync" timed out with 77 of 80 ranks present: ranks 4, 23 and 40 have not arrived`)
	assert.ErrorIs(t, err, client.ErrTimeout)
	assert.ErrorIs(t, err, context.DeadlineExceeded)
	var absent *client.AbsentError
	require.ErrorAs(t, err, &absent)
	assert.Equal(t, []client.AbsentRanks{{First: 4, Last: 4}, {First: 23, Last: 23}, {First: 40, Last: 40}},
		absent.Absent)

	require.NoError(t, c.Barrier(ctx, "sync", client.Arrival{Size: 80, Ranks: late}))
	require.NoError(t, waiting.Wait())
}

func checkGather(ctx context.Context, t *testing.T, c *client.Client) {
	want := [][]byte{[]byte("zero"), {}, {0xff, 0}, []byte("three")}
	var hosts errgroup.Group
	for _, ranks := range [][]int{{3, 0}, {1, 2}, {3, 0}} { // the last is a retry
		hosts.Go(func() error {
			got, err := c.Gather(ctx, "sync", client.Arrival{
				Size: 4, Ranks: ranks, Values: [][]byte{want[ranks[0]], want[ranks[1]]},
				Host: fmt.Sprint("host", ranks[0]),
			})
			assert.Equal(t, want, got)
			return err
		})
	}
	require.NoError(t, hosts.Wait())
}

func checkBarrierConflicts(ctx context.Context, t *testing.T, c *client.Client) {
	waiting := arrive(ctx, t, c, client.Arrival{Size: 4, Ranks: []int{1}, Host: "gpu1"})
	err := c.Barrier(ctx, "sync", client.Arrival{Size: 5, Ranks: []int{0}, Host: "gpu2"})
	assert.ErrorIs(t, err, client.ErrConflict)
	assert.ErrorContains(t, err, `rank 0 on gpu2 gives barrier "sync" size 5, but rank 1 on gpu1 gave it size 4`)
	assert.ErrorContains(t, c.Barrier(ctx, "sync", client.Arrival{Size: 4, Ranks: []int{1}, Host: "gpu2"}),
		"from gpu1, and now from gpu2")
	for _, bad := range []client.Arrival{{}, {Size: 4}, {Size: 4, Ranks: []int{-1}}, {Size: 4, Ranks: []int{4}}} {
		assert.ErrorIs(t, c.Barrier(ctx, "sync", bad), client.ErrInvalid)
	}

	require.NoError(t, c.DeleteBarrier(ctx, "sync"))
	assert.ErrorIs(t, waiting.Wait(), client.ErrNotFound)
	assert.NoError(t, c.Barrier(ctx, "sync", client.Arrival{Size: 1, Ranks: []int{0}}))
}

func checkLostLeaseFailsWaiters(ctx context.Context, t *testing.T, c *client.Client) {
	lease, err := c.Grant(ctx, 3*time.Second)
	require.NoError(t, err)
	keeper := c.KeepAlive(ctx, lease)
	waiting := arrive(ctx, t, c, client.Arrival{Size: 3, Ranks: []int{2}, Host: "gpu2", Lease: lease})
	keeper.Stop()
	err = c.Barrier(ctx, "sync", client.Arrival{Size: 3, Ranks: []int{0}})
	assert.EqualError(t, err, `barrier "sync" has failed: rank 2 on gpu2 was lost: its lease expired`)
	assert.ErrorIs(t, waiting.Wait(), client.ErrFenced)
}
