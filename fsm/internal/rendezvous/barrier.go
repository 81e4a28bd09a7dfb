package rendezvous

import (
	"bytes"
	"cmp"
	"container/list"
	"fmt"
	"maps"
	"slices"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// What a barrier, an arrival and a rank count for against keptBarrierBytes,
// besides their names and values.
const (
	barrierCost = 512
	arrivalCost = 160
	rankCost    = 48
)

type barriers struct {
	byPath  map[string]*barrier
	byLease map[int64]map[*barrier][]int // the arrivals of pending barriers
	// Both are lists of *barrier, oldest first.
	pending, over list.List
	cost          int
}

type barrier struct {
	*logpb.BarrierRecord
	arrivals   []*pb.ArriveAtBarrier // each has only ranks that were new
	places     map[uint32]place      // by rank
	present    map[uint32]uint64     // the same ranks, as a bit each, by rank/64
	valueBytes int
	cost       int
	gathered   *pb.RendezvousResult // once it is open, for all waiters to share
	queue      *list.List
	element    *list.Element
}

// place locates a rank within a barrier's arrivals.
type place struct{ arrival, offset int32 }

func valueAt(a *pb.ArriveAtBarrier, offset int) []byte {
	if len(a.GetValues()) == 0 {
		return nil
	}
	return a.GetValues()[offset]
}

func valueBytes(a *pb.ArriveAtBarrier) (total int) {
	for _, value := range a.GetValues() {
		total += len(value)
	}
	return total
}

func barrierTopic(b *barrier) string { return "barrier/" + string(b.Path) }

func sortBarriers[V any](set map[*barrier]V) []*barrier {
	return slices.SortedFunc(maps.Keys(set), func(a, b *barrier) int { return bytes.Compare(a.Path, b.Path) })
}

func (t *Table) arrive(prefix string, a *pb.ArriveAtBarrier) (*pb.RendezvousResult, *pb.Error) {
	if _, alive := t.host.LeaseRenewedAt(a.GetLease()); a.GetLease() != 0 && !alive {
		return nil, errNoLease(a.GetLease())
	}
	if a.GetRound() != nil {
		if err := t.checkRunning(a.GetRound()); err != nil {
			return nil, err
		}
	}
	path := pathOf(prefix, a.GetName())
	b := t.barriers.byPath[path]
	if b == nil {
		b = t.addBarrier(&logpb.BarrierRecord{Path: []byte(path), Size: a.GetSize(), Round: a.GetRound()})
	}
	// Nothing can be wrong with the arrival that created the barrier.
	fresh, err := b.newRanks(a)
	if err != nil {
		return nil, err
	}
	if len(fresh.GetRanks()) < len(a.GetRanks()) && b.gathered == nil {
		t.moveRepeated(b, a)
	}
	if len(fresh.GetRanks()) > 0 {
		t.addArrival(b, fresh)
		if b.gathered != nil {
			t.host.Wake(barrierTopic(b))
		}
		t.trimBarriers(b)
	}
	return b.count(), nil
}

// moveRepeated moves earlier arrivals to a's lease if a repeats all their ranks. Otherwise the old lease of a caller
// that crashed and came back would fail the barrier.
func (t *Table) moveRepeated(b *barrier, a *pb.ArriveAtBarrier) {
	repeats := map[int]int{}
	for _, rank := range a.GetRanks() {
		at, repeated := b.places[rank]
		if !repeated {
			continue
		}
		index := int(at.arrival)
		earlier := b.arrivals[index]
		if repeats[index]++; repeats[index] == len(earlier.GetRanks()) && earlier.GetLease() != a.GetLease() {
			t.unindexByLease(b, index)
			b.arrivals[index] = &pb.ArriveAtBarrier{Ranks: earlier.GetRanks(), Values: earlier.GetValues(),
				Host: earlier.GetHost(), Lease: a.GetLease()}
			t.indexByLease(b, index)
		}
	}
}

// indexByLease indexes an arrival by its lease. The indices stay sorted, as they are after loading a snapshot.
func (t *Table) indexByLease(b *barrier, index int) {
	lease := b.arrivals[index].GetLease()
	if lease == 0 {
		return
	}
	if t.barriers.byLease[lease] == nil {
		t.barriers.byLease[lease] = map[*barrier][]int{}
	}
	held := t.barriers.byLease[lease]
	at, _ := slices.BinarySearch(held[b], index)
	held[b] = slices.Insert(held[b], at, index)
}

func (t *Table) unindexByLease(b *barrier, index int) {
	lease := b.arrivals[index].GetLease()
	held := t.barriers.byLease[lease]
	if at, found := slices.BinarySearch(held[b], index); found {
		held[b] = slices.Delete(held[b], at, at+1)
	}
	if len(held[b]) == 0 {
		delete(held, b)
	}
	if len(held) == 0 {
		delete(t.barriers.byLease, lease)
	}
}

// newRanks checks an arrival against the earlier ones, and returns what is new in it.
func (b *barrier) newRanks(a *pb.ArriveAtBarrier) (*pb.ArriveAtBarrier, *pb.Error) {
	switch {
	case b.Failure != "":
		return nil, b.failure(a.GetName())
	case a.GetSize() != b.Size:
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT,
			"%s gives barrier %q size %d, but %s gave it size %d; make them agree, or use another name",
			caller(a), a.GetName(), a.GetSize(), caller(b.arrivals[0]), b.Size)
	case tokenOf(a.GetRound()) != tokenOf(b.Round):
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT, "%s and %s came to barrier %q from different rounds; use another name",
			caller(a), caller(b.arrivals[0]), a.GetName())
	}
	fresh := &pb.ArriveAtBarrier{Host: a.GetHost(), Lease: a.GetLease()}
	for i, rank := range a.GetRanks() {
		at, repeated := b.places[rank]
		if !repeated {
			fresh.Ranks = append(fresh.Ranks, rank)
			if len(a.GetValues()) > 0 {
				fresh.Values = append(fresh.Values, a.GetValues()[i])
			}
			continue
		}
		switch earlier := b.arrivals[at.arrival]; {
		case earlier.GetHost() != a.GetHost():
			return nil, pb.Errorf(pb.Code_CODE_CONFLICT,
				"rank %d came to barrier %q from %s, and now from %s; give each caller its own rank",
				rank, a.GetName(), hostOf(earlier), hostOf(a))
		case !bytes.Equal(valueAt(earlier, int(at.offset)), valueAt(a, i)):
			return nil, pb.Errorf(pb.Code_CODE_CONFLICT,
				"rank %d already came to barrier %q with another value; a name serves once", rank, a.GetName())
		}
	}
	if total := b.valueBytes + valueBytes(fresh); total > maxGatherBytes {
		return nil, pb.Errorf(pb.Code_CODE_TOO_LARGE, "barrier %q would gather %d bytes, over the limit of %d", a.GetName(),
			total, maxGatherBytes)
	}
	return fresh, nil
}

func hostOf(a *pb.ArriveAtBarrier) string { return cmp.Or(a.GetHost(), "an unnamed host") }

func caller(a *pb.ArriveAtBarrier) string {
	return fmt.Sprintf("rank %d on %s", a.GetRanks()[0], hostOf(a))
}

func (b *barrier) failure(name string) *pb.Error {
	return pb.Errorf(pb.Code_CODE_FENCED, "barrier %q has failed: %s", name, b.Failure)
}

func (b *barrier) count() *pb.RendezvousResult {
	return &pb.RendezvousResult{Barrier: &pb.Barrier{Size: b.Size, Arrived: uint32(len(b.places)), Failure: b.Failure}}
}

func (b *barrier) enqueue(queue *list.List) {
	if b.queue != nil {
		b.queue.Remove(b.element)
	}
	b.queue, b.element = queue, queue.PushBack(b)
}

func (t *Table) charge(b *barrier, cost int) {
	b.cost += cost
	t.barriers.cost += cost
}

func (t *Table) addBarrier(record *logpb.BarrierRecord) *barrier {
	b := &barrier{BarrierRecord: record, places: map[uint32]place{}, present: map[uint32]uint64{}}
	t.barriers.byPath[string(b.Path)] = b
	if b.Failure == "" {
		b.enqueue(&t.barriers.pending)
	} else {
		b.enqueue(&t.barriers.over)
	}
	if b.Round != nil {
		t.rounds[tokenOf(b.Round)].barriers[b] = struct{}{}
	}
	t.charge(b, barrierCost+len(b.Path))
	return b
}

func (t *Table) addArrival(b *barrier, a *pb.ArriveAtBarrier) {
	index := len(b.arrivals)
	b.arrivals = append(b.arrivals, a)
	for offset, rank := range a.GetRanks() {
		b.places[rank] = place{int32(index), int32(offset)}
		b.present[rank/64] |= 1 << (rank % 64)
	}
	b.valueBytes += valueBytes(a)
	t.charge(b, arrivalCost+len(a.GetHost())+rankCost*len(a.GetRanks())+valueBytes(a))
	if b.Failure == "" {
		t.indexByLease(b, index)
	}
	if len(b.places) == int(b.Size) {
		b.gather()
		t.conclude(b)
	}
}

func (b *barrier) gather() {
	values := make([][]byte, b.Size)
	for _, a := range b.arrivals {
		for offset, rank := range a.GetRanks() {
			values[rank] = valueAt(a, offset)
		}
	}
	b.gathered = b.count()
	b.gathered.Barrier.Values = values
}

// conclude detaches a barrier that has opened or failed from its leases.
func (t *Table) conclude(b *barrier) {
	for _, a := range b.arrivals {
		delete(t.barriers.byLease[a.GetLease()], b)
		if len(t.barriers.byLease[a.GetLease()]) == 0 {
			delete(t.barriers.byLease, a.GetLease())
		}
	}
	b.enqueue(&t.barriers.over)
}

func (t *Table) failBarrier(b *barrier, why string) {
	b.Failure = why
	t.conclude(b)
	t.host.Wake(barrierTopic(b))
}

func (t *Table) forgetBarrier(b *barrier) {
	t.conclude(b)
	b.queue.Remove(b.element)
	delete(t.barriers.byPath, string(b.Path))
	if b.Round != nil {
		delete(t.rounds[tokenOf(b.Round)].barriers, b)
	}
	t.charge(b, -b.cost)
	t.host.Wake(barrierTopic(b))
}

// trimBarriers forgets the oldest barriers, except keep, until the rest are within bounds.
func (t *Table) trimBarriers(keep *barrier) {
	for _, queue := range []*list.List{&t.barriers.over, &t.barriers.pending} {
		for e := queue.Front(); e != nil && (len(t.barriers.byPath) > keptBarriers || t.barriers.cost > keptBarrierBytes); {
			b := e.Value.(*barrier)
			if e = e.Next(); b != keep {
				t.forgetBarrier(b)
			}
		}
	}
}

// failBarriers fails a round's pending barriers.
func (t *Table) failBarriers(r *run, why string) {
	for _, b := range sortBarriers(r.barriers) {
		if b.queue == &t.barriers.pending {
			t.failBarrier(b, why)
		}
	}
}

// releaseArrivals handles the end of a lease. The arrivals of a revoked lease
// still count, or a caller that gave up would be counted absent by those still waiting.
func (t *Table) releaseArrivals(lease int64, expired bool) {
	held := t.barriers.byLease[lease]
	if held == nil {
		return
	}
	delete(t.barriers.byLease, lease)
	for _, b := range sortBarriers(held) {
		if expired {
			t.failBarrier(b, caller(b.arrivals[held[b][0]])+" was lost: its lease expired")
			continue
		}
		for _, i := range held[b] {
			a := b.arrivals[i]
			b.arrivals[i] = &pb.ArriveAtBarrier{Ranks: a.GetRanks(), Values: a.GetValues(), Host: a.GetHost()}
		}
	}
}
