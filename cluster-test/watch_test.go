package clustertest

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestPastTheHistoryLimitAWatchFailsAndAWaitRecovers(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3, "--history-bytes=1048576")
	ctx, away := testContext(t), c.Others(c.leader())[0]
	cutOff, writer := c.client(away), c.client(c.Others(away)...)
	watcher, err := cutOff.Watch(ctx, "key", client.WatchOptions{})
	require.NoError(t, err)
	awaited := make(chan error, 1)
	go func() { awaited <- cutOff.Wait(ctx, "awaited") }()
	eventually(t, "the wait is parked", func() bool {
		resp, err := away.Ask(ctx, &pb.Request{Body: &pb.Request_ListWaits{ListWaits: &pb.ListWaits{}}})
		return err == nil && resp.GetWaits().GetTotal() > 0
	})

	away.Clients().Refuse()
	require.NoError(t, writer.Set(ctx, "awaited", nil))
	for range 40 {
		require.NoError(t, writer.Set(ctx, "key", make([]byte, 64<<10)))
	}
	c.waitConverged()
	oldest := c.statusOf(away).GetCompactedRevision()
	require.Greater(t, oldest, int64(3))
	c.Heal()

	require.NoError(t, <-awaited)
	_, err = watcher.Next()
	require.ErrorIs(t, err, client.ErrCompacted)
	typed, _ := errors.AsType[*pb.Error](err)
	require.Equal(t, oldest, typed.GetOldestRevision())
	resumed, err := cutOff.Watch(ctx, "key", client.WatchOptions{StartRevision: oldest})
	require.NoError(t, err)
	events, err := resumed.Next()
	require.NoError(t, err)
	require.Equal(t, oldest, events[0].ModRevision)
}

// This runs alone: ten million events pass through this process, and every other test would queue behind them.
func TestOneOfAHundredWatchersStopsReading(t *testing.T) {
	needs.Integration(t)
	const watchers, writes, perStep, historyBytes = 100, 100_000, 1000, 4 << 20
	c := startCluster(t, 1, fmt.Sprint("--history-bytes=", historyBytes))
	// The watches last through every step, and testTimeout is for one step.
	ctx, giveUp := context.WithCancel(t.Context())
	hung := time.AfterFunc(testTimeout, giveUp)
	defer hung.Stop()
	store := c.client()
	all := make([]*client.Watcher, watchers)
	for i := range all {
		var err error
		all[i], err = store.Watch(ctx, "key", client.WatchOptions{})
		require.NoError(t, err)
	}
	// readTo requires every version after from, in order.
	readTo := func(w *client.Watcher, from, to int64) error {
		for event, err := range w.Events() {
			if from++; err == nil && event.Version != from {
				err = fmt.Errorf("version %d came in place of %d", event.Version, from)
			}
			if err != nil || from == to {
				return err
			}
		}
		return nil
	}

	for done := int64(0); done < writes; done += perStep {
		var step errgroup.Group
		for range perStep {
			result := store.Start(ctx, ops.Batch(ops.Put([]byte("key"), nil, 0)))
			step.Go(func() error { _, err := result(); return err })
		}
		for _, w := range all[1:] {
			step.Go(func() error { return readTo(w, done, done+perStep) })
		}
		require.NoError(t, step.Wait())
		hung.Reset(testTimeout)
	}
	require.Less(t, c.statusOf(c.Members[0]).GetHistoryBytes(), int64(2*historyBytes), "history was kept for the slow one")
	if err := readTo(all[0], 0, writes); err != nil {
		require.ErrorIs(t, err, client.ErrCompacted)
	}
}
