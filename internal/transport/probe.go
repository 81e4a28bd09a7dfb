package transport

import (
	"time"

	"github.com/muster/muster/internal/plumbing/wake"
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

// RoundTrip is the usual round trip to the most distant voter.
func (t *Transport) RoundTrip() time.Duration {
	return t.slowestVoter(func(p *peer) time.Duration { return p.roundTrips.Get() })
}

// SyncTime is the usual sync on the slowest disk of the other voters.
func (t *Transport) SyncTime() time.Duration {
	return t.slowestVoter(func(p *peer) time.Duration { return time.Duration(p.syncTime.Load()) })
}

func (t *Transport) slowestVoter(measure func(*peer) time.Duration) (slowest time.Duration) {
	roster := t.Roster()
	for _, voter := range roster.Voters {
		slowest = max(slowest, measure(roster.peers[voter.ID]))
	}
	return slowest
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
