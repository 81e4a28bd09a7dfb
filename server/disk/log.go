package disk

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
)

// The high-water mark may trail the log by markInterval or, on a slow disk, by the duration of markSyncs syncs. Writing
// it this rarely means that a vote seldom has to wait behind it.
const (
	markInterval = time.Second
	markSyncs    = 40
)

// rawLog is raft-wal or raft-boltdb. Neither checks what it reads.
type rawLog interface {
	raft.LogStore
	io.Closer
}

// checkedLog is raft's LogStore: a rawLog with checksums, a cache and a high-water mark. A rawLog treats damage near
// its end as a torn write and silently drops the rest. The high-water mark is what detects that loss.
//
// Lock order: writeMu, markMu, mu.
type checkedLog struct {
	appended  func(time.Duration) // may be nil
	raw       rawLog
	votes     *voteStore
	snapshots *snapshotStore
	fail      func(error) error

	writeMu wake.Lock
	// Once writeErr is set, all writes fail, because the file's contents are unknown after a failed sync.
	writeErr error
	// appendStart is relative to opened, so that a monotonic time fits in an atomic integer. It is 0 between appends.
	appendStart atomic.Int64
	opened      time.Time

	// markMu keeps a mark that was read before a truncation from being written after it.
	markMu      wake.Lock
	stopMarking func()
	peerIndexes atomic.Pointer[func() map[uint64]uint64]

	mu          sync.RWMutex // never held across I/O
	first, last uint64       // both 0 when the log is empty
	cache       entryCache
}

// IsMonotonic makes raft empty the log when it installs a snapshot, so that the log never has a gap.
func (l *checkedLog) IsMonotonic() bool { return true }

func (l *checkedLog) bounds() (first, last uint64) {
	l.mu.RLock()
	defer l.mu.RUnlock()
	return l.first, l.last
}

func (l *checkedLog) FirstIndex() (uint64, error) {
	first, _ := l.bounds()
	return first, nil
}

func (l *checkedLog) LastIndex() (uint64, error) {
	_, last := l.bounds()
	return last, nil
}

func (l *checkedLog) GetLog(index uint64, entry *raft.Log) error {
	if err := l.get(index, entry); err == nil || errors.Is(err, raft.ErrLogNotFound) {
		return err
	}
	// The read may just have raced with a deletion. Try again while holding the write lock.
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	if errors.Is(l.writeErr, errClosed) {
		return errClosed
	}
	err := l.get(index, entry)
	if err == nil || errors.Is(err, raft.ErrLogNotFound) {
		return err
	}
	return l.fail(err)
}

func (l *checkedLog) get(index uint64, entry *raft.Log) error {
	l.mu.RLock()
	held := index != 0 && l.first <= index && index <= l.last
	cached := l.cache.get(index, entry)
	l.mu.RUnlock()
	switch {
	case cached:
		return nil
	case !held:
		return raft.ErrLogNotFound
	}
	return l.read(index, entry)
}

// read reads an entry from disk. The entry must be within the log's bounds.
func (l *checkedLog) read(index uint64, entry *raft.Log) error {
	var stored raft.Log // decoding into entry would overwrite buffers that the cache may share
	err := catchPanic(func() error { return l.raw.GetLog(index, &stored) })
	if errors.Is(err, raft.ErrLogNotFound) {
		err = errors.New("it is missing") // raft must not mistake this for compaction
	} else if err == nil {
		err = unseal(index, &stored)
	}
	if err != nil {
		return unreadable(fmt.Sprintf("log entry %d", index), err)
	}
	*entry = stored
	return nil
}

func (l *checkedLog) StoreLog(entry *raft.Log) error { return l.StoreLogs([]*raft.Log{entry}) }

func (l *checkedLog) StoreLogs(entries []*raft.Log) error {
	if len(entries) == 0 {
		return nil
	}
	l.appendStart.Store(int64(max(1, time.Since(l.opened))))
	defer l.appendStart.Store(0)
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	if l.writeErr != nil {
		return l.writeErr
	}

	_, last := l.bounds()
	stored := make([]*raft.Log, len(entries))
	for i, entry := range entries {
		if size := entryBytes(entry); size > MaxEntryBytes {
			return fmt.Errorf("log entry %d has %d bytes, and the limit is %d", entry.Index, size, MaxEntryBytes)
		}
		if last != 0 && entry.Index != last+1 {
			// Raft would retry forever, and only Open can reconcile the log with the snapshot.
			return l.writeFailed(fmt.Errorf("log entry %d cannot follow entry %d", entry.Index, last))
		}
		stored[i] = seal(*entry, entryVersion)
		last = entry.Index
	}
	if err := l.votes.flush(); err != nil {
		return err
	}
	began := time.Now()
	if err := l.raw.StoreLogs(stored); err != nil {
		return l.writeFailed(fmt.Errorf("appending to the log: %w", err))
	}
	l.votes.syncs.Add(time.Since(began))
	if l.appended != nil {
		l.appended(l.appendingFor())
	}

	l.mu.Lock()
	defer l.mu.Unlock()
	if l.first == 0 {
		l.first = entries[0].Index
	}
	l.last = last
	for _, entry := range entries {
		l.cache.add(entry)
	}
	return nil
}

func (l *checkedLog) appendingFor() time.Duration {
	start := l.appendStart.Load()
	if start == 0 {
		return 0
	}
	return time.Since(l.opened) - time.Duration(start)
}

// DeleteRange removes a prefix of the log, a suffix, or all of it.
func (l *checkedLog) DeleteRange(from, to uint64) error {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	if l.writeErr != nil {
		return l.writeErr
	}
	first, last := l.bounds()
	from, to = max(from, first), min(to, last)
	var err error
	switch {
	case last == 0 || from > to:
		return nil
	case from == first && to == last:
		err = l.prepareTruncate(0, 0)
	case from == first:
		l.setBounds(to+1, last)
	case to == last:
		err = l.prepareTruncate(first, from-1)
	default:
		return fmt.Errorf("entries %d to %d are in the middle of the log and cannot be deleted", from, to)
	}
	if err == nil {
		err = l.raw.DeleteRange(from, to)
	}
	if err != nil {
		return l.writeFailed(fmt.Errorf("deleting log entries %d to %d: %w", from, to, err))
	}
	return nil
}

// prepareTruncate prepares to remove the end of the log. It lowers the high-water mark first, because otherwise a crash
// after the truncation would look like damage.
func (l *checkedLog) prepareTruncate(first, last uint64) error {
	l.markMu.Lock()
	defer l.markMu.Unlock()
	snapshot, err := l.snapshots.newest()
	if err != nil {
		return err
	}
	if err := l.votes.setHighWater(max(last, snapshot.Index)); err != nil {
		return err
	}
	l.setBounds(first, last)
	return nil
}

func (l *checkedLog) setBounds(first, last uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.first, l.last = first, last
	l.cache.keep(first, last)
}

func (l *checkedLog) writeFailed(err error) error {
	l.writeErr = err
	return l.fail(err)
}

// startMarking raises the high-water mark in the background, so that appends do not wait for it.
func (l *checkedLog) startMarking() {
	ctx, stop := context.WithCancel(context.Background())
	var marking sync.WaitGroup
	l.stopMarking = func() { stop(); marking.Wait() }
	marking.Go(func() {
		for wake.After(ctx, max(markInterval, markSyncs*l.votes.syncs.Get())) {
			_ = l.raiseMark() // the vote store has already reported any error
		}
	})
}

func (l *checkedLog) raiseMark() error {
	l.markMu.Lock()
	defer l.markMu.Unlock()
	_, last := l.bounds()
	saved := l.votes.read()
	held := saved.PeerIndexes
	if source := l.peerIndexes.Load(); source != nil {
		held = (*source)()
	}
	if last <= saved.HighWater && maps.Equal(held, saved.PeerIndexes) {
		return nil
	}
	return l.votes.update(func(v *votes) { v.HighWater, v.PeerIndexes = max(last, saved.HighWater), held })
}

func (l *checkedLog) close() (err error) {
	l.writeMu.Lock()
	defer l.writeMu.Unlock()
	l.writeErr = errClosed
	if l.stopMarking != nil {
		l.stopMarking()
		err = l.raiseMark()
	}
	return errors.Join(err, l.raw.Close())
}
