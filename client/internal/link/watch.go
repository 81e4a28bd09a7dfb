package link

import (
	"cmp"
	"context"
	"sync"
	"time"

	"github.com/muster/muster/internal/api/grpcerr"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// reopenPause is the delay before reopening a broken watch stream on the same connection.
const reopenPause = 100 * time.Millisecond

// Watch is a watch that follows the link from member to member.
type Watch struct {
	link *Link
	ctx  context.Context
	// req's start revision is always the next one to report.
	req *pb.WatchRequest
	// token is the link's own token, if req was last sent with it.
	token    string
	created  bool
	failure  error
	switched <-chan struct{}

	// mu guards stream, which only Recv sets, against RequestProgress.
	mu          sync.Mutex
	stream      musterrpc.StreamService_WatchClient
	progressDue bool
}

// Watch takes ownership of the request.
func (l *Link) Watch(ctx context.Context, req *pb.WatchRequest) *Watch {
	w := &Watch{link: l, ctx: ctx, req: req}
	if err := request.ValidateWatch(req); err != nil {
		w.failure = err
	}
	return w
}

func (w *Watch) Recv() (*pb.WatchResponse, error) {
	for w.failure == nil {
		if w.stream == nil {
			w.failure = w.open()
			continue
		}
		response, err := w.stream.Recv()
		if err != nil {
			w.broke(err)
		} else if w.accept(response) {
			return response, nil
		}
	}
	return nil, w.failure
}

// accept advances the resume revision, and reports whether the response is new to the caller.
func (w *Watch) accept(response *pb.WatchResponse) bool {
	if response.GetCreated() {
		w.req.StartRevision = cmp.Or(w.req.GetStartRevision(), response.GetRevision()+1)
		first := !w.created
		w.created = true
		return first
	}
	w.req.StartRevision = max(w.req.GetStartRevision(), response.GetRevision()+1)
	if len(response.GetEvents()) == 0 {
		w.mu.Lock()
		defer w.mu.Unlock()
		w.progressDue = false
	}
	return true
}

func (w *Watch) open() error {
	current, switched, err := w.link.await(w.ctx)
	if err != nil {
		return err
	}
	w.switched = switched
	if w.token != "" || w.req.GetCredential() == "" {
		w.token = w.link.ownToken()
		w.req.Credential = w.token
	}
	stream, err := current.streams.Watch(w.ctx)
	if err != nil {
		w.pause()
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.stream = stream
	_ = stream.Send(w.req) // a failure shows in Recv
	if w.progressDue {
		_ = stream.Send(&pb.WatchRequest{})
	}
	return nil
}

func (w *Watch) broke(err error) {
	w.mu.Lock()
	w.stream = nil
	w.mu.Unlock()
	failure := grpcerr.FromStatus(err)
	if failure != nil && failure.GetCode() != pb.Code_CODE_CLOSED && w.ctx.Err() == nil {
		if failure = w.link.afterRefusal(w.ctx, w.token, failure); failure != nil {
			w.failure = failure
		}
		return
	}
	w.pause()
}

func (w *Watch) pause() {
	select {
	case <-w.switched:
	case <-w.ctx.Done():
	case <-time.After(reopenPause):
	}
}

// RequestProgress asks for a progress response. The request is resent after a failover until it is answered.
func (w *Watch) RequestProgress() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.progressDue = true
	if w.stream != nil {
		_ = w.stream.Send(&pb.WatchRequest{}) // a failure shows in Recv
	}
}
