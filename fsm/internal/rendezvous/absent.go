package rendezvous

import (
	"fmt"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// namedAbsentees bounds the hosts in a barrier's summary. Its ranks are all there.
const namedAbsentees = 32

func (t *Table) findBarrier(prefix, name string) (*barrier, *pb.Error) {
	b := t.barriers.byPath[pathOf(prefix, name)]
	if b == nil {
		return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND, "there is no barrier %q: nobody has arrived, or it was deleted or forgotten", name)
	}
	return b, nil
}

func (t *Table) awaitBarrier(prefix string, q *pb.AwaitBarrier) (*pb.RendezvousResult, string, *pb.Error) {
	if q.GetRound() != nil {
		if err := t.CheckFence(q.GetRound()); err != nil {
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

func (t *Table) absent(b *barrier) []*pb.AbsentRanks {
	var absent []*pb.AbsentRanks
	var previous *node
	for rank := range b.Size {
		if _, arrived := b.places[rank]; arrived {
			continue
		}
		n := t.nodeOf(b, rank)
		if last := len(absent) - 1; last >= 0 && absent[last].GetLast()+1 == rank && n == previous {
			absent[last].Last = rank
			continue
		}
		ranks := &pb.AbsentRanks{First: rank, Last: rank}
		if n != nil {
			ranks.Host, ranks.SilentMs, ranks.Lost = n.Offer.GetHost(), t.silence(n), !n.alive()
		}
		absent, previous = append(absent, ranks), n
	}
	return absent
}

// nodeOf returns the member behind one of a barrier's ranks, if that can be known.
func (t *Table) nodeOf(b *barrier, rank uint32) *node {
	if b.Round == nil {
		return nil
	}
	switch r := t.rounds[tokenOf(b.Round)]; b.Size {
	case r.Round.GetWorldSize():
		return r.seatOf(rank)
	case r.Round.GetNodes():
		return r.seats[rank]
	}
	return nil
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
		case i < namedAbsentees:
			hosts = append(hosts, fmt.Sprintf("%s on %s, %s",
				spans{{a.GetFirst(), a.GetLast()}}.of("rank"), a.GetHost(), describeHeartbeat(a.GetSilentMs(), a.GetLost())))
		case i == namedAbsentees:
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
