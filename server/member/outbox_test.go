package member_test

import (
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

func liveBytes() int64 {
	runtime.GC()
	runtime.GC() // the first only ages what sync.Pool keeps
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int64(stats.HeapAlloc + stats.StackInuse)
}

func TestAStreamIsNotReadWhileItsClientTakesNoReplies(t *testing.T) {
	// Neither empty answers nor waiting scans share anything with the store.
	for name, req := range map[string]*pb.Request{
		"replies": ops.Batch(ops.Range(&pb.RangeOp{Key: []byte("absent")})),
		"scans":   ops.Batch(ops.Range(&pb.RangeOp{Key: []byte("k"), End: []byte("l")})),
	} {
		t.Run(name, func(t *testing.T) {
			endpoint, ctx := startWithLargeValue(t, largeValueBytes), membertest.Context(t)
			before := liveBytes()
			conn := membertest.Dial(t, endpoint, grpc.WithStaticStreamWindowSize(64<<10))
			stream, err := musterrpc.NewStreamServiceClient(conn).Calls(ctx)
			require.NoError(t, err)
			const calls = 1_000_000
			var sent atomic.Uint64
			go func() {
				for err := error(nil); err == nil && sent.Load() < calls; {
					batch := &pb.CallBatch{}
					for range 500 {
						batch.Calls = append(batch.Calls, &pb.Call{Id: sent.Add(1), Request: req})
					}
					err = stream.Send(batch)
				}
			}()
			// Others are served, for as long as the flood goes on and after it has been held up.
			other := clientOf(t, endpoint)
			var last uint64
			require.Eventually(t, func() bool {
				assert.NoError(t, other.Set(ctx, "small", nil))
				previous := last
				last = sent.Load()
				return last == previous && liveBytes()-before < 4*replyRoom
			}, membertest.Timeout, 250*time.Millisecond)
			assert.Less(t, last, uint64(calls))
		})
	}
}

func TestGoClientsThatReadMoreThanThereIsRoomForTakeTurns(t *testing.T) {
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
	assert.Zero(t, metricAt(t, endpoint, droppedMetric))
}
