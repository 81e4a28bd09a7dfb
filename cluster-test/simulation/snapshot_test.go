package simulation

import (
	"fmt"
	"io/fs"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/server"
	"github.com/muster/muster/server/disk"
)

var logStores = []string{disk.WAL, disk.Bolt}

func snapshotsEvery(entries uint64, logStore string) func(*server.Config) {
	return func(config *server.Config) { config.SnapshotCount, config.LogStore = entries, logStore }
}

func TestMemberCatchesUpBySnapshot(t *testing.T) {
	t.Parallel()
	for _, logStore := range logStores {
		t.Run(logStore, func(t *testing.T) {
			simulate(t, sized(3, snapshotsEvery(50, logStore)), func(t *testing.T, c cluster) {
				behind := c.Others(c.Leader())[0]
				behind.Kill()
				store := c.Client(c.Others(behind)...)
				w := c.startWriters(store)
				c.waitWrites(w, 200)

				c.Restart()
				c.waitWrites(w, 20)
				require.NoError(t, w.Finish(c.Context()))
				c.WaitConverged()
				// It was killed before it had a snapshot of its own to load.
				require.Contains(t, behind.Log(), "snapshot loaded")

				// What it was sent must last, and make it fit for a quorum.
				behind.Kill()
				c.Restart()
				c.Others(behind)[0].Kill()
				require.NoError(t, w.Check(c.Context(), c.Client(behind), 0))
				c.WaitConverged()
			})
		})
	}
}

// The old leader's log ends in entries that never committed, and the entries
// that replaced them are gone from the new leader's log.
func TestDeposedLeaderWithUncommittedTailCatchesUpBySnapshot(t *testing.T) {
	t.Parallel()
	for _, logStore := range logStores {
		t.Run(logStore, func(t *testing.T) {
			simulate(t, sized(3, snapshotsEvery(20, logStore)), func(t *testing.T, c cluster) {
				old := c.Leader()
				tied := c.Client(old)
				stranded := c.startWriters(tied.WithPrefix("stranded"))
				c.waitWrites(stranded, 5)
				awaited := make(chan error, 1)
				go func() { awaited <- tied.Wait(c.Context(), "awaited") }()
				// Without a pause in virtual time, the wait would always arrive after the cut, and never park.
				time.Sleep(100 * time.Millisecond)

				c.Isolate(simcluster.Silent, old)
				store := c.Client(c.Others(old)...)
				require.NoError(t, store.Set(c.Context(), "awaited", nil))
				w := c.startWriters(store)
				c.waitWrites(w, 100)
				require.NoError(t, w.Finish(c.Context()))

				c.Network.Heal()
				require.NoError(t, <-awaited, "a wait must see a key that came in a snapshot")
				c.waitWrites(stranded, 5)
				require.NoError(t, stranded.Finish(c.Context()))
				require.NoError(t, stranded.Check(c.Context(), tied.WithPrefix("stranded"), 0))
				require.NoError(t, w.Check(c.Context(), tied, 0))
				c.WaitConverged()
				require.Contains(t, old.Log(), "snapshot loaded")
			})
		})
	}
}

func TestIdleClusterWritesNothing(t *testing.T) {
	const quiet = 10 * time.Second
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		store, ctx := c.Client(), c.Context()
		lease, err := store.Grant(ctx, time.Second)
		require.NoError(t, err)
		require.NoError(t, store.Set(ctx, "kept", nil))
		require.NoError(t, store.Close())
		c.Eventually(fmt.Sprintf("lease %d and the session are gone", lease), func() bool {
			status := c.Leader().Status()
			return status.GetLeases() == 0 && status.GetSessions() == 0
		})

		time.Sleep(quiet) // The log's high-water mark is still to be raised.
		index, files := c.Leader().Status().GetCommitIndex(), c.fileStamps(c.Members...)
		for _, m := range c.Members {
			_, err := m.Ask(c.Context(), ops.Batch(ops.Get([]byte("kept"))))
			require.NoError(t, err)
		}
		time.Sleep(quiet)
		require.Equal(t, index, c.Leader().Status().GetCommitIndex())
		require.Equal(t, files, c.fileStamps(c.Members...))
	})
}

// fileStamps returns the size and time of each file in the data directories.
func (c cluster) fileStamps(members ...*simcluster.Member) map[string]string {
	stamps := map[string]string{}
	for _, m := range members {
		require.NoError(c.t, filepath.WalkDir(m.DataDir(), func(path string, entry fs.DirEntry, err error) error {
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
