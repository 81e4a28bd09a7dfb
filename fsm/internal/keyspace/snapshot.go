package keyspace

import (
	"errors"
	"iter"
	"slices"

	"github.com/muster/muster/internal/keyrange"
	"github.com/muster/muster/internal/pb/logpb"
)

// Records yields the view as snapshot records. History goes newest first, so
// that the value before an append can be stored as a length.
func (v *View) Records() iter.Seq[*logpb.Record] {
	return func(yield func(*logpb.Record) bool) {
		for version := range v.Ascend(keyrange.Range{}) {
			record := version.record()
			record.Key = []byte(version.Key)
			if !yield(&logpb.Record{Record: &logpb.Record_Key{Key: record}}) {
				return
			}
		}
		for _, change := range slices.Backward(v.changes) {
			if !yield(&logpb.Record{Record: &logpb.Record_Change{Change: change.record()}}) {
				return
			}
		}
		v.queues.Scan(func(name string, items [][]byte) bool {
			for _, item := range items {
				record := &logpb.QueueItem{Name: []byte(name), Item: item}
				if !yield(&logpb.Record{Record: &logpb.Record_QueueItem{QueueItem: record}}) {
					return false
				}
			}
			return true
		})
	}
}

// LostRecords yields the lost keys as snapshot records.
func (v *View) LostRecords() iter.Seq[*logpb.Record] {
	return func(yield func(*logpb.Record) bool) {
		for lost := range v.LostIn(keyrange.Range{}) {
			record := &logpb.LostKey{Last: lost.Last.record(), Revision: lost.Revision, UnixMs: lost.UnixMillis}
			record.Last.Key = []byte(lost.Last.Key)
			if !yield(&logpb.Record{Record: &logpb.Record_Lost{Lost: record}}) {
				return
			}
		}
	}
}

func (v *Version) record() *logpb.Version {
	return &logpb.Version{
		Value: v.value, Lease: v.Lease,
		CreateRevision: v.CreateRevision, ModRevision: v.ModRevision, Version: v.Number,
	}
}

func (c Change) record() *logpb.Change {
	record := &logpb.Change{Revision: c.Revision, Key: []byte(c.Key())}
	if c.Before != nil {
		record.Before = c.Before.record()
	}
	if c.appended {
		record.AppendedAt, record.Before.Value = new(int64(len(c.Before.value))), nil
	}
	return record
}

func versionOf(key string, record *logpb.Version) *Version {
	return &Version{
		Key: key, value: slices.Clip(record.GetValue()), Lease: record.GetLease(),
		CreateRevision: record.GetCreateRevision(), ModRevision: record.GetModRevision(), Number: record.GetVersion(),
	}
}

// Loader rebuilds a store from records in the order of Records.
type Loader struct {
	store *Store
	lost  []*Lost
	// earliest is each key's version before the changes loaded so far.
	earliest map[string]*Version
}

// NewLoader begins a store at the header's revisions.
func NewLoader(header *logpb.Header) *Loader {
	store := New()
	store.Revision, store.Compacted = header.GetRevision(), header.GetCompactedRevision()
	store.Imported = header.GetImportedRevision()
	return &Loader{store: store, earliest: map[string]*Version{}}
}

// Key loads a current version.
func (l *Loader) Key(record *logpb.Version) { l.store.Load(record) }

// Load sets a key's current version as it is given, with no revision or history.
func (s *Store) Load(record *logpb.Version) {
	version := versionOf(string(record.GetKey()), record)
	replaced, _ := s.keys.Load(version.Key, version)
	s.reindex(replaced, version)
}

// Change loads the next older change.
func (l *Loader) Change(record *logpb.Change) error {
	key := string(record.GetKey())
	after, seen := l.earliest[key]
	if !seen {
		after = l.store.Get(key)
	}
	change := Change{After: after, Revision: record.GetRevision(), appended: record.AppendedAt != nil}
	if record.GetBefore() != nil {
		change.Before = versionOf(key, record.GetBefore())
	} else if after == nil {
		return errors.New("a change has neither a version before it nor one after")
	}
	if change.appended {
		length := record.GetAppendedAt()
		if change.Before == nil || after == nil || length < 0 || length > int64(len(after.value)) {
			return errors.New("an append does not fit the value that follows it")
		}
		change.Before.value = after.value[:length:length]
	}
	l.earliest[key] = change.Before
	l.store.changes = append(l.store.changes, change)
	return nil
}

// QueueItem loads a queue's next item.
func (l *Loader) QueueItem(record *logpb.QueueItem) {
	l.store.Push(string(record.GetName()), record.GetItem())
}

// Lost loads a lost key.
func (l *Loader) Lost(record *logpb.LostKey) {
	last := versionOf(string(record.GetLast().GetKey()), record.GetLast())
	l.lost = append(l.lost, &Lost{Last: last, Revision: record.GetRevision(), UnixMillis: record.GetUnixMs()})
}

// Finish returns the store.
func (l *Loader) Finish() *Store {
	slices.Reverse(l.store.changes)
	l.store.Commit()
	// Only now, since the commit takes the keys in history for newly written.
	for _, lost := range l.lost {
		l.store.remember(lost)
	}
	return l.store
}
