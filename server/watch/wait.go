package watch

import (
	"cmp"
	"container/list"
	"context"
	"slices"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

type waiter struct {
	wait   *pb.Wait
	began  time.Time
	signal wake.Signal
	// missing has the waiter's place in the queue for each stored key not yet seen.
	missing  map[string]*list.Element
	seen     map[string]*fsm.Version
	sawQueue bool
}

// keyWaits is the queue of waiters for one key, oldest first.
type keyWaits struct {
	queue list.List
	// weakest asks no more than any wait in the queue, so that the thousands of adds
	// to a barrier's counter need not each visit thousands of waiters.
	weakest *pb.Wait
	reoffer *time.Timer
}

func (k *keyWaits) consider(wait *pb.Wait) {
	if k.weakest == nil || wait.AtLeast == nil ||
		(k.weakest.AtLeast != nil && wait.GetAtLeast() < k.weakest.GetAtLeast()) {
		k.weakest = wait
	}
}

// Wait answers a request whose body is a Wait. If it has to park, it first calls
// parked, which must not block, with the revision from which it could resume.
// It returns neither response nor error if ctx ends first.
func (h *Hub) Wait(
	ctx context.Context, req *pb.Request, guard fsm.Guard, parked func(revision int64),
) (*pb.Response, *pb.Error) {
	scope, wait := keyrange.ScopeOf(req.GetPrefix()), req.GetWait()
	w := &waiter{wait: wait, began: time.Now(), signal: wake.NewSignal(), missing: map[string]*list.Element{}}
	if wait.GetReturnValues() {
		w.seen = map[string]*fsm.Version{}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if err := cmp.Or(guard.Check(), h.machine.CheckFence(req.GetFence())); err != nil {
		return nil, err
	}
	if err := h.machine.CheckResume(wait); err != nil {
		return nil, err
	}
	for _, key := range wait.GetKeys() {
		h.register(w, scope.Key(key))
	}
	defer func() {
		for key := range w.missing {
			h.unregister(w, key)
		}
	}()

	since, restores := cmp.Or(wait.GetSinceRevision(), h.history.Revision), h.restores
	if len(w.missing) > 0 {
		if err := h.admitWait(); err != nil {
			return nil, err
		}
		parked(since)
	}
	for len(w.missing) > 0 {
		if h.park(ctx, w.signal, req.GetFence()); ctx.Err() != nil {
			return nil, nil
		}
		if h.restores != restores {
			restores = h.restores
			h.recheck(w, since)
		}
		if err := cmp.Or(guard.Check(), h.machine.CheckFence(req.GetFence())); err != nil {
			return nil, err
		}
	}
	result, err := w.result(scope, request.MaxReplyBytes(h.Limits.Memory.Bytes()))
	if err != nil {
		return nil, err
	}
	return &pb.Response{Revision: h.machine.History().Revision, Wait: result}, nil
}

func (h *Hub) register(w *waiter, key string) {
	if w.missing[key] != nil {
		return
	}
	if version, ok := h.machine.Seen(key, w.wait); ok {
		w.note(key, version)
		return
	}
	waits := h.waits[key]
	if waits == nil {
		waits = &keyWaits{}
		h.waits[key] = waits
	}
	waits.consider(w.wait)
	w.missing[key] = waits.queue.PushBack(w)
}

func (h *Hub) unregister(w *waiter, key string) {
	waits := h.waits[key]
	if waits.queue.Remove(w.missing[key]); waits.queue.Len() == 0 {
		delete(h.waits, key)
	}
	delete(w.missing, key)
}

// recheck finds what a snapshot has skipped over.
func (h *Hub) recheck(w *waiter, since int64) {
	resumed := &pb.Wait{Queues: w.wait.GetQueues(), AtLeast: w.wait.AtLeast, SinceRevision: since}
	for key := range w.missing {
		if version, ok := h.machine.Seen(key, resumed); ok {
			h.satisfy(w, key, version)
		}
	}
}

func (h *Hub) satisfy(w *waiter, key string, version *fsm.Version) {
	h.unregister(w, key)
	w.note(key, version)
	if len(w.missing) == 0 {
		w.signal.Raise()
	}
}

// note records that a key was seen. A queue has no version.
func (w *waiter) note(key string, version *fsm.Version) {
	w.sawQueue = w.sawQueue || version == nil
	if w.seen != nil {
		w.seen[key] = version
	}
}

func (h *Hub) keyWritten(version *fsm.Version) {
	waits := h.waits[version.Key()]
	if waits == nil || !fsm.Satisfies(version, waits.weakest) {
		return
	}
	waits.weakest = nil
	for place := waits.queue.Front(); place != nil; {
		w := place.Value.(*waiter)
		place = place.Next()
		if fsm.Satisfies(version, w.wait) {
			h.satisfy(w, version.Key(), version)
		} else {
			waits.consider(w.wait)
		}
	}
}

func (h *Hub) itemPushed(queue string) {
	waits := h.waits[queue]
	if waits == nil {
		return
	}
	for place := waits.queue.Front(); place != nil; place = place.Next() {
		if w := place.Value.(*waiter); w.wait.GetQueues() {
			h.satisfy(w, queue, nil)
			h.offerAgainLater(queue, waits)
			return
		}
	}
}

// unclaimedLimit is how long a woken waiter has to pop. It may have gone, or
// never have meant to, and the next in line must not sleep beside an item.
const unclaimedLimit = time.Second

func (h *Hub) offerAgainLater(queue string, waits *keyWaits) {
	switch {
	case waits.queue.Len() == 0:
	case waits.reoffer != nil:
		waits.reoffer.Reset(unclaimedLimit)
	default:
		waits.reoffer = time.AfterFunc(unclaimedLimit, func() {
			h.mu.Lock()
			defer h.mu.Unlock()
			if _, unclaimed := h.machine.Seen(queue, &pb.Wait{Queues: true}); unclaimed {
				h.itemPushed(queue)
			}
		})
	}
}

func (w *waiter) result(scope keyrange.Scope, maxBytes int64) (*pb.WaitResult, *pb.Error) {
	result := &pb.WaitResult{SawQueue: w.sawQueue}
	if w.seen == nil {
		return result, nil
	}
	var size int64
	for _, key := range w.wait.GetKeys() {
		kv := &pb.KeyValue{}
		if version := w.seen[scope.Key(key)]; version != nil {
			kv = version.KeyValue(scope)
		}
		if size += int64(kv.SizeVT()); size > maxBytes {
			return nil, request.ReplyTooLarge(maxBytes)
		}
		result.Kvs = append(result.Kvs, kv)
	}
	return result, nil
}

// Blocked lists the waits that are parked on keys below a prefix.
func (h *Hub) Blocked(prefix []byte, limit uint32) *pb.WaitList {
	scope := keyrange.ScopeOf(prefix)
	visible, found := scope.All(), &pb.WaitList{}
	h.mu.Lock()
	for key, waits := range h.waits {
		if !visible.Contains(key) {
			continue
		}
		relative := scope.Relative(key)
		for place := waits.queue.Front(); place != nil; place = place.Next() {
			w := place.Value.(*waiter)
			found.Blocked = append(found.Blocked, &pb.WaitList_Blocked{
				Key: relative, Waiter: w.wait.GetWaiter(), BlockedMs: time.Since(w.began).Milliseconds(),
			})
		}
	}
	h.mu.Unlock()
	found.Total = int64(len(found.GetBlocked()))
	return MergeBlocked(limit, found)
}

// MergeBlocked keeps the longest waits of several lists.
func MergeBlocked(limit uint32, lists ...*pb.WaitList) *pb.WaitList {
	const defaultLimit, maxBytes = 1000, 16 << 20
	merged := &pb.WaitList{}
	for _, l := range lists {
		merged.Blocked = append(merged.Blocked, l.GetBlocked()...)
		merged.Total += l.GetTotal()
	}
	slices.SortFunc(merged.Blocked,
		func(a, b *pb.WaitList_Blocked) int { return cmp.Compare(b.GetBlockedMs(), a.GetBlockedMs()) })
	size := 0
	for i, blocked := range merged.GetBlocked() {
		if size += blocked.SizeVT(); size > maxBytes || i == int(cmp.Or(limit, defaultLimit)) {
			merged.Blocked = merged.Blocked[:i]
			break
		}
	}
	return merged
}
