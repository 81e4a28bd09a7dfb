package rendezvous

import (
	"fmt"
	"math/bits"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// namedAbsentHosts bounds the hosts in a barrier's summary. Its ranks are all there.
const namedAbsentHosts = 32

func (t *Table) findBarrier(prefix, name string) (*barrier, *pb.Error) {
	b := t.barriers.byPath[pathOf(prefix, name)]
	if b == nil {
		return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND,
			"there is no barrier %q: nobody has arrived, or it was deleted or forgotten", name)
	}
	return b, nil
}

func (t *Table) awaitBarrier(prefix string, q *pb.AwaitBarrier) (*pb.RendezvousResult, string, *pb.Error) {
	if q.GetRound() != nil {
		if err := t.checkRunning(q.GetRound()); err != nil {
			return nil, "", err
		}
	}
	switch b, err := t.findBarrier(prefix, q.GetName()); {
	case err != nil:
		return nil, "", err
	case b.Failure != "":
		return nil, "", b.failure(q.GetName())
	case b.gathered == nil:
		return nil, barrierTopic(b), nil
	case q.GetValues():
		return b.gathered, "", nil
	default:
		return b.count(), "", nil
	}
}

func (t *Table) getBarrier(prefix string, q *pb.GetBarrier) (*pb.RendezvousResult, *pb.Error) {
	b, err := t.findBarrier(prefix, q.GetName())
	if err != nil {
		return nil, err
	}
	result := b.count()
	result.Barrier.Absent = t.absent(b)
	result.Barrier.Summary = summarizeAbsent(result.GetBarrier().GetAbsent())
	return result, nil
}

// absent works by ranges and not by ranks, since every waiter asks when its time is up.
func (t *Table) absent(b *barrier) []*pb.AbsentRanks {
	var absent []*pb.AbsentRanks
	for rank := b.seek(0, false); rank < b.Size; rank = b.seek(rank, false) {
		for end := b.seek(rank, true); rank < end; {
			n, last := t.nodeOf(b, rank)
			ranks := &pb.AbsentRanks{First: rank, Last: min(last, end-1)}
			if n != nil {
				ranks.Host, ranks.SilentMs, ranks.Lost = n.Offer.GetHost(), t.silence(n), !n.alive()
			}
			absent = append(absent, ranks)
			rank = ranks.GetLast() + 1
		}
	}
	return absent
}

// seek returns the first rank, from this one on, that has arrived or has not. If
// there is none, it returns the size.
func (b *barrier) seek(rank uint32, arrived bool) uint32 {
	for ; rank < b.Size; rank += 64 - rank%64 {
		word := b.present[rank/64]
		if !arrived {
			word = ^word
		}
		if word >>= rank % 64; word != 0 {
			return min(rank+uint32(bits.TrailingZeros64(word)), b.Size)
		}
	}
	return b.Size
}

// nodeOf returns the member behind one of a barrier's ranks, if that can be known,
// and the last rank for which the answer is the same.
func (t *Table) nodeOf(b *barrier, rank uint32) (_ *node, last uint32) {
	if b.Round != nil {
		switch r := t.rounds[tokenOf(b.Round)]; b.Size {
		case r.Round.GetWorldSize():
			n := r.memberOf(rank)
			return n, n.lastRank()
		case r.Round.GetNodes():
			return r.members[rank], rank
		}
	}
	return nil, b.Size - 1
}

func summarizeAbsent(absent []*pb.AbsentRanks) string {
	if len(absent) == 0 {
		return ""
	}
	var ranks spans
	var hosts []string
	for i, a := range absent {
		ranks = ranks.add(a.GetFirst(), a.GetLast())
		switch {
		case a.GetHost() == "":
		case i < namedAbsentHosts:
			hosts = append(hosts, fmt.Sprintf("%s on %s, %s",
				spans{{a.GetFirst(), a.GetLast()}}.of("rank"), a.GetHost(), describeHeartbeat(a.GetSilentMs(), a.GetLost())))
		case i == namedAbsentHosts:
			hosts = append(hosts, "and more")
		}
	}
	summary := ranks.of("rank") + " have not arrived"
	if ranks.single() {
		summary = ranks.of("rank") + " has not arrived"
	}
	if len(hosts) > 0 {
		summary += " (" + strings.Join(hosts, "; ") + ")"
	}
	return summary
}
