package check

import (
	"errors"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

// counted is a counter that went soundly to minAdds, and was then told these sums.
func counted(unknown, final int64, sums ...int64) []Counter {
	final += minAdds
	c := Counter{Unknown: unknown, Final: &final}
	for sum := range int64(minAdds) {
		c.Adds = append(c.Adds, Add{Sum: sum + 1})
	}
	for _, sum := range sums {
		c.Adds = append(c.Adds, Add{Sum: minAdds + sum})
	}
	return []Counter{c}
}

func TestCounters(t *testing.T) {
	require.NoError(t, Counters(counted(0, 2, 2, 1)))
	require.NoError(t, Counters(counted(2, 3, 1, 3)), "one unknown add landed, and one did not")
	requireViolation(t, Counters(counted(0, 2, 1, 1)), "one was lost")
	requireViolation(t, Counters(counted(0, 1, 1, 2)), "adds were lost")
	requireViolation(t, Counters(counted(1, 4, 1, 4)), "counted twice")
	requireViolation(t, Counters(counted(0, 2, 1)), "counted twice")
	require.ErrorIs(t, Counters([]Counter{{Final: new(int64)}}), ErrInconclusive)
	require.ErrorIs(t, Counters([]Counter{{Adds: counted(0, 0)[0].Adds}}), ErrInconclusive)
	require.ErrorIs(t, Counters(nil), ErrInconclusive)
}

// every returns n instant calls, from a time on.
func every(from, pause time.Duration, n int) (spans []Span) {
	for at := from; len(spans) < n; at += pause {
		spans = append(spans, Span{at, at})
	}
	return spans
}

func TestLeasesLast(t *testing.T) {
	const s = time.Second
	kept := Lease{TTL: 5 * s, Kept: true, Renewals: every(0, s, 5)}
	// The renewal took effect somewhere in a slow call, so only its start bounds the lease.
	dropped := func(gone Span) Lease { return Lease{TTL: 5 * s, Renewals: []Span{{s, 4 * s}}, Gone: &gone} }
	require.NoError(t, LeasesLast([]Lease{kept, dropped(Span{5 * s, 6 * s})}))
	requireViolation(t, LeasesLast([]Lease{kept, dropped(Span{5 * s, 5 * s})}), "gone 4s after")
	require.ErrorIs(t, LeasesLast([]Lease{dropped(Span{6 * s, 6 * s})}), ErrInconclusive)

	kept.Gone = &Span{5 * s, time.Minute}
	requireViolation(t, LeasesLast([]Lease{kept}), "while its holder kept renewing")
	kept.Stalled = true
	require.ErrorIs(t, LeasesLast([]Lease{kept}), ErrInconclusive)
}

func TestLeasesEnd(t *testing.T) {
	seen := func(pause time.Duration, times int) []Lease {
		return []Lease{{TTL: 2 * time.Second, Untouched: true, Renewals: []Span{{}}, Sightings: every(pause, pause, times), Gone: &Span{}}}
	}
	require.NoError(t, LeasesEnd(seen(100*time.Millisecond, 70)))
	requireViolation(t, LeasesEnd(seen(100*time.Millisecond, 72)), "alive after 7.1s")
	require.NoError(t, LeasesEnd(seen(time.Minute, 20)), "an outage is no service")
	require.ErrorIs(t, LeasesEnd(nil), ErrInconclusive)

	const pause = 100 * time.Millisecond
	dropped := func(times int) []Lease {
		return append(seen(pause, 1), Lease{TTL: 2 * time.Second, Renewals: every(0, time.Second, 2), Sightings: every(time.Second+pause, pause, times)})
	}
	require.NoError(t, LeasesEnd(dropped(140)))
	requireViolation(t, LeasesEnd(dropped(142)), "had dropped was alive after 14.1s")
}

func TestBarriers(t *testing.T) {
	both := []string{"a", "b"}
	with := func(first Arrival) []Barrier {
		b := Barrier{Arrivals: []Arrival{first, {Span: Span{5, 6}, Value: "b", Gathered: both}}}
		return []Barrier{b, b, b}
	}
	sound := with(Arrival{Span: Span{1, 5}, Value: "a", Gathered: both})
	require.NoError(t, Barriers(sound))
	require.ErrorIs(t, Barriers(sound[:1]), ErrInconclusive)
	requireViolation(t, Barriers(with(Arrival{Span: Span{1, 4}, Value: "a", Gathered: both})), "before the last rank came")
	requireViolation(t, Barriers(with(Arrival{Span: Span{1, 5}, Value: "a", Gathered: both[:1]})), "gathered")
	requireViolation(t, Barriers(with(Arrival{Span: Span{1, 5}, Err: errors.New("no")})), "did not pass")
}

func TestRounds(t *testing.T) {
	// with returns three rounds of two nodes, after a change to the very last seat.
	with := func(change func(*pb.Assignment)) (seats []Seat) {
		for i := range uint32(6) {
			round := uint64(i / 2)
			seats = append(seats, Seat{Ranks: 2, Assignment: &pb.Assignment{
				Round: round, Fence: &pb.Token{Serial: round}, Nodes: 2, WorldSize: 4, NodeRank: i % 2, FirstRank: i % 2 * 2,
			}})
		}
		change(seats[5].Assignment)
		return seats
	}
	sound := with(func(*pb.Assignment) {})
	require.NoError(t, Rounds(sound))
	require.ErrorIs(t, Rounds(sound[:5]), ErrInconclusive)
	requireViolation(t, Rounds(with(func(a *pb.Assignment) { a.NodeRank = 0 })), "two nodes held one rank")
	requireViolation(t, Rounds(with(func(a *pb.Assignment) { a.FirstRank = 1 })), "two nodes held one rank")
	requireViolation(t, Rounds(with(func(a *pb.Assignment) { a.FirstRank = 3 })), "outside")
	requireViolation(t, Rounds(with(func(a *pb.Assignment) { a.WorldSize = 5 })), "disagree")
	requireViolation(t, Rounds(with(func(a *pb.Assignment) { a.Fence.Serial = 0 })), "two rounds had one fence")
}

func TestTheWorstFindingDecides(t *testing.T) {
	pass, open, fail := Judge("", nil, ""), Judge("", tooFew("", 0, 1), ""), Judge("", errors.New("no"), "")
	assert.Equal(t, Pass, Worst([]Finding{pass}))
	assert.Equal(t, Inconclusive, Worst([]Finding{pass, open}))
	assert.Equal(t, Fail, Worst([]Finding{pass, fail, open}))
	assert.Equal(t, Inconclusive, Worst(nil))
}

func TestWaits(t *testing.T) {
	// Each key is set at 1s.
	waits := func(called, returned time.Duration, reads ...Span) []Wait {
		wait := Wait{Span: Span{called, returned}, Set: Span{time.Second, time.Second}, Reads: reads}
		return slices.Repeat([]Wait{wait}, minWakeUps)
	}
	require.NoError(t, Waits(waits(0, time.Second)))
	require.ErrorIs(t, Waits(waits(time.Second, time.Second)), ErrInconclusive, "none needed a wake-up")
	requireViolation(t, Waits(waits(0, time.Second/2)), "before its key was set")

	var reads []Span
	for at := time.Second; at < 2*time.Second+maxWakeDelay; at += MaxServedStep {
		reads = append(reads, Span{at, at})
	}
	requireViolation(t, Waits(waits(0, time.Minute, reads...)), "a wake-up was lost")
	require.NoError(t, Waits(waits(0, time.Minute, reads[len(reads)-1])), "an outage is no service")
}
