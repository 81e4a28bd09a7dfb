package consensus

import (
	"errors"
	"strings"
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
	// overtakenTimeout is how long a snapshot is tried again while membership changes keep overtaking it.
	overtakenTimeout = 5 * time.Second
)

// snapshotTrigger counts what has been applied since the last snapshot.
// Raft's own counts only entries, whose sizes vary a millionfold.
type snapshotTrigger struct {
	maxEntries               uint64
	entries, bytes, lastSize atomic.Uint64
	due                      wake.Signal
	// taking keeps one snapshot from changing how much log another leaves.
	taking wake.Lock
}

func (t *snapshotTrigger) count(entryBytes int) {
	t.entries.Add(1)
	t.bytes.Add(uint64(entryBytes))
	if t.isDue() {
		t.due.Raise()
	}
}

func (t *snapshotTrigger) isDue() bool {
	return t.entries.Load() >= t.maxEntries || t.bytes.Load() >= max(snapshotBytes, t.lastSize.Load())
}

func (n *Node) takeSnapshots() {
	t := &n.snapshots
	for t.due.Wait(n.ctx) {
		if !t.isDue() {
			continue
		}
		entries, bytes := t.entries.Load(), t.bytes.Load()
		trailing := min(entries*trailingBytes/max(bytes, 1), t.maxEntries)
		if err := n.takeSnapshot(max(trailing, minTrailingEntries)); err == nil {
			t.entries.Add(-entries)
			t.bytes.Add(-bytes)
		} else if n.ctx.Err() == nil {
			n.metrics.snapshotsFailed.Inc()
			n.logger.Error("cannot take a snapshot; the log grows until one succeeds", "error", err)
			wake.After(n.ctx, snapshotRetryPause)
		}
	}
}

// TakeSnapshot saves a snapshot now, and keeps as little of the log as the member ever does.
func (n *Node) TakeSnapshot() error { return n.takeSnapshot(minTrailingEntries) }

func (n *Node) takeSnapshot(trailingEntries uint64) error {
	n.snapshots.taking.Lock()
	defer n.snapshots.taking.Unlock()
	n.reload(func(config *raft.ReloadableConfig) { config.TrailingLogs = trailingEntries })
	began := time.Now()
	err := n.raft.Snapshot().Error()
	for isOvertaken(err) && time.Since(began) < overtakenTimeout && wake.After(n.ctx, RetryPause) {
		err = n.raft.Snapshot().Error()
	}
	if errors.Is(err, raft.ErrNothingNewToSnapshot) {
		return nil
	} else if err != nil {
		return err
	}
	saved, err := n.store.Snapshots.List()
	if err != nil || len(saved) == 0 {
		return err
	}
	size, took := saved[0].Size, time.Since(began)
	n.snapshots.lastSize.Store(uint64(size))
	n.metrics.snapshotBytes.Set(float64(size))
	n.metrics.snapshotsSaved.Inc()
	n.metrics.snapshotSeconds.Observe(took.Seconds())
	n.logger.Info("snapshot saved", "index", saved[0].Index, "bytes", size, "took", took.Round(time.Millisecond))
	return nil
}

// isOvertaken reports that a membership change committed just as the snapshot
// began, which is no failure. Raft has no error value for it.
func isOvertaken(err error) bool {
	return err != nil && strings.HasPrefix(err.Error(), "cannot take snapshot now")
}
