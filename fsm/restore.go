package fsm

import (
	"math"

	"github.com/muster/muster/fsm/internal/sessions"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A restored state is old, and clients may have seen later revisions that are now lost. So that no client mistakes the
// new history for the one it knows, a restore bumps the revision past any that the lost history can have reached, and
// compacts everything before it.
//
// Each member is restored separately, and all must produce the same bytes. Whatever has to differ between two restores
// therefore arrives with the first entry of the new log: the incarnation, and the wall-clock time that the revision is
// bumped to.
const (
	// fallbackRevisionBump is used if the leader's clock is far behind.
	fallbackRevisionBump = 1_000_000_000
	// earliestMillis is in 2001. A clock that shows an earlier time was never set.
	earliestMillis = 1_000_000_000_000
	// revisionsPerMilli is more than a cluster can commit, yet keeps revisions within JavaScript's 53 bits.
	revisionsPerMilli = 1000
	// MaxRevisionBump is the largest bump that ResetAfterRestore accepts.
	MaxRevisionBump = math.MaxInt64 / 4
)

// ResetAfterRestore makes a restored state the start of a new cluster's history. It adds revisionBump to the revision.
// If revisionBump is zero, the first log entry raises the revision to the time in microseconds.
func (m *Machine) ResetAfterRestore(revisionBump int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.state
	s.applied = &Applied{}
	s.dropOldClusterState()
	if s.revisionBumpPending = revisionBump == 0; s.revisionBumpPending {
		// From version 2, finishRevisionBump adds the fallback, and only if the clock is behind. If the revision ran
		// ahead of a correct clock, the next restore could reach the same revision again.
		if revisionBump = fallbackRevisionBump; s.version >= 2 {
			revisionBump = 1
		}
	}
	s.bumpRevisionTo(s.keys.Revision + revisionBump)
	s.applied = nil
}

// dropOldClusterState removes or ends everything that belongs to the cluster that the state came from.
func (s *state) dropOldClusterState() {
	s.term, s.incarnation = 0, 0
	s.members, s.alarms = nil, nil
	s.staged = nil
	s.sessions = sessions.NewTable()
	// A round may have ended in the lost history, so its fence must not become valid again.
	s.rendezvous.AbandonAll()
	s.jobs.ResetAfterRestore()
	s.access.RevokeAllTokens() // some may have been revoked in the lost history
	for _, l := range s.leases.All() {
		s.leases.Renew(l.ID, l.TTL, s.now, l.Owner)
	}
}

// finishRevisionBump runs on the first entry of the new log, which carries the leader's time.
func (s *state) finishRevisionBump() {
	if !s.revisionBumpPending {
		return
	}
	clock := s.unixMillis * revisionsPerMilli
	if behind := clock <= s.keys.Revision || s.unixMillis < earliestMillis; behind && s.version >= 2 {
		s.bumpRevisionTo(s.keys.Revision + fallbackRevisionBump)
	} else {
		s.bumpRevisionTo(max(s.keys.Revision+1, clock))
	}
	s.revisionBumpPending = false
	s.applied.Imported = true
}

func (s *state) bumpRevisionTo(revision int64) {
	s.keys.Revision, s.keys.Restored = revision, revision
	_ = s.keys.Compact(revision) // it is neither compacted nor in the future
}

// CheckResume rejects a wait that began before a restore, because its key may have been written and then lost.
func (m *Machine) CheckResume(wait *pb.Wait) *pb.Error {
	if since := wait.GetSinceRevision(); since > 0 {
		if history := m.History(); since < history.Restored {
			return history.CompactedError(since)
		}
	}
	return nil
}
