package rendezvous

import (
	"slices"

	pb "github.com/muster/muster/proto/muster/v1"
)

// A round's store is its keys and its fence. Ranks that save their work when they are stopped need it, so it can
// outlive the round. It is closed when the next round forms, so at most one fence of a run id is valid.

// storeOpen reports whether the run's latest round still has its store.
func (r *run) storeOpen() bool { return r.State == running || r.count.stopping > 0 }

// keepOrCloseStore closes the store of a round that has just ended, unless a live member asked to keep it.
func (t *Table) keepOrCloseStore(r *run) {
	for _, n := range r.members {
		if n.KeepStore && n.Role == member && n.alive() {
			n.change(func() { n.Stopping = true })
			t.keptStores[r.path()] = r
		}
	}
	if !r.storeOpen() {
		t.closeStore(r)
	}
}

// awaitSavingRanks restarts the next round's timeouts, because a node says that its ranks are still in their grace
// period. The node repeats that for as long as it is true, so a launcher that hangs delays nobody.
func (t *Table) awaitSavingRanks(n *node) {
	if r := n.run; n.Stopping && r.State == forming {
		r.StateSinceMs = t.host.Now()
		r.RegroupUntilMs = max(r.RegroupUntilMs, t.host.Now()+regroupMillis)
	}
}

// ranksGone closes the store that was kept for a node, unless it is kept for others too.
func (t *Table) ranksGone(n *node) {
	if !n.Stopping {
		return
	}
	if n.Leaving && n.run.count.leaving == 1 {
		t.announce(n.run)
	}
	if n.change(func() { n.Stopping, n.Leaving = false, false }); !n.run.storeOpen() {
		t.closeStore(n.run)
	}
}

// closeKeptStore closes a run's store even though nodes are still stopping their ranks. r may be nil.
func (t *Table) closeKeptStore(r *run) {
	if r == nil || r.count.stopping == 0 {
		return
	}
	for _, n := range r.nodes { // map order does not matter, since only the last calls affect the run
		t.ranksGone(n)
	}
}

func (t *Table) closeStore(r *run) {
	delete(t.keptStores, r.path())
	t.host.Wake(FenceTopic(r.Round.GetFence()))
	t.host.DeletePrefix(r.roundPrefix())
}

// awaitsLostMembers reports whether a running round whose unfinished members are all lost waits for them. With no
// member left, a node that is waiting is treated as a relaunch, which needs the run id.
func (r *run) awaitsLostMembers() bool {
	return r.count.members > 0 ||
		r.count.alive == 0 && slices.ContainsFunc(r.members, func(n *node) bool { return n.KeepStore })
}

// checkRunning is CheckFence for barriers, which end with their round.
func (t *Table) checkRunning(fence *pb.Token) *pb.Error {
	if err := t.CheckFence(fence); err != nil || t.rounds[tokenOf(fence)].State == running {
		return err
	}
	return t.errEnded(fence)
}
