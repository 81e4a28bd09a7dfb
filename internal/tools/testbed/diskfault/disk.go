package diskfault

import (
	"fmt"
	"io/fs"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft-wal/types"

	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/server/disk"
)

// lastSyncWait is how long a power cut waits for a sync to interrupt.
const lastSyncWait = 200 * time.Millisecond

// Disk breaks one run of a member's data directory on order.
//
// raft-wal's segments are broken below the log store, write by write. Elsewhere a whole
// transaction or write is held or failed, and only a snapshot is ever left half done.
type Disk struct {
	// SyncTime is added to each sync. Set it before the disk is used.
	SyncTime time.Duration

	logger hclog.Logger
	// halted is closed by a power cut, after which no call returns until Detach.
	halted chan struct{}

	mu                                sync.Mutex
	changed                           sync.Cond
	stalled, full, skipping, detached bool
	haltAt                            Order
	unsynced                          map[string]*unsynced // by path
}

// NewDisk returns a disk that is sound until it is given an order.
func NewDisk(logger hclog.Logger) *Disk {
	d := &Disk{logger: logger, halted: make(chan struct{}), unsynced: map[string]*unsynced{}}
	d.changed.L = &d.mu
	return d
}

// Hooks returns what a member's configuration needs to use the disk.
func (d *Disk) Hooks() *disk.Faults {
	return &disk.Faults{
		Segments:  func(files types.VFS) types.VFS { return faultyVFS{files, d} },
		Intercept: d.intercept,
	}
}

// CarryOut returns once the order has taken effect.
func (d *Disk) CarryOut(order Order) error {
	d.logger.Warn("injecting a disk fault", "order", order)
	if order == AwaitHalt {
		<-d.halted
		return nil
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	defer d.changed.Broadcast()
	switch order {
	case Stall:
		d.stalled = true
	case Fill:
		d.full = true
	case SkipSyncs:
		d.skipping = true
	case Repair:
		d.stalled, d.full, d.skipping = false, false, false
	case HaltSaving, HaltInstalling, HaltInstalled:
		d.haltAt = order
	case LoseUnsynced, TearUnsynced:
		d.stalled = true
		deadline := time.Now().Add(lastSyncWait)
		defer time.AfterFunc(lastSyncWait, func() { d.mu.Lock(); d.changed.Broadcast(); d.mu.Unlock() }).Stop()
		for !d.hasUnsyncedWrites() && time.Now().Before(deadline) {
			d.changed.Wait()
		}
		return d.halt(order == TearUnsynced)
	default:
		return fmt.Errorf("there is no disk fault %q", order)
	}
	return nil
}

// Halted is closed once the power has been cut.
func (d *Disk) Halted() <-chan struct{} { return d.halted }

// Detach fails every call from now on, and those that are being held. It lets
// the goroutines of a member end when there is no process to kill.
func (d *Disk) Detach() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.detached = true
	d.changed.Broadcast()
}

// enter takes the lock when the disk would take a write, or finish a sync. It does so even if it fails.
func (d *Disk) enter(syncing bool) error {
	if syncing {
		time.Sleep(d.SyncTime)
	}
	d.mu.Lock()
	for !d.detached && (wake.Closed(d.halted) || syncing && d.stalled) {
		d.changed.Wait()
	}
	if d.detached {
		return syscall.EIO
	}
	return nil
}

func noSpace(path string) error { return &fs.PathError{Op: "write", Path: path, Err: syscall.ENOSPC} }

func (d *Disk) intercept(step disk.Step, path string, do func() error) error {
	switch step {
	case disk.FinishOwnSnapshot:
		d.haltIfOrdered(HaltSaving, path)
	case disk.FinishReceivedSnapshot:
		d.haltIfOrdered(HaltInstalling, path)
	}
	err := d.enter(step != disk.WriteSnapshot)
	full, skipping := d.full, d.skipping
	d.mu.Unlock()
	switch {
	case err != nil:
		return err
	case full:
		return noSpace(path)
	case skipping && step == disk.WriteVotes:
		// The file is read only at a start, so to leave a write out is to have lost it from the page cache.
		return nil
	}
	if err = do(); err == nil && step == disk.FinishReceivedSnapshot {
		d.haltIfOrdered(HaltInstalled, "")
	}
	return err
}

// haltIfOrdered does not return if the disk was ordered to halt at this point. The named file then loses half.
func (d *Disk) haltIfOrdered(point Order, halfWritten string) {
	if d.enter(false) == nil && d.haltAt == point {
		if info, err := os.Stat(halfWritten); err == nil {
			_ = os.Truncate(halfWritten, info.Size()/2)
		}
		if err := d.halt(true); err != nil {
			d.logger.Error("cannot inject a disk fault", "error", err)
		}
	}
	d.mu.Unlock()
	_ = d.enter(false) // The next write reports it.
	d.mu.Unlock()
}
