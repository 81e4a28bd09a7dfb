package fsm

import (
	"errors"
	"io"
	"iter"
	"slices"

	"github.com/muster/muster/fsm/internal/canon"
	"github.com/muster/muster/fsm/internal/jobs"
	"github.com/muster/muster/fsm/internal/keyspace"
	"github.com/muster/muster/fsm/internal/snapfile"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Snapshot is the whole state at one index. Reading it does not block Apply.
type Snapshot struct {
	status *pb.Status
	jobs   *jobs.View
	parts  []iter.Seq[*logpb.Record]
}

// Snapshot freezes the state. Its cost does not grow with the keys or leases.
func (m *Machine) Snapshot() *Snapshot {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := m.state
	head := []*logpb.Record{{Record: &logpb.Record_Header{Header: &logpb.Header{
		AppliedIndex: s.index, AppliedTerm: s.term, Incarnation: s.incarnation, TimeMs: s.now,
		Revision: s.keys.Revision, CompactedRevision: s.keys.Compacted, ImportedRevision: s.keys.Imported,
		RestoredRevision: s.keys.Restored, LeapDue: s.revisionBumpPending,
	}}}}
	if s.version > 1 {
		head[0].GetHeader().ClusterVersion = s.version
	}
	for _, member := range s.members {
		head = append(head, &logpb.Record{Record: &logpb.Record_Member{Member: member}})
	}
	for _, alarm := range s.alarms {
		head = append(head, &logpb.Record{Record: &logpb.Record_Alarm{Alarm: alarm}})
	}
	tail := s.sessions.Freeze()
	for _, record := range s.rendezvous.Freeze() {
		tail = append(tail, &logpb.Record{Record: &logpb.Record_Rendezvous{Rendezvous: record}})
	}
	keys, jobs := s.keys.Freeze(), s.jobs.Freeze()
	return &Snapshot{status: s.status(), jobs: jobs, parts: []iter.Seq[*logpb.Record]{
		slices.Values(head), s.leases.Freeze(), keys.Records(), slices.Values(tail), s.staged.freeze(),
		keys.LostRecords(), s.access.Freeze(), jobs.Records,
	}}
}

func (s *Snapshot) records(yield func(*logpb.Record) bool) {
	for _, part := range s.parts {
		for record := range part {
			if !yield(record) {
				return
			}
		}
	}
}

// Save streams the snapshot to w. In one build, equal states give equal bytes.
func (s *Snapshot) Save(w io.Writer) error {
	return snapfile.Write(w, s.status.GetClusterVersion(), s.records)
}

// Status returns the machine's status at the snapshot's index.
func (s *Snapshot) Status() *pb.Status { return s.status }

// Hash is equal for equal states in every build, even if the builds word their errors and reasons differently.
func (s *Snapshot) Hash() uint64 { return canon.Hash(s.records) }

// HashedStatus is like Status, but also sets StateHash.
func (m *Machine) HashedStatus() *pb.Status {
	snapshot := m.Snapshot()
	snapshot.status.StateHash = snapshot.Hash()
	return snapshot.status
}

// Restore replaces the state with a snapshot, unless the snapshot is older. On an error the state is unchanged.
func (m *Machine) Restore(r io.Reader) error {
	loader := loader{state: newState()}
	if err := snapfile.Read(r, MaxVersion, loader.load); err != nil {
		return err
	}
	if loader.keys == nil {
		return errors.New("the snapshot is damaged: it has no header")
	}
	loader.state.keys = loader.keys.Finish()
	m.mu.Lock()
	defer m.mu.Unlock()
	if loader.state.index > m.state.index {
		m.state = loader.state
		m.accessVersion.Store(m.state.access.Version())
		m.version.Store(m.state.version)
	}
	return nil
}

type loader struct {
	state *state
	keys  *keyspace.Loader
}

func (l *loader) load(record *logpb.Record) error {
	if (record.GetHeader() != nil) != (l.keys == nil) {
		return errors.New("the header must come first, once")
	}
	s := l.state
	switch r := record.GetRecord().(type) {
	case *logpb.Record_Header:
		s.index, s.term = r.Header.GetAppliedIndex(), r.Header.GetAppliedTerm()
		s.incarnation = r.Header.GetIncarnation()
		s.now = r.Header.GetTimeMs()
		s.revisionBumpPending = r.Header.GetLeapDue()
		if s.version = max(r.Header.GetClusterVersion(), 1); s.version > MaxVersion {
			return errors.New("its cluster version is above its format")
		}
		l.keys = keyspace.NewLoader(r.Header)
	case *logpb.Record_Member:
		s.members = append(s.members, r.Member)
	case *logpb.Record_Alarm:
		s.alarms = append(s.alarms, r.Alarm)
	case *logpb.Record_Lease:
		s.leases.Load(r.Lease)
	case *logpb.Record_Key:
		l.keys.Key(r.Key)
	case *logpb.Record_Change:
		return l.keys.Change(r.Change)
	case *logpb.Record_QueueItem:
		l.keys.QueueItem(r.QueueItem)
	case *logpb.Record_Lost:
		l.keys.Lost(r.Lost)
	case *logpb.Record_Access:
		return s.access.Load(r.Access)
	case *logpb.Record_Session:
		return s.sessions.LoadSession(r.Session)
	case *logpb.Record_Result:
		return s.sessions.LoadResult(r.Result)
	case *logpb.Record_Job:
		return s.jobs.Load(r.Job)
	case *logpb.Record_Rendezvous:
		return s.rendezvous.Load(r.Rendezvous)
	case *logpb.Record_Import, *logpb.Record_ImportLease, *logpb.Record_ImportKey:
		return s.loadImport(record)
	default:
		return errors.New("a record of an unknown kind")
	}
	return nil
}
