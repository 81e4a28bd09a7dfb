package disk

import (
	"errors"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
)

type ballot struct {
	term, voteTerm uint64
	candidate      string
}

// recordWrites returns what reaches vote.db from now on. Only its writer appends, under writeMu.
func recordWrites(t *testing.T, s *Store) func() []ballot {
	require.NoError(t, s.SyncVote())
	var written []ballot
	s.votes.writeMu.Lock()
	defer s.votes.writeMu.Unlock()
	write := s.votes.write
	s.votes.write = func(v votes) error {
		written = append(written, ballot{v.Numbers[string(currentTermKey)], v.Numbers[string(voteTermKey)], string(v.Values[string(candidateKey)])})
		return write(v)
	}
	return func() []ballot {
		s.votes.writeMu.Lock()
		defer s.votes.writeMu.Unlock()
		return written
	}
}

// vote makes raft's three calls, and runs between before the last.
func vote(t *testing.T, s *Store, term uint64, candidate string, between func()) {
	require.NoError(t, s.Stable.SetUint64(currentTermKey, term))
	require.NoError(t, s.Stable.SetUint64(voteTermKey, term))
	between()
	require.NoError(t, s.Stable.Set(candidateKey, []byte(candidate)))
	require.NoError(t, s.SyncVote())
}

func TestTermAndVoteAreOneWrite(t *testing.T) {
	s := newStore(t, WAL)
	written := recordWrites(t, s)
	vote(t, s, 10, "stale", func() {})
	require.Equal(t, []ballot{{10, 10, "stale"}}, written())

	// Whatever else is written in the middle of a vote, the last candidate does not get it.
	vote(t, s, 11, "fresh", func() { require.NoError(t, s.votes.setHighWater(0)) })
	require.Equal(t, []ballot{{10, 10, "stale"}, {11, 10, "stale"}, {11, 11, "fresh"}}, written())
}

func TestATermIsOnDiskBeforeItsEntriesAndSnapshots(t *testing.T) {
	s := newStore(t, WAL)
	written := recordWrites(t, s)
	require.NoError(t, s.Stable.SetUint64(currentTermKey, 10))
	appendEntries(t, s, 1, 1, 10)
	require.Contains(t, written(), ballot{term: 10})

	require.NoError(t, s.Stable.SetUint64(currentTermKey, 11))
	takeSnapshot(t, s, 5, 11)
	require.Contains(t, written(), ballot{term: 11})
}

func TestNoEntryIsStoredInATermThatCouldNotBeSaved(t *testing.T) {
	s := newStore(t, WAL)
	broken := errors.New("broken")
	s.votes.write = func(votes) error { return broken }
	require.ErrorIs(t, s.Log.StoreLog(&raft.Log{Index: 1, Term: 9}), broken)
	require.ErrorIs(t, s.SyncVote(), broken)
	require.ErrorIs(t, <-s.Failed(), broken)
	requireBounds(t, s, 0, 0)
}
