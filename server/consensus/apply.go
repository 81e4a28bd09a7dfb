package consensus

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/lists"
)

// StateMachine is what the log is applied to, by one goroutine at a time.
type StateMachine interface {
	// Apply takes an entry that was proposed, and Reconfigure the ids of the members after each change.
	Apply(index, term uint64, data []byte) error
	Reconfigure(index uint64, members []uint64)
	// Snapshot freezes the state. save runs while later entries are applied.
	Snapshot() (save func(io.Writer) error)
	// Restore replaces the state, and returns the last index that the snapshot covers.
	Restore(io.Reader) (index uint64, err error)
	// Err is not nil once Apply or Restore has failed, or the member has. Nothing more is then applied or saved.
	Err() error
}

// applier is the state machine as raft sees it. It takes batches because only
// then does raft pass on configuration entries, at which a read index can point.
type applier struct {
	node    *Node
	machine StateMachine
}

var _ raft.BatchingFSM = applier{}

func (a applier) Apply(entry *raft.Log) any { return a.ApplyBatch([]*raft.Log{entry})[0] }

func (a applier) ApplyBatch(entries []*raft.Log) []any {
	n := a.node
	if l, last := n.Leadership(), entries[len(entries)-1]; l.Local && l.Term == last.Term {
		n.announceCommit(last.Term, last.Index)
	}
	for _, entry := range entries {
		if a.machine.Err() != nil {
			break
		}
		data, err := n.entryData(entry)
		if err != nil {
			panic(err) // as raft does if it cannot read a committed entry, which must not be skipped
		}
		if a.apply(entry, data) == nil {
			n.applied.advance(entry.Index)
			n.snapshots.count(len(data))
		}
	}
	return make([]any, len(entries))
}

func (a applier) apply(entry *raft.Log, data []byte) error {
	if entry.Type == raft.LogCommand {
		return a.machine.Apply(entry.Index, entry.Term, data)
	}
	servers := raft.DecodeConfiguration(data).Servers
	a.machine.Reconfigure(entry.Index, lists.Map(servers, func(s raft.Server) uint64 { return memberID(s.ID) }))
	a.node.LatestRoster()
	return nil
}

func (a applier) Snapshot() (raft.FSMSnapshot, error) {
	if err := a.machine.Err(); err != nil {
		return nil, err
	}
	return frozenState(a.machine.Snapshot()), nil
}

func (a applier) Restore(snapshot io.ReadCloser) error {
	index, err := a.machine.Restore(snapshot)
	if err == nil {
		a.node.applied.advance(index)
		a.node.metrics.snapshotsLoaded.Inc()
		a.node.logger.Info("snapshot loaded", "index", index)
	}
	return err
}

type frozenState func(io.Writer) error

func (save frozenState) Persist(sink raft.SnapshotSink) error { return save(sink) }
func (frozenState) Release()                                  {}

// appliedIndex is the last entry whose effects readers can see. Raft's own AppliedIndex only says what it has queued.
type appliedIndex struct {
	mu    sync.Mutex
	index uint64
	// stuckSince is when the index was first found short of the commit index, if it has not moved since.
	stuckSince time.Time
	// moved is closed by the next advance. It is nil while nobody waits.
	moved chan struct{}
}

// AppliedIndex is the last entry that the state machine has applied.
func (n *Node) AppliedIndex() uint64 {
	n.applied.mu.Lock()
	defer n.applied.mu.Unlock()
	return n.applied.index
}

func (a *appliedIndex) advance(index uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.index, a.stuckSince = max(a.index, index), time.Time{}
	if a.moved != nil {
		close(a.moved)
		a.moved = nil
	}
}

// behindSince is zero if the index has reached committed.
func (a *appliedIndex) behindSince(committed uint64) time.Time {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.index < committed && a.stuckSince.IsZero() {
		a.stuckSince = time.Now()
	}
	return a.stuckSince
}

// await reports whether index was applied before ctx or limit ended.
func (a *appliedIndex) await(ctx, limit context.Context, index uint64) bool {
	for {
		a.mu.Lock()
		if a.index >= index {
			a.mu.Unlock()
			return true
		}
		if a.moved == nil {
			a.moved = make(chan struct{})
		}
		moved := a.moved
		a.mu.Unlock()
		select {
		case <-moved:
		case <-ctx.Done():
			return false
		case <-limit.Done():
			return false
		}
	}
}
