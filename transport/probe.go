package transport

import (
	"slices"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

const (
	probeInterval = time.Second
	// MinSilence is how long a follower hears nothing before it doubts its leader,
	// on a fast network. Raft's heartbeats come every 60 to 120 ms.
	MinSilence = 200 * time.Millisecond
)

// probe asks for the peer's standing once a second. That measures the round trip,
// shows how far its log reaches, and keeps a connection ready for an election.
func (p *peer) probe() {
	t := p.transport
	for t.awaitServing(p.ctx) && wake.After(p.ctx, probeInterval) {
		_, _ = t.Standing(p.ctx, p.ID) // Absence has the error
	}
}

// RoundTrip is the usual round trip to the most distant voter, which may be the leader.
func (t *Transport) RoundTrip() (longest time.Duration) {
	roster := t.Roster()
	for _, voter := range roster.Voters {
		longest = max(longest, roster.peers[voter.ID].roundTrips.Get())
	}
	return longest
}

// SyncTime is the usual sync on the slowest disk that a majority with this member must wait for,
// not counting its own. So a voter that is sick, or absent, does not lengthen the others' timers.
func (t *Transport) SyncTime() time.Duration {
	roster := t.Roster()
	syncs := []time.Duration{0} // this member's place in the majority
	for _, voter := range roster.Voters {
		if t.Absence(voter.ID) == nil {
			syncs = append(syncs, time.Duration(roster.peers[voter.ID].syncTime.Load()))
		}
	}
	slices.Sort(syncs)
	return syncs[min(roster.Quorum(), len(syncs))-1]
}

// UntilLeaderless is how much more silence it takes to doubt the leader: none if it has hung up.
func (t *Transport) UntilLeaderless() time.Duration {
	silence := t.config.ElectionTimeout
	if silence == 0 {
		// A heartbeat is sent only once the one before has been answered.
		silence = MinSilence + 2*t.RoundTrip()
	}
	return max(silence-time.Since(t.HeardAt()), 0)
}
