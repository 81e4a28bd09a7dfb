package member_test

import (
	"context"
	"runtime"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

const queuedMetric = "muster_queued_reply_bytes"

func liveBytes() int64 {
	runtime.GC()
	runtime.GC() // the first only ages what sync.Pool keeps
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc + stats.StackInuse)
}

func TestOutboxesAreBoundedInSum(t *testing.T) {
	// Neither empty answers nor waiting scans share anything with the store.
	for name, call := range map[string]*pb.Call{
		"replies": {Request: ops.Batch(ops.Range(&pb.RangeOp{Key: []byte("absent")}))},
		"scans":   {Request: ops.Batch(ops.Range(&pb.RangeOp{Key: []byte("k"), End: []byte("l")}))},
	} {
		t.Run(name, func(t *testing.T) {
			endpoint := startWithLargeValue(t, largeValueBytes)
			ctx, giveUp := context.WithCancel(membertest.Context(t))
			defer giveUp()
			before := liveBytes()
			for range 3 {
				conn, err := grpc.NewClient(endpoint, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithNoProxy(), grpc.WithStaticStreamWindowSize(64<<10))
				require.NoError(t, err)
				t.Cleanup(func() { _ = conn.Close() })
				stream, err := musterrpc.NewStreamServiceClient(conn).Calls(ctx)
				require.NoError(t, err)
				for id := uint64(1); id < 30_000 && err == nil; {
					batch := &pb.CallBatch{}
					for ; len(batch.Calls) < 500; id++ {
						batch.Calls = append(batch.Calls, &pb.Call{Id: id, Request: call.GetRequest()})
					}
					err = stream.Send(batch) // it fails once the connection has been dropped
				}
			}
			awaitAtLeast(t, endpoint, droppedMetric, 1)
			require.EventuallyWithT(t, func(t *assert.CollectT) {
				assert.Less(t, liveBytes()-before, int64(4*replyRoom))
			}, membertest.Patience, 10*membertest.Poll)
			require.NoError(t, clientOf(t, endpoint).Set(ctx, "small", nil))
			giveUp()
			awaitMetric(t, endpoint, queuedMetric, 0)
		})
	}
}

func TestGoClientsThatReadMoreThanThereIsRoomForAskAgain(t *testing.T) {
	endpoint, ctx := startWithLargeValue(t, largeValueBytes), membertest.Context(t)
	var readers sync.WaitGroup
	for range 4 {
		c := clientOf(t, endpoint)
		for range 16 {
			readers.Go(func() {
				resp, err := c.Do(ctx, ops.Batch(ops.Range(&pb.RangeOp{Key: []byte("k")})))
				if assert.NoError(t, err) {
					assert.Len(t, ops.First(resp).GetKvs()[0].GetValue(), largeValueBytes)
				}
			})
		}
	}
	readers.Wait()
	awaitMetric(t, endpoint, queuedMetric, 0)
	assert.Zero(t, metricAt(t, endpoint, droppedMetric))
}
