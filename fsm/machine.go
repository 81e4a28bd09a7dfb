// Package fsm is the replicated state machine: keys, leases, sessions, rendezvous rounds and jobs. It is deterministic:
// it has no clock, I/O or randomness, and gets time and random numbers from log entries. It is not a public API, and
// may change in any release.
//
// Start at [Machine.Apply] for writes and [Machine.Read] for reads. Each kind of state has a package in internal/, and
// the files here connect those packages.
package fsm

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/muster/muster/fsm/internal/access"
	"github.com/muster/muster/fsm/internal/entries"
	"github.com/muster/muster/fsm/internal/jobs"
	"github.com/muster/muster/fsm/internal/keyspace"
	"github.com/muster/muster/fsm/internal/lease"
	"github.com/muster/muster/fsm/internal/rendezvous"
	"github.com/muster/muster/fsm/internal/sessions"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Machine is one replica of the state. Only one goroutine at a time may call Apply or Restore. All other methods are
// safe to call concurrently with them.
type Machine struct {
	// mu is held for a whole entry, so readers see only states between entries.
	// Scans and snapshots hold it just long enough to freeze the trees.
	mu    sync.RWMutex
	state *state
	// accessVersion mirrors state.access.Version(), so that it can be read without mu.
	accessVersion atomic.Uint64
	// version mirrors state.version, so that it can be read without mu.
	version atomic.Uint32
	// decoder is used only by Apply.
	decoder entries.Decoder
}

type state struct {
	index, term uint64
	// incarnation is a random number from the cluster's first entry. It tells this cluster's tokens from any other's.
	incarnation uint64
	// version is the cluster version, which decides the rules that Apply follows.
	version uint32
	// now is cluster time in milliseconds.
	now int64

	keys       *keyspace.Store
	leases     *lease.Table
	sessions   *sessions.Table
	access     *access.Table
	rendezvous *rendezvous.Table
	jobs       *jobs.Table
	// staged is nil unless an import is in progress.
	staged *stagedImport
	// members and alarms are sorted by member id. Both are copied on write.
	members []*pb.Member
	alarms  []*pb.Alarm
	// revisionBumpPending is set from a restore until the first entry. See ResetAfterRestore.
	revisionBumpPending bool

	// leasesExpired is a metric for Tally. It is not replicated state.
	leasesExpired int

	// The remaining fields describe only the entry being applied.
	limits       entryLimits
	work         *workBudget
	tokensIssued uint64
	unixMillis   int64
	applied      *Applied
	// caller sent the call being applied. authErr is set instead if the sender could not be authenticated.
	caller  access.Caller
	authErr *pb.Error
}

func New() *Machine { return &Machine{state: newState()} }

func newState() *state {
	s := &state{
		keys: keyspace.New(), leases: lease.NewTable(), sessions: sessions.NewTable(), access: access.NewTable(),
	}
	s.version = 1
	s.rendezvous = rendezvous.New(s)
	s.jobs = jobs.New(s)
	return s
}

// Position is the applied index and cluster time of a machine.
type Position struct {
	Index      uint64
	TimeMillis int64
	// HasDeadlines is set if anything will expire as cluster time advances.
	HasDeadlines bool
}

// Position is cheap enough to call for each entry.
func (m *Machine) Position() Position {
	m.mu.RLock()
	defer m.mu.RUnlock()
	s := m.state
	hasDeadlines := s.leases.Len() > 0 || s.rendezvous.HasDeadlines() || s.jobs.HasDeadlines() || s.staged != nil
	return Position{Index: s.index, TimeMillis: s.now, HasDeadlines: hasDeadlines}
}

// Status returns the fields of a member's status that the state machine knows. Members lists only the members that have
// published their URLs.
func (m *Machine) Status() *pb.Status {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.state.status()
}

func (s *state) status() *pb.Status {
	return &pb.Status{
		AppliedIndex: s.index, ClusterTimeMs: s.now, Members: slices.Clone(s.members),
		Revision: s.keys.Revision, CompactedRevision: s.keys.Compacted,
		Keys: int64(s.keys.Len()), DataBytes: s.keys.DataBytes(), HistoryBytes: s.keys.HistoryBytes(),
		Leases: int64(s.leases.Len()), Sessions: int64(s.sessions.Len()),
		UsedBytes: s.size(), QuotaBytes: s.limits.quotaBytes, ClusterVersion: s.version,
	}
}
