package keyspace

import (
	"errors"
	"iter"
	"slices"

	"github.com/muster/muster/internal/api/keyrange"
	logpb "github.com/muster/muster/proto/muster/log/v1"
)

// Records yields the view as snapshot records, each valid until the next. History
// goes newest first, so that the value before an append can be stored as a length.
func (v *View) Records() iter.Seq[*logpb.Record] {
	return func(yield func(*logpb.Record) bool) {
		var key, before logpb.Version
		record := &logpb.Record{Record: &logpb.Record_Key{Key: &key}}
		for version := range v.Ascend(keyrange.Range{}) {
			version.describe(&key)
			key.Key = append(key.Key[:0], version.Key()...)
			if !yield(record) {
				return
			}
		}
		var step logpb.Change
		record.Record = &logpb.Record_Change{Change: &step}
		for _, change := range slices.Backward(v.changes) {
			change.describe(&step, &before)
			if !yield(record) {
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
			record := &logpb.LostKey{
				Last: &logpb.Version{Key: []byte(lost.Last.Key())}, Revision: lost.Revision, UnixMs: lost.UnixMillis,
			}
			lost.Last.describe(record.Last)
			if !yield(&logpb.Record{Record: &logpb.Record_Lost{Lost: record}}) {
				return
			}
		}
	}
}

// describe fills in every field of a record except its key.
func (v *Version) describe(record *logpb.Version) {
	record.Value, record.Lease = v.Value(), v.Lease()
	record.CreateRevision, record.ModRevision, record.Version = v.CreateRevision, v.ModRevision, v.Number
}

// describe fills in a record. If the change has a previous version, before is used as the storage for it.
func (c Change) describe(record *logpb.Change, before *logpb.Version) {
	record.Revision, record.Key = c.Revision, append(record.Key[:0], c.Key()...)
	record.Before, record.AppendedAt = nil, nil
	if c.Before != nil {
		c.Before.describe(before)
		record.Before = before
	}
	if c.appended {
		record.AppendedAt = new(int64(len(before.Value)))
		before.Value = nil
	}
}

func versionOf(key string, record *logpb.Version) *Version {
	return newVersion(key, record.GetValue(), record.GetLease()).numbered(record)
}

func (v *Version) numbered(record *logpb.Version) *Version {
	v.CreateRevision, v.ModRevision, v.Number = record.GetCreateRevision(), record.GetModRevision(), record.GetVersion()
	return v
}

// Loader rebuilds a store from records in the order of Records.
type Loader struct {
	store *Store
	lost  []*Lost
	// earliest is each key's version before the changes loaded so far.
	earliest map[string]*Version
}

func NewLoader(header *logpb.Header) *Loader {
	store := New()
	store.Revision, store.Compacted = header.GetRevision(), header.GetCompactedRevision()
	store.Imported, store.Restored = header.GetImportedRevision(), header.GetRestoredRevision()
	return &Loader{store: store, earliest: map[string]*Version{}}
}

func (l *Loader) Key(record *logpb.Version) { l.store.Load(record) }

// Load stores a key's current version as given, without advancing the revision or adding history.
func (s *Store) Load(record *logpb.Version) {
	version := versionOf(string(record.GetKey()), record)
	replaced, _ := s.keys.Load(version)
	s.reindex(replaced, version)
}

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
		if change.Before == nil || after == nil || length < 0 || length > int64(len(after.Value())) {
			return errors.New("an append does not fit the value that follows it")
		}
		earlier := after.Value()[:length:length]
		change.Before = newSpilled(key, earlier, change.Before.Lease()).numbered(record.GetBefore())
	}
	l.earliest[change.Key()] = change.Before
	l.store.changes = append(l.store.changes, change)
	return nil
}

func (l *Loader) QueueItem(record *logpb.QueueItem) {
	l.store.Push(string(record.GetName()), record.GetItem())
}

func (l *Loader) Lost(record *logpb.LostKey) {
	last := versionOf(string(record.GetLast().GetKey()), record.GetLast())
	l.lost = append(l.lost, &Lost{Last: last, Revision: record.GetRevision(), UnixMillis: record.GetUnixMs()})
}

func (l *Loader) Finish() *Store {
	slices.Reverse(l.store.changes)
	l.store.Commit()
	// This must follow Commit, which treats the keys in history as newly written and so no longer lost.
	for _, lost := range l.lost {
		l.store.remember(lost)
	}
	return l.store
}
