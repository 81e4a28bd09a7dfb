package metering

import (
	"context"
	"errors"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/memlimit"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Backend meters the Do of another, and sheds load. It is
// for a proxy, whose client keeps every call for as long as the cluster is away.
type Backend struct {
	backend.Backend
	Meter   *Meter
	Shedder *Shedder
}

// Do is backend.Backend's.
func (b Backend) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	kind := request.KindOf(req)
	done, refusal := b.admit(kind, req)
	if refusal != nil {
		return nil, b.Meter.Failed(refusal)
	}
	defer done()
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

func (b Backend) admit(kind request.Kind, req *pb.Request) (done func(), err *pb.Error) {
	switch {
	case kind != request.Read:
		return func() {}, b.Shedder.AdmitWrite(req)
	case req.GetWait() != nil && b.Shedder.Memory.At(memlimit.High):
		return nil, Busy(b.Shedder.Memory, "waits")
	}
	return b.Shedder.AdmitRead()
}

// OpenWatch is backend.Backend's.
func (b Backend) OpenWatch(ctx context.Context, req *pb.WatchRequest) backend.WatchStream {
	if err := b.Shedder.AdmitWatch(ctx); err != nil {
		return refusedWatch{b.Meter.Failed(err)}
	}
	return b.Backend.OpenWatch(ctx, req)
}

type refusedWatch struct{ err error }

func (w refusedWatch) Recv() (*pb.WatchResponse, error) { return nil, w.err }
func (refusedWatch) RequestProgress()                   {}
