package native

import (
	"context"
	"math"
	"time"

	"github.com/muster/muster/internal/api/barrier"
	"github.com/muster/muster/internal/api/grpcerr"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (s *storeService) Barrier(ctx context.Context, req *pb.BarrierRequest) (*pb.Barrier, error) {
	return s.pass(ctx, req, false)
}

func (s *storeService) Gather(ctx context.Context, req *pb.BarrierRequest) (*pb.Barrier, error) {
	return s.pass(ctx, req, true)
}

func (s *storeService) pass(ctx context.Context, req *pb.BarrierRequest, gather bool) (*pb.Barrier, error) {
	const foreverMillis = math.MaxInt64 / int64(time.Millisecond)
	switch {
	case req.GetArrival() == nil:
		return nil, invalidStatus("the request has no arrival")
	case req.GetTimeoutMs() < 0:
		return nil, invalidStatus("the timeout is negative")
	case req.GetTimeoutMs() > 0:
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, time.Duration(min(req.GetTimeoutMs(), foreverMillis))*time.Millisecond)
		defer cancel()
	}
	state, err := barrier.Pass(ctx, asCaller{s.backend}, req.GetPrefix(), req.GetArrival(), gather)
	return state, grpcerr.ToStatus(err)
}

func (s *storeService) GetBarrier(ctx context.Context, req *pb.NamedBarrierRequest) (*pb.Barrier, error) {
	resp, err := s.below(ctx, req.GetPrefix(), ops.GetBarrier(req.GetName()))
	return resp.GetRendezvous().GetBarrier(), err
}

func (s *storeService) DeleteBarrier(ctx context.Context, req *pb.NamedBarrierRequest) (*pb.Response, error) {
	return s.below(ctx, req.GetPrefix(), ops.DeleteBarrier(req.GetName()))
}
