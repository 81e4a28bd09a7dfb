package clustertest

import (
	"context"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/testbed"
)

const (
	wipedWords   = "has run before with another data directory"
	oldCopyWords = "it is an old copy, or has lost writes"
)

// awaitRecorded waits until every running member has the record of every member's directory.
func (c *cluster) awaitRecorded() {
	c.t.Helper()
	eventually(c.t, "every member is recorded as started", func() bool {
		for _, m := range c.Members {
			for _, listed := range c.statusOf(m).GetMembers() {
				if !listed.GetStarted() {
					return false
				}
			}
		}
		return true
	})
}

func (c *cluster) count(members ...*testbed.Member) int64 {
	c.t.Helper()
	sum, err := c.client(members...).Add(testContext(c.t), "count", 1)
	require.NoError(c.t, err)
	return sum
}

func TestAWipedMajorityAwaitsTheMemberThatKnowsBetter(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	c.count()
	c.awaitRecorded()
	c.KillAll()
	witness, wiped := c.Members[2], c.Members[:2]
	for _, m := range wiped {
		require.NoError(t, os.Rename(m.DataDir, m.DataDir+".unmounted"))
		require.NoError(t, m.Restart())
	}
	for _, m := range wiped {
		eventually(t, "it logs whom it awaits", func() bool { return strings.Contains(m.Log(), "awaiting=[m3]") })
		require.Contains(t, c.statusOf(m).GetTrouble(), "it awaits m3 ("+witness.PeerAddr+")")
		require.Zero(t, c.statusOf(m).GetTerm())
		m.ExpectExit()
	}

	require.NoError(t, witness.Restart())
	for _, m := range wiped {
		require.NoError(t, m.AwaitRefusal(testContext(t), wipedWords))
		require.NoError(t, os.RemoveAll(m.DataDir))
		require.NoError(t, os.Rename(m.DataDir+".unmounted", m.DataDir))
	}
	c.restart()
	require.EqualValues(t, 2, c.count())
}

func TestAWipedFounderAcknowledgesNothing(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	founder := c.Members[0]
	firstCommand := founder.Command()
	c.count()
	for range 2 {
		m, err := c.NewMember()
		require.NoError(t, err)
		require.NoError(t, c.Rejoin(testContext(t), m))
	}
	c.awaitRecorded()
	founder.Kill()
	c.count(c.Others(founder)...)
	require.NoError(t, os.RemoveAll(founder.DataDir))

	process := start(t, firstCommand)
	eventually(t, "the founder stops", func() bool {
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		_, err := founder.Ask(ctx, ops.Batch(ops.Count()))
		require.Error(t, err, "it served an empty store")
		return process.Exited()
	})
	require.Contains(t, process.Output(), wipedWords)
	require.NotContains(t, process.Output(), "leader elected")
}

// copyAside restarts a member, copying its directory while it is down. It returns a function that restores the copy.
func (c *cluster) copyAside(m *testbed.Member) (putBack func()) {
	c.t.Helper()
	require.NoError(c.t, m.Terminate(testContext(c.t)))
	require.NoError(c.t, os.CopyFS(m.DataDir+".old", os.DirFS(m.DataDir)))
	c.restart()
	return func() {
		require.NoError(c.t, os.RemoveAll(m.DataDir))
		require.NoError(c.t, os.Rename(m.DataDir+".old", m.DataDir))
	}
}

func TestTheLeaderRefusesACopyThatLacksOneAcknowledgedWrite(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	c.awaitRecorded()
	leader := c.leader()
	copied, bystander := c.Others(leader)[0], c.Others(leader)[1]
	putBack := c.copyAside(copied)
	bystander.Kill()
	c.count(leader)
	copied.Kill()
	putBack()
	require.NoError(t, copied.RestartRefused(testContext(t), oldCopyWords))

	require.NoError(t, bystander.Restart())
	require.EqualValues(t, 2, c.count(leader))
}

func TestARestartedFollowerStillRefusesAnOldCopy(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	c.awaitRecorded()
	leader := c.leader()
	copied, witness := c.Others(leader)[0], c.Others(leader)[1]
	putBack := c.copyAside(copied)
	c.count()
	c.waitConverged()
	c.statusOf(witness) // for which it asks the others how far they are
	require.NoError(t, witness.Terminate(testContext(t)))
	c.count(leader)
	c.KillAll()
	putBack()

	// Together these two would be a majority without the last write.
	require.NoError(t, witness.Restart())
	eventually(t, "the witness is up", func() bool {
		_, err := witness.Status(testContext(t))
		return err == nil
	})
	require.NoError(t, copied.RestartRefused(testContext(t), oldCopyWords))
	require.NoError(t, leader.Restart())
	require.EqualValues(t, 3, c.count(leader, witness))
}
