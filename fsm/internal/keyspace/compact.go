package keyspace

import (
	pb "github.com/muster/muster/proto/muster/v1"
)

// size is the memory that a change keeps alive beyond the current versions. It decides what is compacted, so it must be
// equal on all members.
func (c Change) size() int64 {
	const overhead = 128
	size := overhead + len(c.Key())
	if c.Before != nil && !c.appended {
		size += len(c.Before.Value())
	}
	return int64(size)
}

func (s *Store) HistoryBytes() int64 { return s.historyBytes }

// Compact discards the history before the given revision.
func (s *Store) Compact(revision int64) *pb.Error {
	switch {
	case revision > s.Revision:
		return FutureError(revision, s.Revision)
	case revision < 0 || (revision <= s.Compacted && s.Compacted > 0):
		return s.CompactedError(revision)
	}
	s.compact(revision)
	return nil
}

// Trim compacts history that has outgrown the limit. It trims to three quarters of the limit, so that the cost of
// copying is amortised over many writes. It always keeps the latest revision.
func (s *Store) Trim(limitBytes int64) {
	if s.historyBytes <= limitBytes {
		return
	}
	excess := s.historyBytes - limitBytes/4*3
	for _, change := range s.changes {
		if excess -= change.size(); excess <= 0 {
			if revision := min(change.Revision+1, s.Revision); revision > s.Compacted {
				s.compact(revision)
			}
			return
		}
	}
}

func (s *Store) compact(revision int64) {
	kept := s.From(revision)
	for _, change := range s.changes[:len(s.changes)-len(kept)] {
		s.historyBytes -= change.size()
		if change.After == nil && s.deletions[change.Key()] == change {
			delete(s.deletions, change.Key())
		}
	}
	// Copy, because views still read the old array and reslicing would keep all of it alive. The new array has room for
	// history to grow back to Trim's limit.
	s.changes = append(make([]Change, 0, len(kept)+len(kept)/2), kept...)
	s.committed = len(kept)
	s.Compacted = revision
}
