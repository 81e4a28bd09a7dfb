package testbed

import (
	"context"
	"errors"
	"fmt"
	"os/exec"
	"strings"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/testbed/diskfault"
)

func (m *Member) attachDisk(cmd *exec.Cmd) error {
	m.detachDisk()
	if config := m.cluster.config; config.Etcd || config.Direct {
		return nil
	}
	remote, err := diskfault.Attach(cmd)
	m.disk.Store(remote)
	return err
}

func (m *Member) detachDisk() {
	if remote := m.disk.Swap(nil); remote != nil {
		remote.Close()
	}
}

// Disk gives an order to the member's disk, and waits until it is carried out.
// A restart lifts every fault.
func (m *Member) Disk(ctx context.Context, order diskfault.Order) error {
	remote := m.disk.Load()
	if remote == nil {
		return fmt.Errorf("%s was started without disk faults", m)
	}
	if err := remote.Give(ctx, order); err != nil {
		return fmt.Errorf("%s: %w", m, err)
	}
	return nil
}

// FillDisk fills the member's disk, calls provoke until the member has tried to
// write, and requires that it then stops and says why.
func (m *Member) FillDisk(ctx context.Context, provoke func()) error {
	logged := len(m.Log())
	process := m.ExpectExit()
	// It may stop before it can answer.
	orderErr := m.Disk(ctx, diskfault.Fill)
	if err := poll(ctx, func() error {
		if process.Exited() {
			return nil
		}
		provoke()
		return errors.Join(fmt.Errorf("%s keeps running with a full disk", m), orderErr)
	}); err != nil {
		return err
	}
	status, err := process.Wait(ctx)
	if said := m.Log()[logged:]; err == nil &&
		(status != 1 || !strings.Contains(said, syscall.ENOSPC.Error()+"; make room")) {
		err = fmt.Errorf("%s answered a full disk with exit status %d:\n%s", m, status, Tail(said))
	}
	return err
}

// CutPower kills members together, and their disks lose what was not synced.
// loss is LoseUnsynced or TearUnsynced.
func CutPower(ctx context.Context, loss diskfault.Order, members ...*Member) error {
	var halting errgroup.Group
	for _, m := range members {
		halting.Go(func() error { return m.Disk(ctx, loss) })
	}
	defer killTogether(members)
	return halting.Wait()
}

// CrashSaving makes the member save a snapshot, and kills it half way through.
func (m *Member) CrashSaving(ctx context.Context) error {
	if err := m.catchUp(ctx); err != nil {
		return err
	}
	if err := m.Disk(ctx, diskfault.HaltSaving); err != nil {
		return err
	}
	if err := m.disk.Load().Send(diskfault.Snapshot); err != nil {
		return err
	}
	return m.killOnceHalted(ctx)
}

// CrashInstalling leaves a follower so far behind that it is sent a snapshot, and
// kills it at point: HaltInstalling or HaltInstalled. write must add an entry to
// the log through the other members. It heals every link.
func (m *Member) CrashInstalling(ctx context.Context, point diskfault.Order, write func() error) error {
	// Well over what a member keeps behind the snapshot that it is ordered to take.
	const missedEntries = 40
	if err := m.Disk(ctx, point); err != nil {
		return err
	}
	m.cluster.Isolate(Closed, m)
	for range missedEntries {
		if err := write(); err != nil {
			return err
		}
	}
	for _, other := range m.cluster.Others(m) {
		if err := other.catchUp(ctx); err != nil {
			return err
		}
		if err := other.Disk(ctx, diskfault.Snapshot); err != nil {
			return err
		}
	}
	m.cluster.Heal()
	return m.killOnceHalted(ctx)
}

// catchUp waits until the member has applied what is committed. One that has
// applied nothing since it started would take no snapshot.
func (m *Member) catchUp(ctx context.Context) error {
	return poll(ctx, func() error {
		_, err := m.Ask(ctx, ops.Batch(ops.Count()))
		return err
	})
}

func (m *Member) killOnceHalted(ctx context.Context) error {
	defer m.Kill()
	return m.Disk(ctx, diskfault.AwaitHalt)
}
