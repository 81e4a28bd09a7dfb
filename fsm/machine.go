// Package fsm is the replicated state machine: keys, leases, sessions, rounds
// and jobs. It is deterministic. It has no clock, I/O or randomness of its own:
// whatever it needs of those arrives in log entries.
//
// Start at [Machine.Apply] for writes and [Machine.Read] for reads. Each kind of
// state has a package in internal/, and the files here join them.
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

// Machine is one replica. Apply and Restore are for one goroutine at a time;
// everything else may run beside them.
type Machine struct {
	// mu is held for a whole entry, so readers see only states between entries.
	// Scans and snapshots hold it just long enough to freeze the trees.
	mu    sync.RWMutex
	state *state
	// accessVersion is the access table's, to be read without mu.
	accessVersion atomic.Uint64
	// version is the state's, to be read without mu.
	version atomic.Uint32
	// decoder is Apply's alone.
	decoder entries.Decoder
}

type state struct {
	index, term uint64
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
	// staged is nil unless an import is under way.
	staged *stagedImport
	// members is in the order of ids, and replaced rather than changed.
	members []*pb.Member
	// alarms is in the order of members' ids, and replaced rather than changed.
	alarms []*pb.Alarm
	// leapDue is set from a restore until the first entry. See BeginAnew.
	leapDue bool

	// leasesExpired is for Tally.
	leasesExpired int

	// These concern only the entry being applied.
	limits       entryLimits
	work         *workBudget
	tokensIssued uint64
	unixMillis   int64
	applied      *Applied
	// caller sent the call being applied, unless stranger says why that is not known.
	caller   access.Caller
	stranger *pb.Error
}

// New returns an empty machine.
func New() *Machine { return &Machine{state: newState()} }

func newState() *state {
	s := &state{keys: keyspace.New(), leases: lease.NewTable(), sessions: sessions.NewTable(), access: access.NewTable()}
	s.version = 1
	s.rendezvous = rendezvous.New(rendezvousHost{s})
	s.jobs = jobs.New(jobsHost{rendezvousHost{s}})
	return s
}

// Position is how far a machine has come.
type Position struct {
	Index      uint64
	TimeMillis int64
	// HasDeadlines says that something waits for cluster time to pass.
	HasDeadlines bool
}

// Position is cheap enough to ask for each entry.
func (m *Machine) Position() Position {
	m.mu.RLock()
	defer m.mu.RUnlock()
	s := m.state
	return Position{Index: s.index, TimeMillis: s.now, HasDeadlines: s.leases.Len() > 0 || s.rendezvous.HasDeadlines() || s.jobs.HasDeadlines() || s.staged != nil}
}

// Status fills in what the machine knows of a member's status. Its members are
// those that have published themselves.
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
