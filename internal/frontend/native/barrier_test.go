package native_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

func checkBarriers(ctx context.Context, t *testing.T, store musterrpc.StoreServiceClient, prefix []byte) {
	named := &pb.NamedBarrierRequest{Prefix: prefix, Name: "sync"}
	as := func(rank uint32, timeoutMillis int64) *pb.BarrierRequest {
		return &pb.BarrierRequest{Prefix: prefix, TimeoutMs: timeoutMillis, Arrival: &pb.ArriveAtBarrier{
			Name: "sync", Size: 2, Ranks: []uint32{rank}, Values: [][]byte{{byte(rank)}},
		}}
	}
	_, err := store.Barrier(ctx, as(0, 1))
	require.Equal(t, codes.DeadlineExceeded, status.Code(err))
	assert.ErrorContains(t, err, `barrier "sync" timed out with 1 of 2 ranks present: rank 1 has not arrived`)
	state, err := store.GetBarrier(ctx, named)
	require.NoError(t, err)
	require.Len(t, state.GetAbsent(), 1)
	assert.EqualValues(t, 1, state.GetAbsent()[0].GetFirst())

	state, err = store.Gather(ctx, as(1, 0))
	require.NoError(t, err)
	assert.Equal(t, [][]byte{{0}, {1}}, state.GetValues())
	state, err = store.Barrier(ctx, as(0, 0))
	require.NoError(t, err)
	assert.Empty(t, state.GetValues())

	_, err = store.DeleteBarrier(ctx, named)
	require.NoError(t, err)
	_, err = store.GetBarrier(ctx, named)
	assert.Equal(t, codes.NotFound, status.Code(err))
	for _, bad := range []*pb.BarrierRequest{{}, as(0, -1), as(2, 0)} {
		_, err = store.Barrier(ctx, bad)
		assert.Equal(t, codes.InvalidArgument, status.Code(err))
	}
}
