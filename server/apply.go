package server

import (
	"context"
	"io"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/fsm"
)

// applier is the state machine as raft sees it. It takes batches because only
// then does raft pass on configuration entries, at which a read index can point.
type applier struct{ *Server }

var _ raft.BatchingFSM = applier{}

func (a applier) Apply(entry *raft.Log) any { return a.ApplyBatch([]*raft.Log{entry})[0] }

func (a applier) ApplyBatch(entries []*raft.Log) []any {
	if e, last := a.epoch.Load(), entries[len(entries)-1]; e.office != nil && e.term == last.Term {
		a.transport.AnnounceCommit(last.Term, last.Index)
	}
	for _, entry := range entries {
		// Once an entry has been missed, no later one may be applied.
		if a.failure.Load() == nil {
			a.apply(entry)
		}
	}
	return make([]any, len(entries))
}

func (a applier) apply(entry *raft.Log) {
	if entry.Type == raft.LogCommand {
		applied, err := a.machine.Apply(entry.Index, entry.Term, entry.Data)
		if err != nil {
			a.fail(permanent(err))
			return
		}
		a.hub.Applied(applied)
		if applied.StateChecks != nil {
			a.noteStateChecks(entry.Index, applied)
		}
		if applied.AlarmsChanged {
			a.heedAlarms()
		}
		if applied.Published {
			a.notePublished()
		}
		if applied.VersionRaised {
			a.logger.Info("cluster version raised", "version", a.machine.Version(), "index", entry.Index)
		}
		for _, batch := range applied.Batches {
			a.proposals.resolve(batch)
		}
	} else {
		a.applyConfiguration(entry)
	}
	a.applied.advance(entry.Index)
	a.snapshots.note(len(entry.Data), a.config.SnapshotCount)
}

func (a applier) Snapshot() (raft.FSMSnapshot, error) {
	if cause := a.failure.Load(); cause != nil {
		return nil, *cause
	}
	return frozenState{a.machine.Snapshot()}, nil
}

func (a applier) Restore(snapshot io.ReadCloser) error {
	if err := a.machine.Restore(snapshot); err != nil {
		a.fail(err)
		return err
	}
	a.hub.Restored()
	a.heedAlarms()
	a.notePublished()
	index := a.machine.Position().Index
	a.applied.advance(index)
	a.proposals.failInFlight("the member skipped ahead by a snapshot")
	a.metrics.snapshotsLoaded.Inc()
	a.logger.Info("snapshot loaded", "index", index)
	return nil
}

type frozenState struct{ *fsm.Snapshot }

func (f frozenState) Persist(sink raft.SnapshotSink) error { return f.Save(sink) }
func (frozenState) Release()                               {}

// appliedIndex is the last entry whose effects readers can see. Raft's own
// AppliedIndex only says what it has queued.
type appliedIndex struct {
	mu    sync.Mutex
	index uint64
	// stuckSince is when the index was first found short of the commit index,
	// if it has not moved since.
	stuckSince time.Time
	// moved is closed by the next advance. It is nil while nobody waits.
	moved chan struct{}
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

func (a *appliedIndex) load() uint64 {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.index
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
