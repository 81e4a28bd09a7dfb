package keyspace

import (
	"cmp"
	"slices"

	"github.com/tidwall/btree"

	"github.com/muster/muster/internal/api/keyrange"
)

// Store is the writable keyspace. The writes between two calls of Commit or Rollback form one transaction and share one
// revision. It is not safe for concurrent use.
type Store struct {
	View
	leased *btree.BTreeG[leasedKey]
	// deletions holds each key's latest deletion that is still in history.
	deletions map[string]Change

	lostByAge *btree.BTreeG[*Lost]

	historyBytes, lostBytes int64
	// meters is indexed by lastSegment.
	meters map[string]*meter
	// poppedBytes is at least what each queue's array keeps alive before its first item. It is no part of the state.
	poppedBytes map[string]int64

	// committed is the length of history when the open transaction began.
	committed   int
	queueUndo   []queueUndo
	openPushes  []string
	openDeletes []keyrange.Range
}

type leasedKey struct {
	lease int64
	key   string
}

// New returns an empty store, which is at revision 1.
func New() *Store {
	const degree = 16 // small nodes keep copy-on-write cheap while a frozen View exists
	return &Store{
		View: View{
			History: History{Revision: 1},
			keys:    btree.NewBTreeGOptions(keyBefore, btree.Options{Degree: 2 * degree, NoLocks: true}),
			queues:  btree.NewMap[string, [][]byte](degree),
			lost:    btree.NewMap[string, *Lost](degree),
		},
		leased: btree.NewBTreeGOptions(func(a, b leasedKey) bool {
			return cmp.Or(cmp.Compare(a.lease, b.lease), cmp.Compare(a.key, b.key)) < 0
		}, btree.Options{NoLocks: true}),
		deletions:   map[string]Change{},
		meters:      map[string]*meter{},
		poppedBytes: map[string]int64{},
		lostByAge:   btree.NewBTreeGOptions(lostEarlier, btree.Options{NoLocks: true}),
	}
}

// Freeze returns, in constant time, a view that later writes do not change. The caller must hold the write lock.
func (s *Store) Freeze() *View {
	frozen := s.View
	frozen.keys, frozen.queues, frozen.lost = s.keys.Copy(), s.queues.Copy(), s.lost.Copy()
	return &frozen
}

// Put writes a key and returns the version that it replaced, if any.
func (s *Store) Put(key string, value []byte, lease int64) *Version {
	return s.write(newVersion(key, value, lease), false)
}

// Append extends a key's value in amortised constant space per byte, keeping its lease.
func (s *Store) Append(key string, more []byte) {
	if before := s.Get(key); before != nil {
		s.write(newSpilled(key, append(before.growable(), more...), before.Lease()), true)
	} else {
		s.Put(key, more, 0)
	}
}

// Touch gives an existing key a new version with the same value. It works as an empty append, because otherwise the
// next append would have to copy the whole value.
func (s *Store) Touch(key string, lease int64) *Version {
	return s.write(newSpilled(key, s.Get(key).growable(), lease), true)
}

func (s *Store) write(after *Version, appended bool) *Version {
	revision := s.openRevision()
	after.CreateRevision, after.ModRevision, after.Number = revision, revision, 1
	before, _ := s.keys.Set(after)
	if before != nil {
		after.CreateRevision, after.Number = before.CreateRevision, before.Number+1
	}
	s.record(Change{Before: before, After: after, Revision: revision, appended: appended})
	return before
}

// Delete removes the keys in r and returns their last versions.
func (s *Store) Delete(r keyrange.Range) []*Version {
	if s.lost.Len() > 0 {
		s.openDeletes = append(s.openDeletes, r)
	}
	deleted := slices.Collect(s.Ascend(r))
	for _, version := range deleted {
		s.keys.Delete(version)
		s.record(Change{Before: version, Revision: s.openRevision()})
	}
	return deleted
}

// LeasedKeys returns the keys under a lease, in order.
func (s *Store) LeasedKeys(lease int64) []string {
	var keys []string
	s.leased.Ascend(leasedKey{lease: lease}, func(k leasedKey) bool {
		if k.lease == lease {
			keys = append(keys, k.key)
		}
		return k.lease == lease
	})
	return keys
}

func (s *Store) LeaseHasMoreKeysThan(lease int64, n int) bool {
	s.leased.Ascend(leasedKey{lease: lease}, func(k leasedKey) bool {
		if k.lease == lease {
			n--
		}
		return k.lease == lease && n >= 0
	})
	return n < 0
}

// LeasedLen is the number of keys that have a lease.
func (s *Store) LeasedLen() int { return s.leased.Len() }

// DeletedAfter returns the last version of a key that was deleted after the revision, if history still has it.
func (s *Store) DeletedAfter(key string, revision int64) *Version {
	if deletion := s.deletions[key]; deletion.Revision > revision {
		return deletion.Before
	}
	return nil
}

func (s *Store) openRevision() int64 {
	if len(s.changes) == s.committed {
		return s.Revision + 1
	}
	return s.Revision
}

func (s *Store) record(change Change) {
	s.Revision = change.Revision
	if len(s.changes) == cap(s.changes) {
		// Double the capacity, because append grows large slices in smaller steps and would copy more often.
		s.changes = slices.Grow(s.changes, len(s.changes))
	}
	s.changes = append(s.changes, change)
	s.reindex(change.Before, change.After)
}

// reindex accounts for one version of a key replacing another. Either may be nil.
func (s *Store) reindex(from, to *Version) {
	if from != nil {
		s.dataBytes -= from.bytes()
		s.meter(from.Key(), -keyCost-from.bytes())
		if from.Lease() != 0 {
			s.leased.Delete(leasedKey{from.Lease(), from.Key()})
		}
	}
	if to != nil {
		s.dataBytes += to.bytes()
		s.meter(to.Key(), keyCost+to.bytes())
		if to.Lease() != 0 {
			s.leased.Set(leasedKey{to.Lease(), to.Key()})
		}
	}
}

// Commit ends the transaction. It returns the changes, and the name of the queue for each item that was pushed.
func (s *Store) Commit() (changes []Change, pushes []string) {
	changes, pushes = s.changes[s.committed:], s.openPushes
	for _, change := range changes {
		s.historyBytes += change.size()
		if change.After == nil {
			s.deletions[change.Before.Key()] = change
		}
	}
	s.forgetSuperseded(changes)
	s.freePopped()
	s.committed = len(s.changes)
	s.queueUndo, s.openPushes, s.openDeletes = nil, nil, nil
	return changes, pushes
}

// Rollback undoes the transaction.
func (s *Store) Rollback() {
	undone := s.changes[s.committed:]
	if len(undone) > 0 {
		s.Revision--
	}
	for _, change := range slices.Backward(undone) {
		if change.Before == nil {
			s.keys.Delete(change.After)
		} else {
			s.keys.Set(change.Before)
		}
		s.reindex(change.After, change.Before)
	}
	clear(undone)
	s.changes = s.changes[:s.committed]
	s.openDeletes = nil
	s.rollbackQueues()
}
