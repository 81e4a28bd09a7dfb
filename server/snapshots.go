package server

import (
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
)

const (
	// A snapshot is due once the log has grown by snapshotBytes, or by the size
	// of the last snapshot if that is more: saving then costs no more than logging.
	snapshotBytes = 64 << 20
	// About trailingBytes of log are kept behind a snapshot, for followers that lag.
	trailingBytes = 32 << 20
	// minTrailingEntries must exceed the tail that a deposed leader can have.
	// Raft cannot resume with a follower whose stale log ends past the snapshot it is sent.
	minTrailingEntries = 16
	snapshotRetryPause = 5 * time.Second
	// A snapshot that changes of members keep overtaking has failed after overtakenPatience.
	overtakenPatience = 5 * time.Second
)

// snapshotTrigger counts what has been applied since the last snapshot.
type snapshotTrigger struct {
	entries, bytes, lastSize atomic.Uint64
	due                      wake.Signal
	// taking keeps one snapshot from changing how much log another leaves.
	taking sync.Mutex
}

func (t *snapshotTrigger) note(entryBytes int, maxEntries uint64) {
	t.entries.Add(1)
	t.bytes.Add(uint64(entryBytes))
	if t.isDue(maxEntries) {
		t.due.Raise()
	}
}

func (t *snapshotTrigger) isDue(maxEntries uint64) bool {
	return t.entries.Load() >= maxEntries || t.bytes.Load() >= max(snapshotBytes, t.lastSize.Load())
}

func (s *Server) takeSnapshots() {
	t := &s.snapshots
	for t.due.Wait(s.ctx) {
		if !t.isDue(s.config.SnapshotCount) {
			continue
		}
		entries, bytes := t.entries.Load(), t.bytes.Load()
		trailing := min(entries*trailingBytes/max(bytes, 1), s.config.SnapshotCount)
		switch err := s.takeSnapshot(max(trailing, minTrailingEntries)); {
		case err == nil, errors.Is(err, raft.ErrNothingNewToSnapshot):
			t.entries.Add(-entries)
			t.bytes.Add(-bytes)
		case s.ctx.Err() == nil:
			s.metrics.snapshotsFailed.Inc()
			s.logger.Error("cannot take a snapshot; the log grows until one succeeds", "error", err)
			wake.After(s.ctx, snapshotRetryPause)
		}
	}
}

// TakeSnapshot saves a snapshot now, and keeps as little of the log as the member ever does.
func (s *Server) TakeSnapshot() error {
	if err := s.takeSnapshot(minTrailingEntries); !errors.Is(err, raft.ErrNothingNewToSnapshot) {
		return err
	}
	return nil
}

func (s *Server) takeSnapshot(trailingEntries uint64) error {
	s.snapshots.taking.Lock()
	defer s.snapshots.taking.Unlock()
	s.reload(func(config *raft.ReloadableConfig) { config.TrailingLogs = trailingEntries })
	began := time.Now()
	err := s.raft.Snapshot().Error()
	for overtaken(err) && time.Since(began) < overtakenPatience && wake.After(s.ctx, retryPause) {
		err = s.raft.Snapshot().Error()
	}
	if err != nil {
		return err
	}
	saved, err := s.disk.Snapshots.List()
	if err != nil || len(saved) == 0 {
		return err
	}
	s.snapshots.lastSize.Store(uint64(saved[0].Size))
	s.metrics.snapshots.Inc()
	s.metrics.snapshotSeconds.Observe(time.Since(began).Seconds())
	s.logger.Info("snapshot saved", "index", saved[0].Index, "bytes", saved[0].Size, "took", time.Since(began).Round(time.Millisecond))
	return nil
}

// overtaken reports that a change of members committed just as the snapshot
// began, which is no failure. Raft has no error value for it.
func overtaken(err error) bool {
	return err != nil && strings.HasPrefix(err.Error(), "cannot take snapshot now")
}
