package rendezvous

import (
	"cmp"
	"fmt"
	"slices"

	pb "github.com/muster/muster/proto/muster/v1"
)

func multiple(s *pb.RunSettings) uint32 { return max(s.GetNodeMultiple(), 1) }

// roundDown is the size of the largest round that so many nodes could make.
func roundDown(s *pb.RunSettings, nodes uint32) uint32 {
	return min(nodes, s.GetMaxNodes()) / multiple(s) * multiple(s)
}

func (r *run) sizeWith(nodes int) uint32 { return roundDown(r.Settings, uint32(nodes)) }

func (r *run) minSize() uint32 {
	m := multiple(r.Settings)
	return (r.Settings.GetMinNodes() + m - 1) / m * m
}

func (t *Table) advanceForming(r *run) {
	// A node often dies just after its ranks, and waiting for its lease to expire would take too long.
	if r.RollCallMs != nil && t.host.Now() >= r.GetRollCallMs() {
		r.RollCallMs = nil
		for _, n := range r.nodes {
			n.change(func() { n.Expected = n.Expected && n.Confirmed })
		}
	}
	size := r.sizeWith(r.count.ready)
	timedOut := t.host.Now() >= r.joinDeadline()
	switch {
	case r.count.alive == 0:
		r.Outcome = "every node left or was lost"
		r.Revivable = true
		t.enter(r, abandoned)
	case r.sizeWith(r.count.ready+r.count.reserves) < r.minSize():
		r.CountdownMs = nil
		if timedOut {
			r.Outcome = fmt.Sprintf("no round formed within %s: %s", duration(r.Settings.GetJoinTimeoutMs()), t.awaited(r))
			t.enter(r, failed)
		}
	case size >= r.TargetNodes && !r.regrouping(),
		t.countDown(r, r.Settings.GetLastCallMs()-r.WaitedMs) && t.host.Now() >= r.formsAt(),
		timedOut:
		t.form(r, max(size, r.minSize()))
	}
}

// regrouping reports whether a node that would be in the next round has yet to join again.
// A round formed without it would give its rank to a spare, or end at once to grow.
func (r *run) regrouping() bool {
	return r.count.returning > 0 || r.sizeWith(r.count.ready+r.count.expected) > r.sizeWith(r.count.ready)
}

// formsAt is when a run that has enough nodes stops waiting for more.
func (r *run) formsAt() int64 {
	if r.regrouping() {
		return max(r.GetCountdownMs(), r.RegroupUntilMs)
	}
	return r.GetCountdownMs()
}

func (t *Table) form(r *run, size uint32) {
	t.closeKeptStore(t.keptStores[r.path()])
	r.members = r.assignRanks(r.choose(size))
	fence := t.host.NewToken()
	number := r.Round.GetRound() + 1
	var worldSize uint32
	for _, n := range r.nodes {
		// A spare that has yet to join again is still expected.
		n.change(func() { n.Answered, n.Expected = false, n.Expected && !n.inLastRound() })
	}
	for rank, n := range r.members {
		n.change(func() { n.Role, n.Round, n.NodeRank, n.FirstRank = member, number, uint32(rank), worldSize })
		worldSize += n.Offer.GetRanks()
	}
	r.Round = &pb.Assignment{
		Round:          number,
		Fence:          fence,
		Namespace:      fmt.Sprintf("%s/round-%d-%d", pathOf("", r.Id), number, fence.GetSerial()),
		Nodes:          size,
		WorldSize:      worldSize,
		MasterAddress:  r.members[0].Offer.GetAddress(),
		MasterPort:     r.members[0].Offer.GetPort(),
		Restarts:       r.Restarts,
		OutlastsLeases: r.outlastsLeases(),
	}
	t.rounds[tokenOf(fence)] = r
	t.enter(r, running)
}

// choose picks a round's nodes: the last round's before spares, and reserves last.
func (r *run) choose(size uint32) []*node {
	candidates := make([]*node, 0, r.count.ready+r.count.reserves)
	for _, n := range r.nodes {
		if n.Role == waiting || n.reserve() {
			candidates = append(candidates, n)
		}
	}
	if len(candidates) > int(size) {
		slices.SortFunc(candidates, func(a, b *node) int {
			return cmp.Or(first(!a.reserve(), !b.reserve()), first(a.inLastRound(), b.inLastRound()), inRankOrder(a, b))
		})
	}
	return candidates[:size]
}

// assignRanks gives the chosen nodes their ranks. If the size has not changed, the last
// round's nodes keep theirs and the others fill the gaps.
func (r *run) assignRanks(chosen []*node) []*node {
	slices.SortFunc(chosen, inRankOrder)
	members := make([]*node, len(chosen))
	if len(chosen) == int(r.Round.GetNodes()) {
		chosen = slices.DeleteFunc(chosen, func(n *node) bool {
			if n.inLastRound() {
				members[n.NodeRank] = n
			}
			return n.inLastRound()
		})
	}
	// Nodes get the ranks that they asked for if all of them can. Otherwise only their order is kept.
	if !slices.ContainsFunc(chosen, func(n *node) bool {
		rank := n.Offer.GetNodeRank()
		return n.Offer.NodeRank != nil && (int(rank) >= len(members) || members[rank] != nil)
	}) {
		for len(chosen) > 0 && chosen[0].Offer.NodeRank != nil {
			members[chosen[0].Offer.GetNodeRank()], chosen = chosen[0], chosen[1:]
		}
	}
	for rank := range members {
		if members[rank] == nil {
			members[rank], chosen = chosen[0], chosen[1:]
		}
	}
	return members
}

// first sorts true before false.
func first(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return +1
}
