package workload_test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/backend"
	"github.com/muster/muster/internal/chaos/check"
	"github.com/muster/muster/internal/chaos/workload"
	"github.com/muster/muster/internal/nodetest"
	"github.com/muster/muster/internal/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

// record runs the workload against a real member, seen through plant.
func record(t *testing.T, plant func(backend.Backend) backend.Backend) *check.History {
	t.Helper()
	store := plant(nodetest.Start(t, 1).Server(0))
	run, err := workload.Start(t.Context(), workload.Config{
		Callers:  []backend.Backend{store, store, store, store},
		Watchers: []backend.Backend{store},
	})
	require.NoError(t, err)
	require.Eventually(t, func() bool { return run.Writes() >= 400 }, 4*nodetest.Patience, nodetest.Poll)
	history, err := run.Finish(t.Context())
	require.NoError(t, err)
	return history
}

func requireNotLinearizable(t *testing.T, history *check.History) {
	t.Helper()
	var violation *check.NotLinearizableError
	require.ErrorAs(t, check.Linearizable(history.Operations, time.Minute), &violation)
}

func TestSoundStorePasses(t *testing.T) {
	t.Parallel()
	history := record(t, func(store backend.Backend) backend.Backend { return store })
	require.NoError(t, errors.Join(
		check.Enough(history.Operations, workload.Names(), 1),
		check.Linearizable(history.Operations, time.Minute),
		check.RevisionsAdvance(history.Operations),
		check.Watches(history),
	))
}

// doubleAdds applies each add twice, as a retry without a session would.
type doubleAdds struct{ backend.Backend }

func (b doubleAdds) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if steps := req.GetTxn().GetSuccess(); len(steps) == 1 && steps[0].GetAdd() != nil {
		_, _ = b.Backend.Do(ctx, req)
	}
	return b.Backend.Do(ctx, req)
}

func TestPlantedDoubleAddIsCaught(t *testing.T) {
	t.Parallel()
	requireNotLinearizable(t, record(t, func(store backend.Backend) backend.Backend { return doubleAdds{store} }))
}

// staleReads answers a read of one key from a few revisions back.
type staleReads struct{ backend.Backend }

func (b staleReads) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	response, err := b.Backend.Do(ctx, req)
	steps := req.GetTxn().GetSuccess()
	if err != nil || request.KindOf(req) != request.Read || len(steps) != 1 || steps[0].GetRange() == nil || len(steps[0].GetRange().GetEnd()) > 0 {
		return response, err
	}
	past := proto.CloneOf(req)
	past.GetTxn().GetSuccess()[0].GetRange().Revision = max(response.GetRevision()-5, 1)
	return b.Backend.Do(ctx, past)
}

func TestPlantedStaleReadIsCaught(t *testing.T) {
	t.Parallel()
	requireNotLinearizable(t, record(t, func(store backend.Backend) backend.Backend { return staleReads{store} }))
}

// droppedEvent loses the first events of a watch.
type droppedEvent struct {
	backend.Backend
	backend.WatchStream
	dropped atomic.Bool
}

func (b *droppedEvent) OpenWatch(ctx context.Context, req *pb.WatchRequest) backend.WatchStream {
	b.WatchStream = b.Backend.OpenWatch(ctx, req)
	return b
}

func (b *droppedEvent) Recv() (*pb.WatchResponse, error) {
	response, err := b.WatchStream.Recv()
	if len(response.GetEvents()) > 0 && !b.dropped.Swap(true) {
		return &pb.WatchResponse{Revision: response.GetRevision()}, nil
	}
	return response, err
}

func TestPlantedDroppedEventIsCaught(t *testing.T) {
	t.Parallel()
	err := check.Watches(record(t, func(store backend.Backend) backend.Backend { return &droppedEvent{Backend: store} }))
	require.Error(t, err)
	require.NotErrorIs(t, err, check.ErrInconclusive)
}
