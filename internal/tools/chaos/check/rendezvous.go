package check

import (
	"fmt"
	"slices"
	"time"

	pb "github.com/muster/muster/proto/muster/v1"
)

const minBarriers, minRounds = 3, 3

// Barrier is one barrier, with an arrival for each of its ranks, in order.
type Barrier struct {
	Name     string
	Arrivals []Arrival
}

// Arrival is one rank's call, which had no deadline.
type Arrival struct {
	Client string
	Span
	Err error
	// Value is what the rank contributed, and Gathered is what it received, if its protocol has values.
	Value    string
	Gathered []string
}

// Barriers requires that no rank left a barrier before the last one arrived, that every rank left, and that each
// gathered every rank's value.
func Barriers(barriers []Barrier) error {
	for _, b := range barriers {
		var lastCall time.Duration
		var values []string
		for _, a := range b.Arrivals {
			lastCall = max(lastCall, a.Called)
			values = append(values, a.Value)
		}
		for rank, a := range b.Arrivals {
			switch {
			case a.Err != nil:
				return violation(b.steps(rank), "rank %d did not pass the barrier %q: %v", rank, b.Name, a.Err)
			case a.Returned < lastCall:
				return violation(b.steps(rank), "rank %d left the barrier %q %v before the last rank came",
					rank, b.Name, lastCall-a.Returned)
			case a.Value != "" && !slices.Equal(a.Gathered, values):
				return violation(b.steps(rank), "rank %d gathered %q at the barrier %q, not %q",
					rank, a.Gathered, b.Name, values)
			}
		}
	}
	if len(barriers) < minBarriers {
		return tooFew("barriers opened", len(barriers), minBarriers)
	}
	return nil
}

func (b Barrier) steps(offender int) []Step {
	var steps []Step
	for rank, a := range b.Arrivals {
		steps = append(steps,
			a.describe(a.Client, rank == offender, "rank %d of %d waits at the barrier", rank, len(b.Arrivals)))
	}
	return steps
}

// Seat is one node's assignment in a round, as the node saw it.
type Seat struct {
	Client string
	Node   *pb.NodeRef
	// Ranks is how many the node offered.
	Ranks      uint32
	Assignment *pb.Assignment
	// Span runs from receiving the assignment to learning that the round had ended.
	Span
	// WroteLate says that a write with the round's fence was accepted after that.
	WroteLate bool
}

func (s Seat) step(offending bool) Step {
	a := s.Assignment
	return s.describe(s.Client, offending,
		"node %d is node rank %d of %d in round %d, with ranks %d to %d of %d and fence %s",
		s.Node.GetNode(), a.GetNodeRank(), a.GetNodes(), a.GetRound(),
		a.GetFirstRank(), a.GetFirstRank()+s.Ranks-1, a.GetWorldSize(), a.GetFence().Text())
}

// Rounds requires that no rank of a round had two holders, that its nodes agreed on its size and fence, that no other
// round had that fence, and that the fence stopped writes once the round was over.
func Rounds(seats []Seat) error {
	rounds, fences := map[string][]Seat{}, map[string]Seat{}
	roundOf := func(s Seat) string { return fmt.Sprint(s.Node.GetRun().Text(), " ", s.Assignment.GetRound()) }
	for _, seat := range seats {
		a, round := seat.Assignment, roundOf(seat)
		switch earlier, used := fences[a.GetFence().Text()]; {
		case a.GetNodeRank() >= a.GetNodes() || a.GetFirstRank()+seat.Ranks > a.GetWorldSize():
			return violation([]Step{seat.step(true)}, "a node was given a rank outside round %d", a.GetRound())
		case used && roundOf(earlier) != round:
			return violation([]Step{earlier.step(false), seat.step(true)}, "two rounds had one fence")
		case seat.WroteLate:
			return violation([]Step{seat.step(true)}, "a node wrote with the fence of round %d after that had ended",
				a.GetRound())
		}
		for _, other := range rounds[round] {
			steps := func() []Step { return []Step{other.step(false), seat.step(true)} }
			switch b := other.Assignment; {
			case a.GetFence().Text() != b.GetFence().Text() || a.GetNodes() != b.GetNodes() ||
				a.GetWorldSize() != b.GetWorldSize():
				return violation(steps(), "two nodes disagree on the size or fence of round %d", a.GetRound())
			case a.GetNodeRank() == b.GetNodeRank(),
				a.GetFirstRank() < b.GetFirstRank()+other.Ranks && b.GetFirstRank() < a.GetFirstRank()+seat.Ranks:
				return violation(steps(), "two nodes held one rank in round %d", a.GetRound())
			}
		}
		rounds[round] = append(rounds[round], seat)
		fences[a.GetFence().Text()] = seat
	}
	compared := 0
	for _, round := range rounds {
		if len(round) > 1 {
			compared++
		}
	}
	if compared < minRounds {
		return tooFew("rounds were seen by several nodes", compared, minRounds)
	}
	return nil
}
