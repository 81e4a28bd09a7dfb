package rendezvous

import (
	"container/list"
	"errors"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Freeze returns the table as records, which stay as they are while Apply goes on.
func (t *Table) Freeze() []*logpb.RendezvousRecord {
	var records []*logpb.RendezvousRecord
	add := func(record *logpb.RendezvousRecord) { records = append(records, record) }
	freezeRun := func(r *run) {
		add(&logpb.RendezvousRecord{Record: &logpb.RendezvousRecord_Run{Run: proto.CloneOf(r.RunRecord)}})
		for _, n := range r.sorted() {
			add(&logpb.RendezvousRecord{Record: &logpb.RendezvousRecord_Node{Node: proto.CloneOf(n.NodeRecord)}})
		}
	}
	for e := t.retired.Front(); e != nil; e = e.Next() {
		freezeRun(e.Value.(*run))
	}
	for _, key := range slices.SortedFunc(maps.Keys(t.runs), token.compare) {
		if r := t.runs[key]; r.retired == nil {
			freezeRun(r)
		}
	}
	for _, queue := range []*list.List{&t.barriers.over, &t.barriers.pending} {
		for e := queue.Front(); e != nil; e = e.Next() {
			b := e.Value.(*barrier)
			add(&logpb.RendezvousRecord{Record: &logpb.RendezvousRecord_Barrier{Barrier: proto.CloneOf(b.BarrierRecord)}})
			for _, a := range b.arrivals {
				add(&logpb.RendezvousRecord{Record: &logpb.RendezvousRecord_Arrival{Arrival: a}})
			}
		}
	}
	return records
}

// loading is where the next node or arrival in a snapshot belongs.
type loading struct {
	run     *run
	barrier *barrier
}

var errMisplaced = errors.New("a rendezvous record is of an unknown kind, or does not fit those before it")

// Load adds one of Freeze's records, in their order, to a new table.
func (t *Table) Load(record *logpb.RendezvousRecord) error {
	switch record := record.GetRecord().(type) {
	case *logpb.RendezvousRecord_Run:
		if record.Run.GetRound().GetNodes() <= maxNodes {
			t.loadRun(newRun(proto.CloneOf(record.Run)))
			return nil
		}
	case *logpb.RendezvousRecord_Node:
		return t.loadNode(proto.CloneOf(record.Node))
	case *logpb.RendezvousRecord_Barrier:
		round, size := record.Barrier.GetRound(), record.Barrier.GetSize()
		if 1 <= size && size <= maxBarrierSize && (round == nil || t.checkRunning(round) == nil) {
			t.loading.barrier = t.addBarrier(proto.CloneOf(record.Barrier))
			return nil
		}
	case *logpb.RendezvousRecord_Arrival:
		if t.loading.barrier != nil && t.loading.barrier.fits(record.Arrival) {
			t.addArrival(t.loading.barrier, record.Arrival)
			return nil
		}
	}
	return errMisplaced
}

// fits reports whether a stored arrival has only ranks that the barrier still awaits.
func (b *barrier) fits(a *pb.ArriveAtBarrier) bool {
	ranks, values := a.GetRanks(), a.GetValues()
	return len(ranks) > 0 && (len(values) == 0 || len(values) == len(ranks)) &&
		!slices.ContainsFunc(ranks, func(rank uint32) bool {
			_, arrived := b.places[rank]
			return arrived || rank >= b.Size
		})
}

func (t *Table) loadRun(r *run) {
	t.loading.run = r
	t.addRun(r)
	for _, e := range r.History {
		t.rounds[tokenOf(e.GetFence())] = r
	}
	if r.State == running || r.State == ending {
		t.rounds[tokenOf(r.Round.GetFence())] = r
		r.members = make([]*node, r.Round.GetNodes())
	}
	t.index(r)
}

func (t *Table) loadNode(record *logpb.NodeRecord) error {
	r := t.loading.run
	if r == nil || record.GetOffer() == nil {
		return errMisplaced
	}
	if record.GetStopping() {
		t.keptStores[r.path()] = r
	}
	if n := t.addNode(r, record); n.inRound() {
		if int(n.NodeRank) >= len(r.members) {
			return errMisplaced
		}
		r.members[n.NodeRank] = n
	}
	t.index(r)
	return nil
}
