package simulation

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/workload"
	"github.com/muster/muster/internal/tools/testbed/diskfault"
)

// These tests are of the simulation itself: its crashes must be as hard as real ones.

func TestAKilledLeaderHandsNothingOverAndWritesNothing(t *testing.T) {
	simulate(t, sized(3, slowElections), func(t *testing.T, c cluster) {
		c.waitWrites(c.startWriters(c.Client()), 5)
		leader := c.killLeader()
		logged, files := leader.Log(), c.fileStamps(leader)
		c.WaitHealthy()
		time.Sleep(5 * time.Second)
		assert.Equal(t, logged, leader.Log())
		assert.Equal(t, files, c.fileStamps(leader))
		assert.Contains(t, c.Leader().Log(), "a majority has no leader", "its successor was not elected, but appointed")
	})
}

// The planted bug is below the members: their disks acknowledge syncs that they never do.
func TestAPowerCutCatchesASkippedSync(t *testing.T) {
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		w := c.startWriters(c.Client())
		c.waitWrites(w, 5)
		for _, m := range c.Members {
			m.Disk(diskfault.SkipSyncs)
		}
		c.waitWrites(w, 5)
		c.CutPower(diskfault.LoseUnsynced, c.Members...)
		w.Abandon()
		c.Restart()
		require.ErrorContains(t, w.Check(c.Context(), c.Client(), 1), "lost a write")
	})
}

func TestDiskFaultsStrikeWhereTheyAim(t *testing.T) {
	t.Parallel()
	for name, logged := range map[string]string{
		"power-cut-all":            "the disk has halted",
		"fill-disk":                "make room",
		"kill-saving-snapshot":     "the disk has halted",
		"kill-installing-snapshot": "the disk has halted",
		"kill-after-install":       "dropping the log that an installed snapshot replaced",
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := baseSchedule(step{name, 304 * time.Millisecond, 2 * time.Second})
			s.snapshotCount = 20
			findings := judge(t, s.cluster(), func(t *testing.T, c *simcluster.Cluster) *workload.Run {
				load := s.run(t, c, native(c.Client()))
				var logs strings.Builder
				for _, m := range c.Members {
					logs.WriteString(m.Log())
				}
				assert.True(t, strings.Contains(logs.String(), logged), "no member logged %q", logged)
				return load
			})
			for _, finding := range findings {
				assert.NotEqual(t, check.Fail, finding.Verdict, "%s", finding)
			}
		})
	}
}
