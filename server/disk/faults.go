package disk

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/tools/testbed/diskfault"
)

// lastSyncWait is how long a power cut waits for a sync to interrupt.
const lastSyncWait = 200 * time.Millisecond

// Faults breaks a data directory on order. Without one, nothing is wrapped.
//
// raft-wal's segments are broken below the log store, write by write. Bolt and
// raft's snapshot store open their own files, so there a whole transaction or
// write is held or failed from above, and only a snapshot is ever left half done.
type Faults struct {
	logger hclog.Logger

	mu                      sync.Mutex
	changed                 sync.Cond
	stalled, full, skipping bool
	haltAt                  diskfault.Order
	// halted is a power cut: no call returns any more.
	halted   bool
	unsynced map[string]*unsynced // by path
}

// NewFaults returns a disk that is sound until it is given an order.
func NewFaults(logger hclog.Logger) *Faults {
	f := &Faults{logger: logger, unsynced: map[string]*unsynced{}}
	f.changed.L = &f.mu
	return f
}

// CarryOut returns once the order has taken effect.
func (f *Faults) CarryOut(order diskfault.Order) error {
	f.logger.Warn("injecting a disk fault", "order", order)
	f.mu.Lock()
	defer f.mu.Unlock()
	defer f.changed.Broadcast()
	switch order {
	case diskfault.Stall:
		f.stalled = true
	case diskfault.Fill:
		f.full = true
	case diskfault.SkipSyncs:
		f.skipping = true
	case diskfault.Mend:
		f.stalled, f.full, f.skipping = false, false, false
	case diskfault.HaltSaving, diskfault.HaltInstalling, diskfault.HaltInstalled:
		f.haltAt = order
	case diskfault.AwaitHalt:
		for !f.halted {
			f.changed.Wait()
		}
	case diskfault.LoseUnsynced, diskfault.TearUnsynced:
		f.stalled = true
		deadline := time.Now().Add(lastSyncWait)
		defer time.AfterFunc(lastSyncWait, func() { f.mu.Lock(); f.changed.Broadcast(); f.mu.Unlock() }).Stop()
		for !f.hasUnsyncedWrites() && time.Now().Before(deadline) {
			f.changed.Wait()
		}
		return f.halt(order == diskfault.TearUnsynced)
	default:
		return fmt.Errorf("there is no disk fault %q", order)
	}
	return nil
}

// enter takes the lock when the disk would take a write, or a sync.
func (f *Faults) enter(syncing bool) {
	f.mu.Lock()
	for f.halted || (syncing && f.stalled) {
		f.changed.Wait()
	}
}

func noSpace(path string) error { return &fs.PathError{Op: "write", Path: path, Err: syscall.ENOSPC} }

// admit stands before a write to a file that cannot be wrapped.
func (f *Faults) admit(path string, syncing bool) error {
	f.enter(syncing)
	defer f.mu.Unlock()
	if f.full {
		return noSpace(path)
	}
	return nil
}

// votes wraps what writes the vote file. The file is read only by Open, so to
// leave a write out is to have lost it from the page cache.
func (f *Faults) votes(path string, write func(votes) error) func(votes) error {
	return func(v votes) error {
		if err := f.admit(path, true); err != nil {
			return err
		}
		f.mu.Lock()
		skipping := f.skipping
		f.mu.Unlock()
		if skipping {
			return nil
		}
		return write(v)
	}
}

type faultyBoltLog struct {
	rawLog
	faults *Faults
	path   string
}

func (l faultyBoltLog) StoreLogs(entries []*raft.Log) error {
	if err := l.faults.admit(l.path, true); err != nil {
		return err
	}
	return l.rawLog.StoreLogs(entries)
}

func (l faultyBoltLog) DeleteRange(from, to uint64) error {
	if err := l.faults.admit(l.path, true); err != nil {
		return err
	}
	return l.rawLog.DeleteRange(from, to)
}

type faultySnapshots struct {
	*snapshotStore
	faults *Faults
	log    *checkedLog
}

func (s faultySnapshots) Create(version raft.SnapshotVersion, index, term uint64, configuration raft.Configuration,
	configurationIndex uint64, transport raft.Transport,
) (raft.SnapshotSink, error) {
	if err := s.faults.admit(s.dir, true); err != nil {
		return nil, err
	}
	sink, err := s.snapshotStore.Create(version, index, term, configuration, configurationIndex, transport)
	if err != nil {
		return nil, err
	}
	_, last := s.log.bounds()
	return faultySink{sink, s.faults, filepath.Join(s.dir, sink.ID()+partialSuffix, stateFile), index > last}, nil
}

type faultySink struct {
	raft.SnapshotSink
	faults *Faults
	path   string
	// sent says that the snapshot is the leader's, since it reaches past the log.
	sent bool
}

func (s faultySink) Write(data []byte) (int, error) {
	if err := s.faults.admit(s.path, false); err != nil {
		return 0, err
	}
	return s.SnapshotSink.Write(data)
}

func (s faultySink) Close() error {
	halfWritten := diskfault.HaltSaving
	if s.sent {
		halfWritten = diskfault.HaltInstalling
	}
	s.faults.pass(halfWritten, func() {
		if info, err := os.Stat(s.path); err == nil {
			_ = os.Truncate(s.path, info.Size()/2)
		}
	})
	if err := s.faults.admit(s.path, true); err != nil {
		_ = s.Cancel()
		return err
	}
	err := s.SnapshotSink.Close()
	if err == nil && s.sent {
		s.faults.pass(diskfault.HaltInstalled, func() {})
	}
	return err
}

// pass does not return if the disk was ordered to halt at this point.
func (f *Faults) pass(point diskfault.Order, damage func()) {
	f.enter(false)
	if f.haltAt == point {
		damage()
		if err := f.halt(true); err != nil {
			f.logger.Error("cannot inject a disk fault", "error", err)
		}
		f.changed.Broadcast()
	}
	f.mu.Unlock()
	f.enter(false)
	f.mu.Unlock()
}
