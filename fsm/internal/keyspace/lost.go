package keyspace

import (
	"cmp"
	"iter"
	"slices"

	"github.com/muster/muster/internal/api/keyrange"
	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// Apply enforces these limits, so changing one changes how old logs replay.
const (
	// maxLostBytes limits the total size of lost keys. The oldest are evicted first.
	maxLostBytes = 16 << 20
	// maxLostValueBytes is how much of a lost key's value is kept.
	maxLostValueBytes = 1 << 10
	lostOverheadBytes = 192
)

// Lost is a key that was deleted because its lease expired. History is not enough to tell that: it gets compacted, and
// does not distinguish an expiry from a deliberate delete. A key is never both present and lost.
type Lost struct {
	Last *Version
	// The key was removed at Revision, and at UnixMillis by the leader's clock.
	Revision, UnixMillis int64
}

func (l *Lost) size() int64 { return lostOverheadBytes + l.Last.bytes() }

func lostEarlier(a, b *Lost) bool {
	return cmp.Or(cmp.Compare(a.Revision, b.Revision), cmp.Compare(a.Last.Key(), b.Last.Key())) < 0
}

// LostIn yields the lost keys in r, in key order.
func (v *View) LostIn(r keyrange.Range) iter.Seq[*Lost] {
	return func(yield func(*Lost) bool) {
		v.lost.Ascend(r.Start, func(key string, lost *Lost) bool { return r.Contains(key) && yield(lost) })
	}
}

// RememberLost marks as lost the versions that the last commit deleted.
func (s *Store) RememberLost(deleted []*Version, unixMillis int64) {
	for _, version := range deleted {
		var last logpb.Version
		version.describe(&last)
		last.Value = last.Value[:min(len(last.Value), maxLostValueBytes)]
		s.remember(&Lost{Last: versionOf(version.Key(), &last), Revision: s.Revision, UnixMillis: unixMillis})
		for s.lostBytes > maxLostBytes {
			oldest, _ := s.lostByAge.Min()
			s.forget(oldest.Last.Key())
		}
	}
}

func (s *Store) remember(lost *Lost) {
	s.lost.Set(lost.Last.Key(), lost)
	s.lostByAge.Set(lost)
	s.lostBytes += lost.size()
}

func (s *Store) forget(key string) {
	// Get first, because Delete copies a frozen tree's path even if the key is absent.
	if lost, ok := s.lost.Get(key); ok {
		s.lost.Delete(key)
		s.lostByAge.Delete(lost)
		s.lostBytes -= lost.size()
	}
}

// forgetSuperseded drops the lost keys that the open transaction wrote or deleted. It runs at commit, so that a
// rollback has nothing to undo.
func (s *Store) forgetSuperseded(changes []Change) {
	for _, change := range changes {
		if change.Before == nil {
			s.forget(change.After.Key())
		}
	}
	for _, r := range s.openDeletes {
		for _, lost := range slices.Collect(s.LostIn(r)) {
			s.forget(lost.Last.Key())
		}
	}
}
