package etcd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/util/wake"
)

const (
	// noWatcher is the id of a refusal, and of progress for the whole stream.
	noWatcher = -1
	// maxQueuedSteps bounds a stream's unanswered requests. Beyond it, the stream is not read.
	maxQueuedSteps = 1024
	// maxStreamWatchers bounds the ids in use on one stream.
	maxStreamWatchers = 1 << 20
)

type watchService struct {
	etcdserverpb.UnimplementedWatchServer
	*frontend
}

// watchStream carries many watchers, each with a goroutine and a backend watch.
// Nothing queues events: a watcher takes its next response from the backend only
// when it has sent the last, so a client that stops reading costs one response
// for each of its watchers.
type watchStream struct {
	*frontend
	ctx  context.Context
	end  func(error)
	conn etcdserverpb.Watch_WatchServer
	// steps run in the order of the requests, since that is how clients tell
	// which "created" is whose.
	steps          chan func()
	progressWanted wake.Signal
	startProgress  sync.Once

	// mu is held while sending. It guards all below, and the watchers' state.
	mu sync.Mutex
	// watchers has the ids in use, and live the watchers whose events the client expects.
	watchers map[int64]*watcher
	live     map[*watcher]struct{}
	nextID   int64
	// latest is the highest revision that the backend has reported.
	latest int64
	// ceiling, unless zero, is a revision that nothing sent may pass; see reportProgress.
	ceiling int64
	// advanced is signalled when a watcher moves on or ends, and lifted when the ceiling goes.
	advanced, lifted sync.Cond
}

func (w *watchService) Watch(conn etcdserverpb.Watch_WatchServer) error {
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

// create places a watcher at once, beside any others that are being placed, and
// announces it in its turn.
func (s *watchStream) create(r *etcdserverpb.WatchCreateRequest) {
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

// admit gives a watcher its id, or says why there is to be none.
func (s *watchStream) admit(r *etcdserverpb.WatchCreateRequest) (_ *watcher, reason string) {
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
	s.reply(&etcdserverpb.WatchResponse{WatchId: noWatcher, Created: true, Canceled: true, CancelReason: reason})
}

// cancel waits for no other watcher, unless this one has yet to be announced.
func (s *watchStream) cancel(id int64) {
	s.mu.Lock()
	w := s.watchers[id]
	delete(s.watchers, id)
	waiting := w != nil && w.state == placing
	s.mu.Unlock()
	if w == nil {
		return
	}
	acknowledge := func() {
		w.finish()
		s.reply(&etcdserverpb.WatchResponse{WatchId: id, Canceled: true})
	}
	if waiting {
		s.steps <- acknowledge
	} else {
		acknowledge()
	}
}

// reply sends an answer that belongs to no revision, with the store's in its header.
func (s *watchStream) reply(response *etcdserverpb.WatchResponse) {
	revision, err := s.localRevision(s.ctx)
	if err != nil {
		s.end(err)
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.send(revision, response)
}

// send needs s.mu.
func (s *watchStream) send(revision int64, response *etcdserverpb.WatchResponse) {
	if s.ctx.Err() != nil {
		return
	}
	response.Header = s.header(revision)
	if err := s.conn.Send(response); err != nil {
		s.end(err)
	}
}
