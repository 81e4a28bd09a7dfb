package metering

import (
	"context"
	"errors"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Backend meters the Do of another and, if it has a Budget, holds it to that. It
// is for a proxy, whose client keeps every call for as long as the cluster is away.
type Backend struct {
	backend.Backend
	Meter  *Meter
	Budget *Budget
}

// Do refuses no renewal, or an overload would end leases.
func (b Backend) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	kind := request.KindOf(req)
	if b.Budget != nil && kind != request.Renewal {
		taken, err := b.Budget.Admit(req)
		if err != nil {
			return nil, b.Meter.Failed(err)
		}
		defer b.Budget.Return(taken)
	}
	began := Now()
	response, err := b.Backend.Do(ctx, req)
	if kind != request.Read || req.GetTxn() != nil {
		b.Meter.Observe(kind, Now()-began, nil)
	}
	if err != nil && !errors.Is(err, context.Canceled) {
		_ = b.Meter.Failed(pb.AsError(err))
	}
	return response, err
}
