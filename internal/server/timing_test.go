package server

import (
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
)

func TestElectionsBackOffUntilThereIsALeader(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	c.settle()
	c.stop(1)
	c.stop(2)
	s := c.members[0]
	timeout := func() time.Duration { return s.raft.ReloadableConfig().ElectionTimeout }
	require.Eventually(t, func() bool {
		if s.raft.State() != raft.Leader {
			_ = s.transport.Campaign()
		}
		return timeout() >= minRaftTimeout<<maxDoublings
	}, testPatience, 100*time.Millisecond)

	c.start(1)
	c.persist(0, add("n"))
	require.Eventually(t, func() bool { return timeout() < 2*s.electionTimeout() }, testPatience, testPoll)
}
