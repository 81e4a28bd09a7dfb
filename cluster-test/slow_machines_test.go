package clustertest

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
)

// outliveLeader requires that writes go on after the leader is killed, and that none fails or is lost.
func (c *cluster) outliveLeader() {
	c.t.Helper()
	w := c.startWriters(c.client(), c.client())
	c.waitWrites(w, 2)
	c.killLeader()
	c.waitWrites(w, 3)
	require.NoError(c.t, w.finish(patient(c.t)))
	c.requireWrites(c.client(), w, 0)
}

func TestWritesResumeOnSlowDisks(t *testing.T) {
	t.Parallel()
	needs.Long(t)
	needs.Program(t, "strace")
	for _, delay := range []time.Duration{150 * time.Millisecond, 400 * time.Millisecond} {
		t.Run(delay.String(), func(t *testing.T) {
			t.Parallel()
			slow, err := testbed.WithSlowSyncs(t.TempDir(), binary(t), delay)
			require.NoError(t, err)
			startConfigured(t, testbed.Config{Size: 3, Binary: slow}).outliveLeader()
		})
	}
}

func TestWritesResumeBetweenDistantMembers(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	c.Distance(80 * time.Millisecond)
	c.outliveLeader()
}

func TestElectionTimeoutKeepsASilentLeaderButNotADeadOne(t *testing.T) {
	t.Parallel()
	needs.Long(t)
	c := startCluster(t, 3, "--election-timeout=50000", "--heartbeat-interval=100")
	leader := c.leader()
	term := c.statusOf(leader).GetTerm()
	leader.Pause()
	// By default the others would have served this write many times over.
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
	defer cancel()
	_, err := c.client(c.Others(leader)...).Add(ctx, "held", 1)
	require.Error(t, err)
	leader.Resume()
	require.Equal(t, term, c.statusOf(c.leader()).GetTerm())

	c.outliveLeader()
}
