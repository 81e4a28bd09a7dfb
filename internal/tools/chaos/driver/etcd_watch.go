package driver

import (
	"context"
	"sync/atomic"

	etcd "go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"google.golang.org/grpc"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// OpenWatch starts a watch, which must have a start revision. When its stream breaks, it resumes after the last
// revision that it received, as etcd's own client does.
func (s *EtcdStore) OpenWatch(ctx context.Context, req *pb.WatchRequest) backend.WatchStream {
	return &etcdWatch{
		store: s, ctx: ctx, request: req, scope: etcdScope{keyrange.ScopeOf(req.GetPrefix())},
		next: req.GetStartRevision(),
	}
}

type etcdWatch struct {
	store   *EtcdStore
	ctx     context.Context
	request *pb.WatchRequest
	scope   etcdScope

	stream       etcd.Watch_WatchClient // nil while broken
	next         int64
	created      bool
	wantProgress atomic.Bool
}

// RequestProgress takes effect at the next Recv.
func (w *etcdWatch) RequestProgress() { w.wantProgress.Store(true) }

func (w *etcdWatch) Recv() (*pb.WatchResponse, error) {
	for {
		got, err := w.receive()
		switch {
		case err != nil:
			if w.stream = nil; !wake.After(w.ctx, redialPause) {
				return nil, w.ctx.Err()
			}
		case got.GetCanceled():
			return nil, pb.Errorf(pb.Code_CODE_COMPACTED, "the watch was cancelled: %v", got)
		case !got.GetCreated():
			return w.translate(got), nil
		case !w.created:
			w.created = true
			return &pb.WatchResponse{Created: true, Revision: got.GetHeader().GetRevision()}, nil
		}
	}
}

func (w *etcdWatch) receive() (*etcd.WatchResponse, error) {
	if w.stream == nil {
		if err := w.store.attempt(w.ctx, w.open); err != nil {
			return nil, err
		}
	}
	if w.wantProgress.Swap(false) {
		// If the stream has broken, Recv says so.
		_ = w.stream.Send(&etcd.WatchRequest{RequestUnion: &etcd.WatchRequest_ProgressRequest{
			ProgressRequest: &etcd.WatchProgressRequest{},
		}})
	}
	return w.stream.Recv()
}

func (w *etcdWatch) open(conn *grpc.ClientConn) (err error) {
	if w.stream, err = etcd.NewWatchClient(conn).Watch(w.ctx); err != nil {
		return err
	}
	create := &etcd.WatchCreateRequest{StartRevision: w.next}
	create.Key, create.RangeEnd = w.scope.span(w.request.GetKey(), w.request.GetEnd())
	return w.stream.Send(&etcd.WatchRequest{RequestUnion: &etcd.WatchRequest_CreateRequest{CreateRequest: create}})
}

func (w *etcdWatch) translate(got *etcd.WatchResponse) *pb.WatchResponse {
	// Only in a progress report does the header's revision mean that all events up to it were sent.
	response := &pb.WatchResponse{Revision: got.GetHeader().GetRevision()}
	for _, event := range got.GetEvents() {
		response.Events = append(response.Events, &pb.Event{
			Deleted: event.GetType() == mvccpb.Event_DELETE, Kv: w.scope.keyValue(event.GetKv()),
		})
		response.Revision = event.GetKv().GetModRevision()
	}
	w.next = response.GetRevision() + 1
	return response
}
