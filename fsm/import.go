package fsm

import (
	"errors"
	"iter"

	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/fsm/internal/keyspace"
	"github.com/muster/muster/fsm/internal/lease"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// importIdleMillis is how long an import may be idle before it is abandoned.
const importIdleMillis = 5 * 60 * 1000

// stagedImport is a second keyspace, which replaces the first when the import commits.
type stagedImport struct {
	id       *pb.Token
	deadline int64
	keys     *keyspace.Store
	// In leases, each Deadline holds the lease's remaining time.
	leases *lease.Table
}

func newStagedImport(record *logpb.Import) *stagedImport {
	keys := keyspace.New()
	if revision := record.GetRevision(); revision > keys.Revision {
		keys.Revision, keys.Compacted, keys.Imported = revision, revision, revision
	}
	return &stagedImport{id: record.GetId(), deadline: record.GetDeadlineMs(), keys: keys, leases: lease.NewTable()}
}

func (s *state) applyImport(step *pb.Import) (*pb.Token, *pb.Error) {
	if begin := step.GetBegin(); begin != nil {
		if err := s.checkImportable(begin.GetRevision()); err != nil {
			return nil, err
		}
		s.staged = newStagedImport(&logpb.Import{
			Id: s.NewToken(), Revision: begin.GetRevision(), DeadlineMs: s.now + importIdleMillis,
		})
		return s.staged.id, nil
	}
	if s.staged == nil || step.GetId().GetIncarnation() != s.staged.id.GetIncarnation() ||
		step.GetId().GetSerial() != s.staged.id.GetSerial() {
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT,
			"the import is over: another has begun, or it was idle for five minutes")
	}
	s.staged.deadline = s.now + importIdleMillis
	switch {
	case step.GetChunk() != nil:
		if err := s.CheckRoom(); err != nil {
			return nil, err
		}
		return nil, s.staged.add(step.GetChunk())
	case step.GetCommit() != nil:
		return nil, s.commitImport(step.GetCommit())
	}
	s.staged = nil
	return nil, nil
}

func (s *state) checkImportable(revision int64) *pb.Error {
	if s.keys.DataBytes() > 0 || s.leases.Len() > 0 {
		return pb.Errorf(pb.Code_CODE_CONFLICT,
			"the cluster is not empty: it has %d keys, %d leases and %d bytes of data, "+
				"and an import needs it to have none",
			s.keys.Len(), s.leases.Len(), s.keys.DataBytes())
	}
	// The revision must never decrease, and one revision must never describe two different states.
	if s.keys.Revision > 1 && s.keys.Revision >= revision {
		return pb.Errorf(pb.Code_CODE_CONFLICT,
			"the cluster has reached revision %d, so it cannot take revision %d; import into a new cluster",
			s.keys.Revision, revision)
	}
	return nil
}

// add stages a whole chunk or none of it.
func (i *stagedImport) add(chunk *pb.Import_Chunk) *pb.Error {
	size := i.keys.DataBytes()
	for _, kv := range chunk.GetKvs() {
		if kv.GetModRevision() > i.keys.Revision {
			return pb.Errorf(pb.Code_CODE_INVALID, "key %.256q is of revision %d, but the import is of revision %d",
				kv.GetKey(), kv.GetModRevision(), i.keys.Revision)
		}
		size += int64(len(kv.GetKey()) + len(kv.GetValue()))
	}
	if size > checks.MaxImportBytes || i.leases.Len()+len(chunk.GetLeases()) > checks.MaxImportLeases {
		return pb.Errorf(pb.Code_CODE_TOO_LARGE, "the import is over the limit of %d bytes or %d leases",
			int64(checks.MaxImportBytes), checks.MaxImportLeases)
	}
	for _, kv := range chunk.GetKvs() {
		i.keys.Load(&logpb.Version{
			Key: kv.GetKey(), Value: kv.GetValue(), Lease: kv.GetLease(),
			CreateRevision: kv.GetCreateRevision(), ModRevision: kv.GetModRevision(), Version: kv.GetVersion(),
		})
	}
	for _, l := range chunk.GetLeases() {
		i.leases.Load(&logpb.Lease{Id: l.GetId(), TtlMs: l.GetTtlMs(), DeadlineMs: l.GetRemainingMs()})
	}
	return nil
}

// commitImport ends the import, whether or not it succeeds.
func (s *state) commitImport(commit *pb.Import_Commit) *pb.Error {
	staged := s.staged
	s.staged = nil
	if err := s.checkImportable(staged.keys.Revision); err != nil {
		return err
	}
	if int64(staged.keys.Len()) != commit.GetKeys() || int64(staged.leases.Len()) != commit.GetLeases() {
		return pb.Errorf(pb.Code_CODE_INVALID, "the import should have %d keys and %d leases, but has %d and %d",
			commit.GetKeys(), commit.GetLeases(), staged.keys.Len(), staged.leases.Len())
	}
	leases, orphans := staged.leases.All(), staged.keys.LeasedLen()
	for _, l := range leases {
		orphans -= len(staged.keys.LeasedKeys(l.ID))
	}
	if orphans > 0 {
		return pb.Errorf(pb.Code_CODE_INVALID, "%d keys of the import have a lease that is not part of it", orphans)
	}
	for _, l := range leases {
		s.leases.Renew(l.ID, l.TTL, s.now+l.Deadline-l.TTL, 0)
	}
	s.keys = staged.keys
	s.applied.Imported = true
	return nil
}

func (s *state) expireImport() {
	if s.staged != nil && s.staged.deadline <= s.now {
		s.staged = nil
	}
}

// freeze returns the snapshot records of an import, which may be nil.
func (i *stagedImport) freeze() iter.Seq[*logpb.Record] {
	if i == nil {
		return func(func(*logpb.Record) bool) {}
	}
	head := &logpb.Import{Id: i.id, Revision: i.keys.Revision, DeadlineMs: i.deadline}
	leases, keys := i.leases.Freeze(), i.keys.Freeze().Records()
	return func(yield func(*logpb.Record) bool) {
		if !yield(&logpb.Record{Record: &logpb.Record_Import{Import: head}}) {
			return
		}
		for record := range leases {
			if !yield(&logpb.Record{Record: &logpb.Record_ImportLease{ImportLease: record.GetLease()}}) {
				return
			}
		}
		for record := range keys {
			if !yield(&logpb.Record{Record: &logpb.Record_ImportKey{ImportKey: record.GetKey()}}) {
				return
			}
		}
	}
}

func (s *state) loadImport(record *logpb.Record) error {
	switch {
	case record.GetImport() != nil:
		s.staged = newStagedImport(record.GetImport())
	case s.staged == nil:
		return errors.New("a staged key or lease belongs to no import")
	case record.GetImportLease() != nil:
		s.staged.leases.Load(record.GetImportLease())
	default:
		s.staged.keys.Load(record.GetImportKey())
	}
	return nil
}
