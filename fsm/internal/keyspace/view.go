// Package keyspace is the ordered, multi-version store of keys, and the queues that lie beside it.
//
// A tree holds only the current version of each key. History is a list of
// changes, oldest first, each pointing at the versions before and after it:
//
//	revision 2  put a=1     nil -> a=1
//	revision 3  put a=2     a=1 -> a=2
//	revision 4  delete a    a=2 -> nil
//
// A watch reads that list forwards. A read of revision 2 takes the tree and, for each key changed since, the "before"
// of its first later change: a=1. Compaction drops the front of the list.
package keyspace

import (
	"fmt"
	"iter"
	"maps"
	"slices"
	"sort"

	"github.com/tidwall/btree"

	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Change is one step of history. Before is nil for a new key, After for a deletion.
type Change struct {
	Before, After *Version
	Revision      int64
	appended      bool
}

func (c Change) Key() string {
	if c.After != nil {
		return c.After.Key()
	}
	return c.Before.Key()
}

// History is the changes from Compacted to Revision. A copy of it stays valid while the store changes.
type History struct {
	changes []Change
	// Compacted is the oldest revision that can be read; zero before any compaction.
	Compacted int64
	Revision  int64
	// Imported is the revision of an import, which has no history up to that revision. It is zero if there was no
	// import.
	Imported int64
	// Restored is the revision that a restore bumped the store to. It is zero if there was no restore.
	Restored int64
}

// CheckWatch returns nil if history has every change at and after a revision.
func (h History) CheckWatch(from int64) *pb.Error {
	if h.Compacted = max(h.Compacted, h.Imported+1); from < h.Compacted {
		return h.CompactedError(from)
	}
	return nil
}

// From returns the changes at and after a revision. They must not be modified.
func (h History) From(revision int64) []Change {
	first := sort.Search(len(h.changes), func(i int) bool { return h.changes[i].Revision >= revision })
	return h.changes[first:]
}

// CompactedError returns the error for a revision that is older than history.
func (h History) CompactedError(wanted int64) *pb.Error {
	err := pb.Errorf(pb.Code_CODE_COMPACTED, "revision %d has been compacted; history begins at revision %d",
		wanted, h.Compacted)
	if wanted < h.Restored {
		err.Message = fmt.Sprintf("the cluster was restored after revision %d, and writes may have been lost; "+
			"read the keys again, as history begins at revision %d", wanted, h.Compacted)
	}
	err.OldestRevision = h.Compacted
	return err
}

// FutureError returns the error for a revision that the store has not reached.
func FutureError(wanted, current int64) *pb.Error {
	return pb.Errorf(pb.Code_CODE_FUTURE_REVISION, "revision %d is in the future; the store is at revision %d",
		wanted, current)
}

type View struct {
	History
	keys   *btree.BTreeG[*Version]
	queues *btree.Map[string, [][]byte]
	lost   *btree.Map[string, *Lost]

	dataBytes, queueItems int64
}

// DataBytes is the size of the current keys, values and queue items.
func (v *View) DataBytes() int64 { return v.dataBytes }

func (v *View) QueueItems() int64 { return v.queueItems }

// Get returns the current version of a key, or nil.
func (v *View) Get(key string) *Version {
	version, _ := v.keys.Get(probe(key))
	return version
}

func (v *View) Len() int { return v.keys.Len() }

func (v *View) QueueLen(name string) int {
	items, _ := v.queues.Get(name)
	return len(items)
}

// Ascend yields the current versions in r, in key order.
func (v *View) Ascend(r keyrange.Range) iter.Seq[*Version] {
	return func(yield func(*Version) bool) {
		if r.Single {
			if version := v.Get(r.Start); version != nil {
				yield(version)
			}
			return
		}
		v.keys.Ascend(probe(r.Start), func(version *Version) bool {
			return r.Contains(version.Key()) && yield(version)
		})
	}
}

// At returns the versions in r at a readable revision, in key order, and their count. Counting does not scan the range.
func (v *View) At(r keyrange.Range, revision int64) (iter.Seq[*Version], int) {
	count := v.Count(r)
	if revision >= v.Revision {
		return v.Ascend(r), count
	}
	then := map[string]*Version{}
	for _, change := range v.From(revision + 1) {
		key := change.Key()
		if !r.Contains(key) {
			continue
		}
		if _, seen := then[key]; !seen {
			then[key] = change.Before
		}
		if change.Before == nil {
			count--
		} else if change.After == nil {
			count++
		}
	}
	return overlay(v.Ascend(r), then), count
}

// overlay merges replacements into a sorted sequence of versions. A nil replacement removes the key.
func overlay(current iter.Seq[*Version], replacements map[string]*Version) iter.Seq[*Version] {
	return func(yield func(*Version) bool) {
		pending := slices.Sorted(maps.Keys(replacements))
		flush := func(before func(key string) bool) bool {
			for ; len(pending) > 0 && before(pending[0]); pending = pending[1:] {
				if version := replacements[pending[0]]; version != nil && !yield(version) {
					return false
				}
			}
			return true
		}
		for version := range current {
			if !flush(func(key string) bool { return key < version.Key() }) {
				return
			}
			if _, replaced := replacements[version.Key()]; !replaced && !yield(version) {
				return
			}
		}
		flush(func(string) bool { return true })
	}
}

// Count returns the number of keys in r. Like CountQueues and CountLost, it does not scan.
func (v *View) Count(r keyrange.Range) int {
	if r.Single {
		if v.Get(r.Start) == nil {
			return 0
		}
		return 1
	}
	return count(r, v.Len(), func(i int) string {
		version, _ := v.keys.GetAt(i)
		return version.Key()
	})
}

func (v *View) CountQueues(r keyrange.Range) int { return countIn(v.queues, r) }

func (v *View) CountLost(r keyrange.Range) int { return countIn(v.lost, r) }

func countIn[V any](tree *btree.Map[string, V], r keyrange.Range) int {
	return count(r, tree.Len(), func(i int) string {
		name, _, _ := tree.GetAt(i)
		return name
	})
}

// count is how many of n ordered names lie in r.
func count(r keyrange.Range, n int, name func(int) string) int {
	first := sort.Search(n, func(i int) bool { return name(i) >= r.Start })
	return sort.Search(n-first, func(i int) bool { return !r.Contains(name(first + i)) })
}
