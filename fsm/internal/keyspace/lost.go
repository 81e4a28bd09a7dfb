package keyspace

import (
	"cmp"
	"iter"
	"slices"

	"github.com/muster/muster/internal/api/keyrange"
	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// Apply enforces these, so changing one changes what an old log means.
const (
	// maxLostBytes bounds the lost keys together. The oldest make room.
	maxLostBytes = 16 << 20
	// maxLostValueBytes is how much of a lost key's value is kept.
	maxLostValueBytes = 1 << 10
	lostOverheadBytes = 192
)

// Lost is a key that went because its lease ran out. History would tell that
// only until it is compacted, and not apart from a deletion that was meant.
// No key is both present and lost.
type Lost struct {
	Last *Version
	// Revision removed the key, at UnixMillis by the leader's clock.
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
	// Looking first spares the copy that deleting makes of a frozen tree's path.
	if lost, ok := s.lost.Get(key); ok {
		s.lost.Delete(key)
		s.lostByAge.Delete(lost)
		s.lostBytes -= lost.size()
	}
}

// forgetSuperseded drops the lost keys that the open transaction wrote or
// deleted. It waits for the commit, so that a rollback has nothing to undo.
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
