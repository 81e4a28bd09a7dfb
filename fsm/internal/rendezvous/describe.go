package rendezvous

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

func describe(offer *pb.NodeOffer) string {
	if offer.GetAddress() == "" || offer.GetAddress() == offer.GetHost() {
		return offer.GetHost()
	}
	return fmt.Sprintf("%s at %s", offer.GetHost(), offer.GetAddress())
}

// label names a node, with its ranks if it is in a round.
func (n *node) label() string {
	if !n.inRound() {
		return n.Offer.GetHost()
	}
	return fmt.Sprintf("%s (%s)", n.Offer.GetHost(), spans{{n.FirstRank, n.lastRank()}}.of("rank"))
}

func (r *run) nameMembers(match func(*node) bool) string {
	return nameNodes(r.members, match, (*node).label)
}

// nameNodes names the first few nodes that match, and counts the rest.
func nameNodes(nodes []*node, match func(*node) bool, name func(*node) string) string {
	var names []string
	total := 0
	for _, n := range nodes {
		if match(n) {
			if total++; total <= namedNodes {
				names = append(names, name(n))
			}
		}
	}
	if total > namedNodes {
		names = append(names, fmt.Sprint(total-namedNodes, " more"))
	}
	return enumerate(names)
}

// enumerate joins items as in "a, b and c".
func enumerate(items []string) string {
	if len(items) < 2 {
		return strings.Join(items, "")
	}
	return strings.Join(items[:len(items)-1], ", ") + " and " + items[len(items)-1]
}

// spans is an ascending series of numbers, as ranges with both ends included.
type spans [][2]uint32

func (s spans) add(first, last uint32) spans {
	if len(s) > 0 && s[len(s)-1][1]+1 == first {
		s[len(s)-1][1] = last
		return s
	}
	return append(s, [2]uint32{first, last})
}

func (s spans) single() bool { return len(s) == 1 && s[0][0] == s[0][1] }

// of writes the series as in "ranks 4, 23 and 40-47".
func (s spans) of(noun string) string {
	items := make([]string, len(s))
	for i, span := range s {
		if items[i] = fmt.Sprint(span[0]); span[1] != span[0] {
			items[i] += fmt.Sprint("-", span[1])
		}
	}
	if !s.single() {
		noun += "s"
	}
	return noun + " " + enumerate(items)
}

func duration(millis int64) string {
	return strconv.FormatFloat(float64(millis/100)/10, 'f', -1, 64) + "s"
}

// silence is the time since a node's last heartbeat; zero once it is lost.
func (t *Table) silence(n *node) int64 {
	if renewed, alive := t.host.LeaseRenewedAt(n.Lease); alive {
		return t.host.Now() - renewed
	}
	return 0
}

func (t *Table) heartbeat(n *node) string { return describeHeartbeat(t.silence(n), !n.alive()) }

func describeHeartbeat(silentMillis int64, lost bool) string {
	if lost {
		return "its lease has ended"
	}
	return "last heartbeat " + duration(silentMillis) + " ago"
}

func summarize(e *pb.RoundEnding) string {
	var summary string
	switch e.GetCause() {
	case pb.RoundEnding_CAUSE_SUCCEEDED:
		summary = "every rank succeeded"
	case pb.RoundEnding_CAUSE_RESTORED:
		summary = restoredText
	case pb.RoundEnding_CAUSE_GROWTH:
		summary = "more nodes arrived"
	case pb.RoundEnding_CAUSE_NODE_LEFT:
		summary = e.GetNode() + " left"
	case pb.RoundEnding_CAUSE_NODE_LOST:
		summary = "contact was lost with " + e.GetNode()
	case pb.RoundEnding_CAUSE_RANK_FAILED, pb.RoundEnding_CAUSE_RANK_STALLED:
		summary = enumerate(describeCauses(e.GetFailures()))
	}
	if e.GetSilent() != "" {
		summary = fmt.Sprintf("%s stopped answering, and %s", e.GetSilent(), summary)
	}
	return summary
}

// stallMicros is how close together ranks must stall to share the blame.
const stallMicros = 100_000

// describeCauses describes the first failure, and the stalls that cannot be told from it.
func describeCauses(failures []*pb.RankFailure) []string {
	var items []string
	for i, f := range failures {
		lead := failures[0]
		together := frozen(f) || f.GetKind() == pb.RankFailure_KIND_STALLED && lead.GetKind() == f.GetKind() &&
			f.GetAtUnixMicros()-lead.GetAtUnixMicros() <= stallMicros
		if i > 0 && !together {
			break
		}
		items = append(items, fmt.Sprintf("rank %d on %s %s", f.GetRank(), f.GetHost(), f.GetWhat()))
	}
	return items
}

// awaited says who a forming run has, and all that it knows of who is missing.
func (t *Table) awaited(r *run) string {
	nodes := r.sorted()
	slices.SortFunc(nodes, inRankOrder)
	in := func(role pb.NodeRole) func(*node) bool { return func(n *node) bool { return n.Role == role } }

	parts := []string{fmt.Sprintf("%d of at least %d nodes joined", r.count.ready, r.minSize())}
	if r.count.ready > 0 {
		parts[0] += " (" + nameNodes(nodes, in(waiting), (*node).label) + ")"
	}
	if len(r.claims) > 0 && len(r.claims) == r.count.ready+r.count.reserves {
		var unclaimed spans
		for rank := range r.Settings.GetMaxNodes() {
			if r.claims[rank] == nil {
				unclaimed = unclaimed.add(rank, rank)
			}
		}
		if len(unclaimed) > 0 {
			parts = append(parts, "absent: "+unclaimed.of("node rank"))
		}
	}
	withHeartbeat := func(n *node) string { return n.label() + " (" + t.heartbeat(n) + ")" }
	if names := nameNodes(nodes, in(away), withHeartbeat); names != "" {
		parts = append(parts, "not back yet: "+names)
	}
	withReason := func(n *node) string { return n.label() + " (" + n.reason() + ")" }
	if names := nameNodes(nodes, in(sittingOut), withReason); names != "" {
		parts = append(parts, "sitting out: "+names)
	}
	if e := r.lastEnding(); e != nil {
		parts = append(parts, fmt.Sprintf("round %d ended because %s", e.GetRound(), e.GetSummary()))
	}
	return strings.Join(parts, "; ")
}
