package rendezvous

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func (w *world) tryArrive(a *pb.ArriveAtBarrier) *pb.Error {
	if a.GetName() == "" {
		a.Name = "sync"
	}
	_, err := w.Apply("team", &pb.RendezvousCommand{Command: &pb.RendezvousCommand_Arrive{Arrive: a}})
	return err
}

func (w *world) arriveOK(a *pb.ArriveAtBarrier) { require.Nil(w.t, w.tryArrive(a)) }

func (w *world) waitAt(name string, round *pb.Token) (*pb.Barrier, string, *pb.Error) {
	result, topic, err := w.Query("team", &pb.RendezvousQuery{Query: &pb.RendezvousQuery_AwaitBarrier{
		AwaitBarrier: &pb.AwaitBarrier{Name: name, Values: true, Round: round},
	}})
	return result.GetBarrier(), topic, err
}

func (w *world) barrier() *pb.Barrier {
	query := &pb.RendezvousQuery_GetBarrier{GetBarrier: &pb.GetBarrier{Name: "sync"}}
	return w.ask(&pb.RendezvousQuery{Query: query}).GetBarrier()
}

func TestBarrierGathersOnceHoweverOftenRanksArrive(t *testing.T) {
	w := newWorld(t, 1, 1, 0)
	pair := &pb.ArriveAtBarrier{Size: 3, Host: "a", Ranks: []uint32{2, 0}, Values: [][]byte{{2}, {0}}}
	w.arriveOK(pair)
	w.arriveOK(pair)
	opened, topic, _ := w.waitAt("sync", nil)
	assert.Nil(t, opened)
	assert.Empty(t, w.woken)

	w.arriveOK(&pb.ArriveAtBarrier{Size: 3, Host: "b", Ranks: []uint32{1}})
	w.arriveOK(pair)
	assert.Equal(t, []string{topic}, w.woken)
	opened, _, _ = w.waitAt("sync", nil)
	assert.Equal(t, [][]byte{{0}, nil, {2}}, opened.GetValues())

	_, err := w.Apply("team",
		&pb.RendezvousCommand{Command: &pb.RendezvousCommand_DeleteBarrier{DeleteBarrier: &pb.DeleteBarrier{Name: "sync"}}})
	require.Nil(t, err)
	assert.Empty(t, w.Freeze())
	assert.Zero(t, w.barriers.cost)
}

func TestBadArrivalsChangeNothing(t *testing.T) {
	w := newWorld(t, 1, 1, 0)
	w.arriveOK(&pb.ArriveAtBarrier{Size: 4, Host: "a", Ranks: []uint32{1}})
	before := w.Freeze()
	for want, a := range map[string]*pb.ArriveAtBarrier{
		`rank 0 on b gives barrier "sync" size 5, but rank 1 on a gave it size 4`: {Size: 5, Host: "b", Ranks: []uint32{0}},

		"from a, and now from b": {Size: 4, Host: "b", Ranks: []uint32{0, 1}},
		"another value":          {Size: 4, Host: "a", Ranks: []uint32{1}, Values: [][]byte{{1}}},
		"the rank is 4":          {Size: 4, Ranks: []uint32{4}},
		"listed twice":           {Size: 4, Ranks: []uint32{2, 2}},
		"arriving ranks is 0":    {Size: 4},
		"1 values for 2 ranks":   {Size: 4, Ranks: []uint32{2, 3}, Values: [][]byte{nil}},
		"over the limit":         {Size: 4, Ranks: []uint32{2}, Values: [][]byte{make([]byte, maxValueBytes+1)}},
		"lease 5 has ended":      {Size: 4, Ranks: []uint32{2}, Lease: 5},
		"round has ended":        {Size: 4, Ranks: []uint32{2}, Round: &pb.Token{Serial: 9}},
	} {
		assert.Contains(t, w.tryArrive(a).GetMessage(), want)
	}
	requireSameRecords(t, before, w.Freeze())
}

func TestBarrierListsExactlyTheAbsent(t *testing.T) {
	w := newWorld(t, 1, 1, 0)
	for rank := range uint32(80) {
		if !slices.Contains([]uint32{4, 23, 40}, rank) {
			lease := w.grant()
			w.arriveOK(&pb.ArriveAtBarrier{Size: 80, Ranks: []uint32{rank}, Lease: lease})
			w.endLease(lease, false) // it gave up waiting
		}
	}
	assert.Equal(t, "ranks 4, 23 and 40 have not arrived", w.barrier().GetSummary())
	assert.Len(t, w.barrier().GetAbsent(), 3)
}

func TestLostLeaseFailsABarrier(t *testing.T) {
	w := newWorld(t, 1, 1, 0)
	lease := w.grant()
	w.arriveOK(&pb.ArriveAtBarrier{Size: 2, Host: "a", Ranks: []uint32{1}, Lease: lease})
	_, topic, _ := w.waitAt("sync", nil)
	w.endLease(lease, true)
	assert.Contains(t, w.woken, topic)
	_, _, err := w.waitAt("sync", nil)
	requireError(t, err, pb.Code_CODE_FENCED, "rank 1 on a was lost")
	requireError(t, w.tryArrive(&pb.ArriveAtBarrier{Size: 2, Ranks: []uint32{0}}), pb.Code_CODE_FENCED,
		"rank 1 on a was lost")
}

func TestRoundsBarrierKnowsItsMembers(t *testing.T) {
	for restarts, want := range []string{"c (ranks 4-5) was lost", "contact was lost with c (ranks 4-5)"} {
		w := newWorld(t, 3, 3, uint32(restarts))
		agents := w.joined("a", "b", "c")
		fence := agents[0].view().GetAssignment().GetFence()
		w.arriveOK(&pb.ArriveAtBarrier{Size: 6, Ranks: []uint32{0, 1, 2}, Round: fence})
		w.pass(2500)
		assert.Equal(t,
			"ranks 3-5 have not arrived (rank 3 on b, last heartbeat 2.5s ago; ranks 4-5 on c, last heartbeat 2.5s ago)",
			w.barrier().GetSummary())

		_, topic, _ := w.waitAt("sync", fence)
		w.endLease(agents[2].Lease, true)
		assert.Contains(t, w.woken, topic)
		_, _, err := w.waitAt("sync", fence)
		requireError(t, err, pb.Code_CODE_FENCED, want)
	}
}

func TestBarriersThatAreOverAreForgottenFirst(t *testing.T) {
	for _, value := range [][]byte{nil, make([]byte, maxValueBytes)} {
		w := newWorld(t, 1, 1, 0)
		w.arriveOK(&pb.ArriveAtBarrier{Size: 2, Ranks: []uint32{0}})
		for i := range keptBarriers {
			w.arriveOK(&pb.ArriveAtBarrier{Name: fmt.Sprint(i), Size: 1, Ranks: []uint32{0}, Values: [][]byte{value}})
		}
		assert.LessOrEqual(t, w.barriers.cost, keptBarrierBytes)
		assert.EqualValues(t, 1, w.barrier().GetArrived())
		_, _, err := w.waitAt("0", nil)
		requireError(t, err, pb.Code_CODE_NOT_FOUND)
	}
}

func TestRepeatedArrivalGoesByItsLatestLease(t *testing.T) {
	w := newWorld(t, 1, 1, 0)
	crashed, returned, partial := w.grant(), w.grant(), w.grant()
	w.arriveOK(&pb.ArriveAtBarrier{Size: 3, Host: "a", Ranks: []uint32{0, 1}, Lease: crashed})
	w.arriveOK(&pb.ArriveAtBarrier{Size: 3, Host: "a", Ranks: []uint32{1, 0}, Lease: returned})
	w.arriveOK(&pb.ArriveAtBarrier{Size: 3, Host: "a", Ranks: []uint32{1}, Lease: partial})
	w.endLease(crashed, true)
	w.endLease(partial, true)
	assert.Empty(t, w.barrier().GetFailure())
	w.endLease(returned, true)
	assert.Equal(t, "rank 0 on a was lost: its lease expired", w.barrier().GetFailure())
	assert.Empty(t, w.barriers.byLease)
}

func TestAbsentRangesAreExact(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 200 {
		w := newWorld(t, 1, 1, 0)
		arrival := &pb.ArriveAtBarrier{Size: 63 + random.Uint32N(3) + 64*random.Uint32N(4)}
		var want, got spans
		for rank, flips, present := uint32(0), 1+random.IntN(100), true; rank < arrival.GetSize(); rank++ {
			if present = present != (random.IntN(flips) == 0); present {
				arrival.Ranks = append(arrival.Ranks, rank)
			} else {
				want = want.add(rank, rank)
			}
		}
		if len(arrival.GetRanks()) == 0 {
			continue
		}
		w.arriveOK(arrival)
		for _, absent := range w.barrier().GetAbsent() {
			got = append(got, [2]uint32{absent.GetFirst(), absent.GetLast()})
		}
		require.Equal(t, want, got)
	}
}

func BenchmarkNameTheAbsent(b *testing.B) {
	w := newWorld(b, 1, 1, 0)
	arrival := &pb.ArriveAtBarrier{Size: 98_304}
	for rank := range arrival.GetSize() - 8 {
		arrival.Ranks = append(arrival.Ranks, rank)
	}
	w.arriveOK(arrival)
	for b.Loop() {
		w.barrier()
	}
}
