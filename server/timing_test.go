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
	leader, follower := c.leader(), c.follower()
	c.stop(3 - leader - follower)
	c.stop(leader)
	s := c.members[follower]
	timeout := func() time.Duration { return s.raft.ReloadableConfig().ElectionTimeout }
	require.Eventually(t, func() bool {
		if s.raft.State() == raft.Follower {
			_ = s.transport.Campaign() // which raises the term, and cannot win
		}
		return timeout() >= 2*s.electionTimeout()
	}, testPatience, testPoll)

	c.start(leader)
	c.persist(follower, add("n"))
	require.Eventually(t, func() bool { return timeout() < 2*s.electionTimeout() }, testPatience, testPoll)
}
