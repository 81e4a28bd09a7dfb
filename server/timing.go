package server

import (
	"time"

	"github.com/hashicorp/raft"
)

// Each timer of failover is a floor, chosen for a saturated machine with a fast disk
// and network, plus a multiple of the syncs and round trips that the members observe.

const (
	// MinHeartbeatsPerTimeout is etcd's rule for its two timing flags.
	MinHeartbeatsPerTimeout = 5

	minRaftTimeout  = 600 * time.Millisecond
	minPollPatience = 50 * time.Millisecond
	minStallLimit   = time.Second
	// maxSyncTime keeps a disk that hangs again and again from passing for a slow one.
	maxSyncTime = 3 * time.Second
	// maxDoublings bounds the back-off after failed elections.
	maxDoublings = 3
)

// raftTimeout is how long raft's follower and leader go without hearing from each
// other. Heartbeats wait for no disk, and failover rarely waits for this: see watchLeader.
func (s *Server) raftTimeout() time.Duration { return max(minRaftTimeout, s.config.ElectionTimeout) }

// allowance is twice what the machines of a majority add to a vote or a write, each of which takes two syncs and a round trip.
func (s *Server) allowance() time.Duration {
	return 4*min(max(s.disk.SyncTime(), s.transport.SyncTime()), maxSyncTime) + 2*s.transport.RoundTrip()
}

// electionTimeout is how long a candidate waits for votes in its first try.
func (s *Server) electionTimeout() time.Duration { return s.raftTimeout() + s.allowance() }

// setElectionTimeout doubles the timeout for each term that has passed without a leader,
// in case the voters are slower than they have yet been seen to be.
func (s *Server) setElectionTimeout(leaderlessTerms uint64) {
	timeout := s.electionTimeout() << min(leaderlessTerms, maxDoublings)
	s.reload(func(config *raft.ReloadableConfig) { config.ElectionTimeout = timeout })
}

func (s *Server) reload(change func(*raft.ReloadableConfig)) {
	s.reloading.Lock()
	defer s.reloading.Unlock()
	config := s.raft.ReloadableConfig()
	change(&config)
	_ = s.raft.ReloadConfig(config) // it refuses only an election timeout below raftTimeout
}

// pollPatience is how long a follower that doubts its leader waits for answers, the leader's included.
func (s *Server) pollPatience() time.Duration { return minPollPatience + 2*s.transport.RoundTrip() }

// diskStalled reports that an append is taking far longer than this disk's usual. A leader then falls silent.
func (s *Server) diskStalled() bool {
	taken := s.disk.AppendingFor()
	// The first append of a term also waits for the vote, and perhaps for the high-water mark before it.
	return taken > max(minStallLimit, s.config.ElectionTimeout) && taken > 6*min(s.disk.SyncTime(), maxSyncTime)
}
