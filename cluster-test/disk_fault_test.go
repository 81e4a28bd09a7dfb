package clustertest

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/testkit/writers"
	"github.com/muster/muster/internal/tools/chaos/fault"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/tools/testbed/diskfault"
)

func (c *cluster) orderDisks(order diskfault.Order, members ...*testbed.Member) {
	c.t.Helper()
	for _, m := range members {
		require.NoError(c.t, m.Disk(testContext(c.t), order))
	}
}

func (c *cluster) inject(name string) fault.Injected {
	c.t.Helper()
	f, ok := fault.Named(name)
	require.True(c.t, ok, name)
	injected, err := f.Inject(testContext(c.t), c.Cluster, rand.New(rand.NewPCG(1, 0)))
	require.NoError(c.t, err)
	return injected
}

var lostBytes = regexp.MustCompile(`lost_bytes=[1-9]`)

func TestAcknowledgedWritesSurvivePowerCuts(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 3} {
		t.Run(fmt.Sprint(size, " members"), func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, size, "--snapshot-count=100")
			bytesWereLost := func() bool {
				return slices.ContainsFunc(c.Members, func(m *testbed.Member) bool { return lostBytes.MatchString(m.Log()) })
			}
			var rounds []*writers.Group
			for round := 0; round < 4 || !bytesWereLost(); round++ {
				require.Less(t, round, 20, "no cut found anything unsynced")
				w := c.startWriters(c.client().WithPrefix(strconv.Itoa(round)))
				c.waitWrites(w, 30)
				loss := []diskfault.Order{diskfault.LoseUnsynced, diskfault.TearUnsynced}[round%2]
				require.NoError(t, testbed.CutPower(testContext(t), loss, c.Members...))
				w.Abandon()
				rounds = append(rounds, w)
				c.restart()
			}
			for round, w := range rounds {
				c.requireWrites(c.client().WithPrefix(strconv.Itoa(round)), w, 1)
			}
			c.waitConverged()
		})
	}
}

func TestLostWriteCheckCatchesASkippedSync(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 3} {
		t.Run(fmt.Sprint(size, " members"), func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, size)
			w := c.startWriters(c.client())
			c.waitWrites(w, 5)
			c.orderDisks(diskfault.SkipSyncs, c.Members...)
			c.waitWrites(w, 5)
			require.NoError(t, testbed.CutPower(testContext(t), diskfault.LoseUnsynced, c.Members...))
			w.Abandon()
			c.restart()
			require.ErrorContains(t, w.Check(testContext(t), c.client(), 1), "lost a write")
		})
	}
}

func TestFullDiskStopsAMemberAndLosesNothing(t *testing.T) {
	t.Parallel()
	for _, logStore := range logStores {
		for _, size := range []int{1, 3} {
			t.Run(fmt.Sprintf("%s on %d", logStore, size), func(t *testing.T) {
				t.Parallel()
				if logStore != defaultLogStore {
					needs.Integration(t)
				}
				c := startCluster(t, size, "--log-store="+logStore)
				w := c.startWriters(c.client())
				c.waitWrites(w, 10)
				full := c.leader()
				require.NoError(t, full.FillDisk(testContext(t), func() {}))
				require.Contains(t, full.LogTail(), full.DataDir)
				if size > 1 {
					c.waitWrites(w, 10)
				}
				c.restart()
				c.waitWrites(w, 10)
				require.NoError(t, w.Finish(testContext(t)))
				c.requireWrites(c.client(full), w, 0)
				c.waitConverged()
			})
		}
	}
}

// Raft's own answer to a term that it cannot save is a panic.
func TestFullDiskDuringAnElectionStopsAMemberCleanly(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	leader := c.leader()
	full := c.Others(leader)[0]
	c.waitConverged()
	// Otherwise the first write to fail would be the log's high-water mark.
	eventually(t, "the vote file is at rest", func() bool {
		before := c.fileStamps()[filepath.Join(full.DataDir, "vote.db")]
		time.Sleep(1200 * time.Millisecond)
		return before == c.fileStamps()[filepath.Join(full.DataDir, "vote.db")]
	})
	require.NoError(t, full.FillDisk(testContext(t), leader.Kill))
	require.Contains(t, full.LogTail(), "writing vote.db")
	c.restart()
	c.waitConverged()
}

func TestCrashDuringASnapshotLosesNothing(t *testing.T) {
	t.Parallel()
	for _, logStore := range logStores {
		t.Run(logStore, func(t *testing.T) {
			t.Parallel()
			if logStore != defaultLogStore {
				needs.Integration(t)
			}
			c := startCluster(t, 3, "--log-store="+logStore)
			w := c.startWriters(c.client())
			for _, name := range []string{"crash-saving-snapshot", "crash-installing-snapshot", "crash-after-install"} {
				c.waitWrites(w, 50)
				injected := c.inject(name)
				victim := c.Members[slices.IndexFunc(c.Members, func(m *testbed.Member) bool { return !m.Running() })]
				partial, err := filepath.Glob(filepath.Join(victim.DataDir, "snapshots", "*.tmp"))
				require.NoError(t, err)
				require.NoError(t, injected.Repair(testContext(t)), name)
				if name == "crash-after-install" {
					require.Contains(t, victim.Log(), "dropping the log that an installed snapshot replaced")
				} else {
					require.Len(t, partial, 1, name)
					require.NoDirExists(t, partial[0])
				}
			}
			require.NoError(t, w.Finish(testContext(t)))
			c.requireWrites(c.client(), w, 0)
			c.waitConverged()
		})
	}
}

func TestEveryDiskFaultStrikesAnIdleCluster(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	c := startCluster(t, 3)
	for _, f := range fault.All() {
		if f.Disk {
			require.NoError(t, c.inject(f.Name).Repair(testContext(t)), f.Name)
		}
	}
	c.waitConverged()
	require.EqualValues(t, 1, c.statusOf(c.leader()).GetRevision(), "the faults changed a key")
}
