package fsm

import (
	"math"

	"github.com/muster/muster/fsm/internal/lease"
	"github.com/muster/muster/fsm/internal/sessions"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A restored state is an old one, and clients may have seen later ones that are
// now lost. So that none of them takes the new history for the one it knows,
// the revision leaps past any that the lost history reached, with all before it
// compacted.
//
// Every member is restored by itself and must arrive at the same bytes. What
// has to differ from one restore to the next therefore comes with the first
// entry of the new log: the incarnation, and the time that the revision leaps to.
const (
	// leastLeap holds if the leader's clock is far behind.
	leastLeap = 1_000_000_000
	// earliestMillis is in 2001. A clock that shows an earlier time was never set.
	earliestMillis = 1_000_000_000_000
	// revisionsPerMilli is more than a cluster can make, and keeps revisions
	// within the 53 bits that JavaScript counts exactly.
	revisionsPerMilli = 1000
	// MaxLeap bounds BeginAnew's leap.
	MaxLeap = math.MaxInt64 / 4
)

// BeginAnew makes the state the start of another cluster's history. The
// revision leaps by the given amount, or with zero, to the time in microseconds.
func (m *Machine) BeginAnew(leap int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.state
	s.applied = &Applied{}
	s.beginAnew()
	if s.leapDue = leap == 0; s.leapDue {
		// From version 2 finishLeap adds leastLeap, and only if the clock is behind. A revision
		// that leapt ahead of a right clock would be reached again by the next restore.
		if leap = leastLeap; s.version >= 2 {
			leap = 1
		}
	}
	s.leapTo(s.keys.Revision + leap)
	s.applied = nil
}

// beginAnew drops or ends what belongs to the old cluster. All else stays.
func (s *state) beginAnew() {
	s.term, s.incarnation = 0, 0
	s.members, s.alarms, s.staged, s.sessions = nil, nil, nil, sessions.NewTable()
	// A round may have ended in the lost history, and its fence must not count again.
	s.rendezvous.AbandonAll()
	s.jobs.BeginAnew()
	s.access.EndTokens() // some may have been ended in the lost history
	leases := make([]lease.Lease, 0, s.leases.Len())
	for _, l := range s.leases.All() {
		leases = append(leases, l)
	}
	for _, l := range leases {
		s.leases.Renew(l.ID, l.TTL, s.now, l.Owner)
	}
}

// finishLeap is for the entry that brings the incarnation.
func (s *state) finishLeap() {
	if !s.leapDue {
		return
	}
	clock := s.unixMillis * revisionsPerMilli
	if behind := clock <= s.keys.Revision || s.unixMillis < earliestMillis; behind && s.version >= 2 {
		s.leapTo(s.keys.Revision + leastLeap)
	} else {
		s.leapTo(max(s.keys.Revision+1, clock))
	}
	s.leapDue, s.applied.Imported = false, true
}

func (s *state) leapTo(revision int64) {
	s.keys.Revision, s.keys.Restored = revision, revision
	_ = s.keys.Compact(revision) // it is neither compacted nor in the future
}

// CheckResume refuses a wait that began before a restore: what it awaits may
// have been written and lost.
func (m *Machine) CheckResume(wait *pb.Wait) *pb.Error {
	if since := wait.GetSinceRevision(); since > 0 {
		if history := m.History(); since < history.Restored {
			return history.CompactedError(since)
		}
	}
	return nil
}
