package etcd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	etcdpb "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/util/wake"
)

const (
	// noWatcher is the watch id in a rejection, and in a progress response for the whole stream.
	noWatcher = -1
	// maxQueuedSteps limits a stream's unanswered requests. At the limit, the stream is not read (backpressure).
	maxQueuedSteps = 1024
	// maxStreamWatchers bounds the ids in use on one stream.
	maxStreamWatchers = 1 << 20
)

type watchService struct {
	etcdpb.UnimplementedWatchServer
	*frontend
}

// watchStream carries many watchers, each with a goroutine and a backend watch. Events are never queued: a watcher
// takes its next response from the backend only after sending the previous one, so a client that stops reading costs
// one response for each of its watchers.
type watchStream struct {
	*frontend
	ctx  context.Context
	end  func(error)
	conn etcdpb.Watch_WatchServer
	// steps run in request order, because clients match "created" responses to their requests by order.
	steps          chan func()
	progressWanted wake.Signal
	startProgress  sync.Once

	// mu is held while sending. It guards the fields below, and the watchers' state.
	mu sync.Mutex
	// watchers has the ids in use, and live the watchers whose events the client expects.
	watchers map[int64]*watcher
	live     map[*watcher]struct{}
	nextID   int64
	// latest is the highest revision that the backend has reported.
	latest int64
	// While ceiling is non-zero, no event after that revision may be sent. See reportProgress.
	ceiling int64
	// advanced is signalled when a watcher makes progress or ends, and lifted when the ceiling is removed.
	advanced, lifted sync.Cond
}

func (w *watchService) Watch(conn etcdpb.Watch_WatchServer) error {
	return w.serveStream(conn.Context(), func(ctx context.Context, end func(error)) {
		s := &watchStream{
			frontend: w.frontend, ctx: ctx, end: end, conn: conn,
			steps: make(chan func(), maxQueuedSteps), progressWanted: wake.NewSignal(),
			watchers: map[int64]*watcher{}, live: map[*watcher]struct{}{},
		}
		s.advanced.L, s.lifted.L = &s.mu, &s.mu
		go s.receive()
		go func() {
			for step := range s.steps {
				step()
			}
		}()
	})
}

func (s *watchStream) receive() {
	defer close(s.steps)
	for {
		r, err := s.conn.Recv()
		if err != nil {
			if !errors.Is(err, io.EOF) { // events go on after a half-close
				s.end(err)
			}
			return
		}
		switch {
		case r.GetCreateRequest() != nil:
			s.create(r.GetCreateRequest())
		case r.GetCancelRequest() != nil:
			s.cancel(r.GetCancelRequest().GetWatchId())
		case r.GetProgressRequest() != nil:
			s.startProgress.Do(func() { go s.answerProgress() })
			s.steps <- s.progressWanted.Raise
		}
	}
}

// create opens a watcher immediately, concurrently with others, but sends its "created" response in request order.
func (s *watchStream) create(r *etcdpb.WatchCreateRequest) {
	w, reason := s.admit(r)
	if w == nil {
		s.steps <- func() { s.refuse(reason) }
		return
	}
	turn, announced := make(chan struct{}), make(chan struct{})
	go w.run(turn, announced)
	s.steps <- func() {
		close(turn)
		<-announced
	}
}

// admit assigns a new watcher its id, or returns the reason for rejecting it.
func (s *watchStream) admit(r *etcdpb.WatchCreateRequest) (_ *watcher, reason string) {
	if len(r.GetKey()) == 0 {
		r.Key = []byte{0}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	id, end := r.GetWatchId(), r.GetRangeEnd()
	switch {
	case r.GetStartRevision() < 0:
		return nil, rpctypes.ErrCompacted.Error()
	case len(end) > 0 && string(end) != keyrange.ToEnd && bytes.Compare(r.GetKey(), end) >= 0:
		return nil, "mvcc: watcher range is empty"
	case id != 0 && s.watchers[id] != nil:
		return nil, "mvcc: duplicate watch ID provided on the WatchStream"
	case len(s.watchers) >= maxStreamWatchers:
		return nil, fmt.Sprintf("muster: this stream already has %d watchers, which is its limit", maxStreamWatchers)
	case id == 0:
		for s.watchers[s.nextID] != nil {
			s.nextID++
		}
		id = s.nextID
		s.nextID++
	}
	s.watchers[id] = newWatcher(s, id, r)
	return s.watchers[id], ""
}

func (s *watchStream) refuse(reason string) {
	s.reply(&etcdpb.WatchResponse{WatchId: noWatcher, Created: true, Canceled: true, CancelReason: reason})
}

// cancel does not wait for other watchers, unless this watcher's "created" response has not been sent yet.
func (s *watchStream) cancel(id int64) {
	s.mu.Lock()
	w := s.watchers[id]
	delete(s.watchers, id)
	waiting := w != nil && w.state == starting
	s.mu.Unlock()
	if w == nil {
		return
	}
	acknowledge := func() {
		w.finish()
		s.reply(&etcdpb.WatchResponse{WatchId: id, Canceled: true})
	}
	if waiting {
		s.steps <- acknowledge
	} else {
		acknowledge()
	}
}

// reply sends a response that has no revision of its own, with the store's revision in its header.
func (s *watchStream) reply(response *etcdpb.WatchResponse) {
	revision, err := s.localRevision(s.ctx)
	if err != nil {
		s.end(err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.send(revision, response)
}

// send requires s.mu to be held.
func (s *watchStream) send(revision int64, response *etcdpb.WatchResponse) {
	if s.ctx.Err() != nil {
		return
	}
	response.Header = s.header(revision)
	if err := s.conn.Send(response); err != nil {
		s.end(err)
	}
}
