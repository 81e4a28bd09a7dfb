package clustertest

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/testkit/writers"
)

const defaultLogStore = "wal"

var logStores = []string{defaultLogStore, "bolt"}

// SIGKILL keeps the page cache, so this shows that nothing is acknowledged
// before it is written; it cannot show that it was synced.
func TestAcknowledgedWritesSurviveKillingEveryMember(t *testing.T) {
	t.Parallel()
	for _, logStore := range logStores {
		for _, size := range []int{1, 3} {
			t.Run(fmt.Sprintf("%s on %d", logStore, size), func(t *testing.T) {
				t.Parallel()
				// The first kill finds only a log; later ones, snapshots too.
				if logStore != defaultLogStore {
					needs.Integration(t)
				}
				c := startCluster(t, size, "--log-store="+logStore, "--snapshot-count=150")
				var rounds []*writers.Group
				for round, writes := range []int64{10, 150, 50} {
					prefix := strconv.Itoa(round)
					w := c.startWriters(c.client().WithPrefix(prefix), c.client().WithPrefix(prefix))
					c.waitWrites(w, writes)
					c.KillAll()
					w.Abandon()
					rounds = append(rounds, w)

					c.restart()
					for earlier, w := range rounds {
						c.requireWrites(c.client().WithPrefix(strconv.Itoa(earlier)), w, 1)
					}
				}
				c.waitConverged()
			})
		}
	}
}

func TestCleanRestartKeepsEveryKindOfState(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	store, ctx := c.client(), testContext(t)
	lease, err := store.Grant(ctx, time.Hour)
	require.NoError(t, err)
	require.NoError(t, store.Set(ctx, "leased", []byte("old"), client.WithLease(lease)))
	before, err := store.Get(ctx, "leased")
	require.NoError(t, err)
	_, err = store.Do(ctx, ops.Batch(ops.Push([]byte("queue"), []byte("item")), ops.Append([]byte("leased"), []byte("er"))))
	require.NoError(t, err)

	for _, m := range c.Members {
		require.NoError(t, m.Terminate(ctx))
	}
	c.restart()

	// The same client goes on, so its session came back too.
	popped, err := store.Do(ctx, ops.Batch(ops.Pop([]byte("queue"))))
	require.NoError(t, err)
	assert.Equal(t, "item", string(ops.First(popped).GetItem()))
	page := ops.Page{Revision: before.ModRevision}
	history, err := store.Do(ctx, page.Request())
	require.NoError(t, err)
	assert.Equal(t, "old", string(ops.Found(ops.First(history)).GetValue()))
	after, err := store.Get(ctx, "leased")
	require.NoError(t, err)
	assert.Equal(t, "older", string(after.Value))
	require.NoError(t, store.Revoke(ctx, lease))
	_, err = store.Get(ctx, "leased")
	require.ErrorIs(t, err, client.ErrKeyNotFound)
	c.waitConverged()
}

// fileStamps returns the size and time of each file in the data directories.
func (c *cluster) fileStamps() map[string]string {
	stamps := map[string]string{}
	for _, m := range c.Members {
		require.NoError(c.t, filepath.WalkDir(m.DataDir, func(path string, entry fs.DirEntry, err error) error {
			if err != nil {
				return err
			}
			// A file that has just vanished is a change like any other.
			if info, err := entry.Info(); err == nil {
				stamps[path] = fmt.Sprint(info.Size(), info.ModTime())
			}
			return nil
		}))
	}
	return stamps
}
