package watch

import (
	"cmp"
	"context"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// responseBytes is the memory at which a response ends with its current revision. It is small,
	// since each of thousands of watchers may hold one.
	responseBytes = 64 << 10
	// A revision with largeEvents for a watcher gets a response of its own, which watchers share.
	largeEvents = responseBytes / request.ReplyKeyBytes
)

// selection is all that decides what a watcher is sent.
type selection struct {
	scope          keyrange.Scope
	keys           keyrange.Range
	returnPrevious bool
}

type largeRevision struct {
	selection
	revision int64
}

// Watcher has no queue. The hub only notes the first revision that concerns it,
// and it reads history from there at its own pace. So a slow watcher costs
// nothing, and a quiet one is not overtaken by compaction.
type Watcher struct {
	selection
	hub    *Hub
	signal wake.Signal
	// next is the first revision not yet reported. It belongs to the reader.
	next  int64
	guard fsm.Guard

	// These are guarded by the hub's lock.
	// unread is the first revision that may hold an event; zero if none does.
	unread      int64
	progressDue bool
}

// Watch opens a watch that lasts until ctx ends, and returns its first response.
func (h *Hub) Watch(
	ctx context.Context, req *pb.WatchRequest, guard fsm.Guard,
) (*Watcher, *pb.WatchResponse, *pb.Error) {
	scope := keyrange.ScopeOf(req.GetPrefix())
	w := &Watcher{
		selection: selection{scope, scope.Range(req.GetKey(), req.GetEnd()), req.GetReturnPrevious()},
		hub:       h, signal: wake.NewSignal(), guard: guard,
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if len(h.watchers.all) >= h.Limits.Watchers {
		return nil, nil, tooMany("watches", h.Limits.Watchers, "--max-watchers")
	}
	revision := h.history.Revision
	if w.next = cmp.Or(req.GetStartRevision(), revision+1); w.next <= revision {
		w.unread = w.next
	}
	h.watchers.add(w)
	context.AfterFunc(ctx, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.watchers.remove(w)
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
		history, unread := w.hub.history, w.unread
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
			if response, err := w.read(history, max(unread, w.next)); err != nil || len(response.GetEvents()) > 0 {
				return response, err
			}
		}
	}
}

// read returns whole revisions, and notes where to go on if it leaves some.
func (w *Watcher) read(history fsm.History, from int64) (*pb.WatchResponse, *pb.Error) {
	response := &pb.WatchResponse{Revision: history.Revision}
	var size int
	var lastRevision int64
	var revisionStart int // where lastRevision's events begin in the response
	for _, change := range history.From(from) {
		if !w.keys.Contains(change.Key()) {
			continue
		}
		if change.Revision != lastRevision {
			if size >= responseBytes {
				response.Revision = change.Revision - 1
				break
			}
			lastRevision, revisionStart = change.Revision, len(response.Events)
		}
		if len(response.Events)-revisionStart == largeEvents {
			if revisionStart > 0 {
				response.Events, response.Revision = response.Events[:revisionStart], change.Revision-1
			} else {
				key := largeRevision{w.selection, change.Revision}
				response = w.hub.large.Get(key, func() *pb.WatchResponse { return key.read(history, w.maxBytes()) })
			}
			break
		}
		event := w.event(change)
		response.Events = append(response.Events, event)
		size += event.SizeVT() + request.ReplyKeyBytes
	}
	if response == nil || int64(size) > w.maxBytes() {
		// Clients answer this code by reading the keys again, and watching from there.
		err := pb.Errorf(pb.Code_CODE_COMPACTED,
			"revision %d has too many events for the member's %v; read the keys again", lastRevision,
			w.hub.Limits.Memory)
		err.OldestRevision = lastRevision + 1
		return nil, err
	}
	w.next = max(w.next, response.GetRevision()+1)
	if response.GetRevision() < history.Revision {
		w.hub.mu.Lock()
		w.unread = w.next
		w.hub.mu.Unlock()
	}
	return response, nil
}

func (w *Watcher) maxBytes() int64 { return request.MaxReplyBytes(w.hub.Limits.Memory.Bytes()) }

// read returns nil if the events take more than maxBytes.
func (r largeRevision) read(history fsm.History, maxBytes int64) *pb.WatchResponse {
	changes := history.From(r.revision)
	changes = changes[:len(changes)-len(history.From(r.revision+1))]
	// The size comes first, since each watcher would otherwise build all that fits before it gave up.
	var size int64
	for _, change := range changes {
		if !r.keys.Contains(change.Key()) {
			continue
		}
		size += int64(request.ReplyKeyBytes + len(change.Key()))
		if change.After != nil {
			size += int64(len(change.After.Value()))
		}
		if r.returnPrevious && change.Before != nil {
			size += int64(len(change.Key()) + len(change.Before.Value()))
		}
		if size > maxBytes {
			return nil
		}
	}
	response := &pb.WatchResponse{Revision: r.revision}
	for _, change := range changes {
		if r.keys.Contains(change.Key()) {
			response.Events = append(response.Events, r.event(change))
		}
	}
	return response
}

func (s selection) event(change fsm.Change) *pb.Event {
	event := &pb.Event{Deleted: change.After == nil}
	if event.GetDeleted() {
		event.Kv = &pb.KeyValue{Key: s.scope.Relative(change.Key()), ModRevision: change.Revision}
	} else {
		event.Kv = change.After.KeyValue(s.scope)
	}
	if s.returnPrevious && change.Before != nil {
		event.Previous = change.Before.KeyValue(s.scope)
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
	history, last := h.history, h.progress
	interval := max(time.Second, time.Duration(watchers)*time.Millisecond)
	if history.Compacted == last.compacted && (history.Revision == last.revision || time.Since(last.at) < interval) {
		return
	}
	h.progress = progressSchedule{time.Now(), history.Revision, history.Compacted}
	for w := range h.watchers.all {
		w.wantProgress()
	}
}
