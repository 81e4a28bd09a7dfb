package metering_test

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/bubble"
	"github.com/muster/muster/internal/util/memlimit"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestACallThatSucceedsAllocatesNothing(t *testing.T) {
	meter := metering.NewMeter(hclog.NewNullLogger())
	shedder := &metering.Shedder{Memory: memlimit.New(1 << 30)}
	put := ops.Batch(ops.Put([]byte("k"), []byte("v"), 0))
	require.Zero(t, testing.AllocsPerRun(100, func() {
		began := metering.Now()
		done, _ := shedder.AdmitRead()
		done()
		meter.Observe(request.Write, metering.Now()-began, shedder.AdmitWrite(put))
	}))
}

// heldBackend is a cluster that answers writes, and holds reads until their contexts end.
type heldBackend struct{ backend.Backend }

func (heldBackend) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if request.KindOf(req) == request.Read {
		<-ctx.Done()
	}
	return &pb.Response{}, nil
}

func TestAProxyShedsAllButRenewalsDeletesAndAFewReads(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		memory := memlimit.New(1000)
		memory.Observe(700, 0)
		proxy := metering.Backend{Backend: heldBackend{}, Shedder: &metering.Shedder{Memory: memory}}
		code := func(req *pb.Request) pb.Code {
			_, err := proxy.Do(t.Context(), req)
			return pb.AsError(err).GetCode()
		}
		key := []byte("k")
		require.Equal(t, pb.Code_CODE_BUSY, code(ops.Batch(ops.Put(key, nil, 0))))
		require.Equal(t, pb.Code_CODE_BUSY, code(ops.Wait(&pb.Wait{Keys: [][]byte{key}})))
		for _, req := range []*pb.Request{ops.Renew(1), ops.Revoke(1), ops.Batch(ops.Delete(key))} {
			require.Zero(t, code(req))
		}
		const reads = 1000
		answers := make(chan pb.Code, reads)
		for range reads {
			go func() { answers <- code(ops.Batch(ops.Get(key))) }()
		}
		synctest.Wait()
		require.Len(t, answers, reads-256)
		require.Equal(t, pb.Code_CODE_BUSY, <-answers)
		_, err := proxy.OpenWatch(t.Context(), &pb.WatchRequest{}).Recv()
		require.Equal(t, pb.Code_CODE_TOO_MANY, pb.AsError(err).GetCode())
	})
}
