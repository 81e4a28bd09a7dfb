package watch

import (
	"cmp"
	"context"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// responseBytes is the size at which a response ends with its current revision.
const responseBytes = 1 << 20

// Watcher has no queue. The hub only notes the first revision that concerns it,
// and it reads history from there at its own pace. So a slow watcher costs
// nothing, and a quiet one is not overtaken by compaction.
type Watcher struct {
	hub            *Hub
	scope          keyrange.Scope
	keys           keyrange.Range
	returnPrevious bool
	signal         wake.Signal
	// next is the first revision not yet reported. It belongs to the reader.
	next  int64
	guard fsm.Guard

	// These are guarded by the hub's lock.
	// unread is the first revision that may hold an event; zero if none does.
	unread      int64
	progressDue bool
}

// Watch opens a watch that lasts until ctx ends, and returns its first response.
func (h *Hub) Watch(ctx context.Context, req *pb.WatchRequest, guard fsm.Guard) (*Watcher, *pb.WatchResponse, *pb.Error) {
	scope := keyrange.ScopeOf(req.GetPrefix())
	w := &Watcher{
		hub: h, scope: scope, keys: scope.Range(req.GetKey(), req.GetEnd()),
		returnPrevious: req.GetReturnPrevious(), signal: wake.NewSignal(), guard: guard,
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.watchers.all) >= h.Limits.Watchers {
		return nil, nil, tooMany("watches", h.Limits.Watchers, "--max-watchers")
	}
	cost := keysCost(req.GetPrefix(), req.GetKey(), req.GetEnd())
	if err := h.holdKeys(cost); err != nil {
		return nil, nil, err
	}
	revision := h.machine.History().Revision
	if w.next = cmp.Or(req.GetStartRevision(), revision+1); w.next <= revision {
		w.unread = w.next
	}
	h.watchers.add(w)
	context.AfterFunc(ctx, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.watchers.remove(w)
		h.keyBytes -= cost
	})
	return w, &pb.WatchResponse{Created: true, Revision: revision}, nil
}

func (w *Watcher) mark(revision int64) {
	if w.unread == 0 {
		w.unread = revision
		w.signal.Raise()
	}
}

// RequestProgress has Next report once the watcher has caught up, events or not.
func (w *Watcher) RequestProgress() {
	w.hub.mu.Lock()
	defer w.hub.mu.Unlock()
	w.wantProgress()
}

func (w *Watcher) wantProgress() {
	w.progressDue = true
	w.signal.Raise()
}

// Next blocks for a response. It returns neither response nor error once ctx,
// which must be the watch's own or end with it, has ended.
func (w *Watcher) Next(ctx context.Context) (*pb.WatchResponse, *pb.Error) {
	for {
		w.hub.mu.Lock()
		history, unread := w.hub.machine.History(), w.unread
		// A member that is behind the watch's start has no progress to report.
		progress := w.progressDue && unread == 0 && history.Revision >= w.next-1
		w.unread, w.progressDue = 0, w.progressDue && !progress
		w.hub.mu.Unlock()

		switch refusal := w.guard.Check(); {
		case ctx.Err() != nil: // the hub may have stopped marking
			return nil, nil
		case refusal != nil:
			return nil, refusal
		case progress:
			w.next = history.Revision + 1
			return &pb.WatchResponse{Revision: history.Revision}, nil
		case unread == 0:
			w.signal.Wait(ctx)
		default:
			if err := history.CheckWatch(max(unread, w.next)); err != nil {
				return nil, err
			}
			if response := w.read(history, max(unread, w.next)); len(response.GetEvents()) > 0 {
				return response, nil
			}
		}
	}
}

func (w *Watcher) read(history fsm.History, from int64) *pb.WatchResponse {
	response := &pb.WatchResponse{Revision: history.Revision}
	var size int
	var lastRevision int64
	for _, change := range history.From(from) {
		if !w.keys.Contains(change.Key()) {
			continue
		}
		if size >= responseBytes && change.Revision != lastRevision {
			response.Revision = change.Revision - 1
			w.hub.mu.Lock()
			w.unread = change.Revision
			w.hub.mu.Unlock()
			break
		}
		event := w.event(change)
		response.Events = append(response.Events, event)
		size, lastRevision = size+event.SizeVT(), change.Revision
	}
	w.next = max(w.next, response.GetRevision()+1)
	return response
}

func (w *Watcher) event(change fsm.Change) *pb.Event {
	event := &pb.Event{Deleted: change.After == nil}
	if event.GetDeleted() {
		event.Kv = &pb.KeyValue{Key: w.scope.Relative(change.Key()), ModRevision: change.Revision}
	} else {
		event.Kv = change.After.KeyValue(w.scope)
	}
	if w.returnPrevious && change.Before != nil {
		event.Previous = change.Before.KeyValue(w.scope)
	}
	return event
}

// progressSchedule is what the watchers were last told, unasked.
type progressSchedule struct {
	at                  time.Time
	revision, compacted int64
}

// reportProgress keeps every quiet watcher's resume point inside history: it
// reports on each compaction, and about once a second while the revision moves.
func (h *Hub) reportProgress() {
	watchers := len(h.watchers.all)
	if watchers == 0 {
		return
	}
	history, last := h.machine.History(), h.progress
	interval := max(time.Second, time.Duration(watchers)*time.Millisecond)
	if history.Compacted == last.compacted && (history.Revision == last.revision || time.Since(last.at) < interval) {
		return
	}
	h.progress = progressSchedule{time.Now(), history.Revision, history.Compacted}
	for w := range h.watchers.all {
		w.wantProgress()
	}
}
