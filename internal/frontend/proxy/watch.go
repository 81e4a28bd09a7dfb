package proxy

import (
	"context"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/util/weakcache"
	pb "github.com/muster/muster/proto/muster/v1"
)

// sharedWatches keeps one copy of a large response, however many watchers have each received it from the member.
type sharedWatches struct {
	backend.Backend
	responses *weakcache.Cache[responseKey, pb.WatchResponse]
}

// responseKey is all that decides what a response holds.
type responseKey struct {
	prefix, key, end string
	returnPrevious   bool
	from, through    int64
}

func shareWatches(b backend.Backend) backend.Backend {
	return sharedWatches{b, new(weakcache.Cache[responseKey, pb.WatchResponse])}
}

func (s sharedWatches) OpenWatch(ctx context.Context, req *pb.WatchRequest) backend.WatchStream {
	return sharedWatch{s.Backend.OpenWatch(ctx, req), req, s.responses}
}

type sharedWatch struct {
	backend.WatchStream
	req       *pb.WatchRequest
	responses *weakcache.Cache[responseKey, pb.WatchResponse]
}

func (w sharedWatch) Recv() (*pb.WatchResponse, error) {
	const largeEvents = 256
	response, err := w.WatchStream.Recv()
	if len(response.GetEvents()) <= largeEvents {
		return response, err
	}
	return w.responses.Get(responseKey{
		prefix: string(w.req.GetPrefix()), key: string(w.req.GetKey()), end: string(w.req.GetEnd()),
		returnPrevious: w.req.GetReturnPrevious(),
		from:           response.GetEvents()[0].GetKv().GetModRevision(), through: response.GetRevision(),
	}, func() *pb.WatchResponse { return response }), nil
}
