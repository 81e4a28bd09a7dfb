package clustertest

import (
	"fmt"
	"io/fs"
	"maps"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
)

var logStores = []string{"wal", "bolt"}

// logStoreFlag selects a log store, and makes a test long unless it is the default.
func logStoreFlag(t *testing.T, logStore string) string {
	t.Helper()
	if logStore != logStores[0] {
		needs.Long(t)
	}
	return "--log-store=" + logStore
}

// SIGKILL keeps the page cache, so this shows that nothing is acknowledged
// before it is written; it cannot show that it was synced.
func TestAcknowledgedWritesSurviveKillingEveryMember(t *testing.T) {
	t.Parallel()
	for _, logStore := range logStores {
		for _, size := range []int{1, 3} {
			t.Run(fmt.Sprintf("%s on %d", logStore, size), func(t *testing.T) {
				t.Parallel()
				// The first kill finds only a log; later ones, snapshots too.
				c := startCluster(t, size, logStoreFlag(t, logStore), "--snapshot-count=150")
				var rounds []*writers
				for round, writes := range []int64{10, 150, 50} {
					prefix := strconv.Itoa(round)
					w := c.startWriters(c.client().WithPrefix(prefix), c.client().WithPrefix(prefix))
					c.waitWrites(w, writes)
					c.KillAll()
					w.abandon()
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
	store, ctx := c.client(), patient(t)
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

func TestMemberCatchesUpBySnapshot(t *testing.T) {
	t.Parallel()
	for _, logStore := range logStores {
		t.Run(logStore, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, 3, logStoreFlag(t, logStore), "--snapshot-count=50")
			behind := c.Others(c.leader())[0]
			behind.Kill()
			store := c.client(c.Others(behind)...)
			w := c.startWriters(store)
			c.waitWrites(w, 200)

			c.restart()
			c.waitWrites(w, 20)
			require.NoError(t, w.finish(patient(t)))
			c.waitConverged()
			// It was killed before it had a snapshot of its own to load.
			require.Contains(t, behind.Log(), "snapshot loaded")

			// What it was sent must last, and make it fit for a quorum.
			behind.Kill()
			c.restart()
			c.Others(behind)[0].Kill()
			c.requireWrites(c.client(behind), w, 0)
			c.waitConverged()
		})
	}
}

// The old leader's log ends in entries that never committed, and the entries
// that replaced them are gone from the new leader's log.
func TestDeposedLeaderWithUncommittedTailCatchesUpBySnapshot(t *testing.T) {
	t.Parallel()
	for _, logStore := range logStores {
		t.Run(logStore, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, 3, logStoreFlag(t, logStore), "--snapshot-count=20")
			old := c.leader()
			tied := c.client(old)
			stranded := c.startWriters(tied.WithPrefix("stranded"))
			c.waitWrites(stranded, 5)
			awaited := make(chan error, 1)
			go func() { awaited <- tied.Wait(patient(t), "awaited") }()

			c.Isolate(testbed.Silent, old)
			store := c.client(c.Others(old)...)
			require.NoError(t, store.Set(patient(t), "awaited", nil))
			w := c.startWriters(store)
			c.waitWrites(w, 100)
			require.NoError(t, w.finish(patient(t)))

			c.Heal()
			require.NoError(t, <-awaited, "a wait must see a key that came in a snapshot")
			c.waitWrites(stranded, 5)
			require.NoError(t, stranded.finish(patient(t)))
			c.requireWrites(tied.WithPrefix("stranded"), stranded, 0)
			c.requireWrites(tied, w, 0)
			c.waitConverged()
			require.Contains(t, old.Log(), "snapshot loaded")
		})
	}
}

func TestIdleClusterWritesNothing(t *testing.T) {
	t.Parallel()
	// Twenty ticks of cluster time, were it running.
	const quiet = 2 * time.Second
	c := startCluster(t, 3)
	store, ctx := c.client(), patient(t)
	lease, err := store.Grant(ctx, time.Second)
	require.NoError(t, err)
	require.NoError(t, store.Set(ctx, "kept", nil))
	require.NoError(t, store.Close())
	eventually(t, fmt.Sprintf("lease %d and the session are gone", lease), func() bool {
		status := c.statusOf(c.leader())
		return status.GetLeases() == 0 && status.GetSessions() == 0
	})

	// A tick may still be in flight, and a busy machine may force an election.
	eventually(t, "no member's log or files change for a while", func() bool {
		index, files := c.statusOf(c.leader()).GetCommitIndex(), c.fileStamps()
		for _, m := range c.Members {
			_, err := m.Ask(patient(t), ops.Batch(ops.Get([]byte("kept"))))
			require.NoError(t, err)
		}
		time.Sleep(quiet)
		return c.statusOf(c.leader()).GetCommitIndex() == index && maps.Equal(files, c.fileStamps())
	})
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
