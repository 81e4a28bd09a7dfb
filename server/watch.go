package server

import (
	"context"
	"sync"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/watch"
)

// OpenWatch starts a watch that lasts until ctx ends. The first Recv places it:
// a watch from "now" begins after every write that was acknowledged by then.
func (s *Server) OpenWatch(ctx context.Context, req *pb.WatchRequest) backend.WatchStream {
	return &watchStream{server: s, ctx: ctx, req: req}
}

type watchStream struct {
	server  *Server
	ctx     context.Context
	release func()
	req     *pb.WatchRequest
	failure error

	// mu guards watcher, which only Recv sets, against RequestProgress.
	mu          sync.Mutex
	watcher     *watch.Watcher
	progressDue bool
}

func (w *watchStream) Recv() (*pb.WatchResponse, error) {
	if w.failure != nil {
		return nil, w.failure
	}
	next := w.open
	if w.watcher != nil {
		next = func() (*pb.WatchResponse, *pb.Error) { return w.watcher.Next(w.ctx) }
	}
	switch response, err := next(); {
	case response != nil && w.server.health.corrupt.Load() != nil:
		// This code makes every kind of client resume elsewhere.
		w.failure = pb.Errorf(pb.Code_CODE_CLOSED, "%s", w.server.health.trouble())
	case response != nil:
		return response, nil
	case err != nil:
		w.failure = w.server.metrics.calls.Failed(err)
	default:
		w.failure = w.server.health.interrupted(w.ctx)
	}
	w.release()
	return nil, w.failure
}

func (w *watchStream) open() (*pb.WatchResponse, *pb.Error) {
	w.ctx, w.release = wake.Either(w.ctx, w.server.ctx)
	context.AfterFunc(w.ctx, w.release)
	if err := request.ValidateWatch(w.req); err != nil {
		return nil, err
	}
	if err := w.server.limiter.AdmitWatch(w.ctx); err != nil {
		return nil, err
	}
	// For access control, a watch is a read of its range that never ends.
	read := ops.Batch(ops.Range(&pb.RangeOp{Key: w.req.GetKey(), End: w.req.GetEnd()}))
	read.Prefix, read.Confined = w.req.GetPrefix(), w.req.GetConfined()
	guard := w.server.access.guard(w.ctx, w.req.GetCredential(), read)
	fromNow := w.req.GetStartRevision() == 0
	// A watch that resumes on a lagging member must not be refused for its lag.
	if (fromNow || w.server.access.isStale() || guard.Check() != nil) && !w.server.node.CatchUp(w.ctx, w.ctx) {
		return nil, nil
	}
	if err := guard.Check(); err != nil {
		return nil, err
	}
	watcher, created, err := w.server.hub.Watch(w.ctx, w.req, guard)
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watcher = watcher; watcher != nil && w.progressDue {
		watcher.RequestProgress()
	}
	return created, err
}

func (w *watchStream) RequestProgress() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.watcher == nil {
		w.progressDue = true
	} else {
		w.watcher.RequestProgress()
	}
}
