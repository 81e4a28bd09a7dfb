package simcluster

import (
	"context"
	"sync"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/testkit/simnet"
	"github.com/muster/muster/internal/tools/testbed/diskfault"
)

// Manner is how a cut looks to the members.
type Manner bool

const (
	// Closed connections, as when a firewall rejects them.
	Closed Manner = false
	// Silent black holes, as when a cable is pulled.
	Silent Manner = true
)

// Cut breaks the direction from some members to others. Closed refuses the connections
// that they dial. Silent stops every byte from them, their replies included.
func Cut(how Manner, from, to []*Member) (faults []simnet.Fault) {
	for _, a := range from {
		for _, b := range to {
			faults = append(faults,
				simnet.Fault{From: a.Name, To: b.Name, Refuse: how == Closed, HoldRequests: how == Silent},
				simnet.Fault{From: b.Name, To: a.Name, HoldReplies: how == Silent})
		}
	}
	return faults
}

// Partition cuts both directions between two sides. A member on neither side is a bridge.
func (c *Cluster) Partition(how Manner, side, otherSide []*Member) (repair func()) {
	return c.Network.Break(append(Cut(how, side, otherSide), Cut(how, otherSide, side)...)...)
}

// Isolate partitions the given members from the rest. Clients still reach everyone.
func (c *Cluster) Isolate(how Manner, members ...*Member) (repair func()) {
	return c.Partition(how, members, c.Others(members...))
}

// Unplug lets nothing reach or leave the member's host, not even a close.
func (m *Member) Unplug() (repair func()) {
	return m.cluster.Network.Break(
		simnet.Fault{From: m.Name, HoldRequests: true, HoldReplies: true},
		simnet.Fault{To: m.Name, HoldRequests: true, HoldReplies: true})
}

// Freeze stops all of the member's traffic and syncs. To others it is a stopped process, but its own timers run.
func (m *Member) Freeze() (resume func()) {
	plug, unstall := m.Unplug(), m.StallDisk()
	return func() {
		unstall()
		plug()
	}
}

// StallDisk makes the member's syncs hang. A restart ends that too.
func (m *Member) StallDisk() (repair func()) {
	p := m.latest.Load()
	m.order(p, diskfault.Stall)
	return func() { m.order(p, diskfault.Repair) }
}

// Disk gives an order to the disk of the member's latest run, and waits until it has been carried out.
func (m *Member) Disk(order diskfault.Order) { m.order(m.latest.Load(), order) }

func (m *Member) order(p *process, order diskfault.Order) {
	if order == diskfault.Fill {
		p.diskFull.Store(true)
	}
	assert.NoError(m.cluster.t, p.disk.CarryOut(order))
}

// KillAt kills the member when its disk comes to one of diskfault's halting points, or else when ctx ends.
func (m *Member) KillAt(ctx context.Context, point diskfault.Order) {
	p := m.latest.Load()
	m.order(p, point)
	select {
	case <-p.disk.Halted():
	case <-ctx.Done():
	}
	m.killIfLatest(p)
}

func (m *Member) killIfLatest(p *process) {
	m.lifecycle.Lock()
	defer m.lifecycle.Unlock()
	if m.latest.Load() == p {
		m.kill()
	}
}

// CutPower kills members, and their disks lose what was not synced. loss is LoseUnsynced or TearUnsynced.
func (c *Cluster) CutPower(loss diskfault.Order, members ...*Member) {
	var cutting sync.WaitGroup
	for _, m := range members {
		cutting.Go(func() {
			// Held throughout, or the order could damage the directory under a later run.
			m.lifecycle.Lock()
			defer m.lifecycle.Unlock()
			if p := m.latest.Load(); p.running() {
				m.order(p, loss)
				m.kill()
			}
		})
	}
	cutting.Wait()
}
