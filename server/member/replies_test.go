package member_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/util/memlimit"
	"github.com/muster/muster/server/member"
)

const (
	// replyRoom is what large replies may take of a memory limit of 128 MiB, and replyShare one connection's part.
	replyRoom       = 8 << 20
	replyShare      = 2 << 20
	largeValueBytes = 1 << 20
	droppedMetric   = "muster_connections_dropped_total"
)

var largeRange = &etcdserverpb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l")}

func startWithLargeValue(t *testing.T, valueBytes int) (endpoint string) {
	endpoint = startLimited(t, 1, func(cfg *member.Config) { cfg.Server.Limits.Memory = memlimit.New(128 << 20) })
	require.NoError(t, clientOf(t, endpoint).Set(membertest.Context(t), "k", make([]byte, valueBytes)))
	return endpoint
}

// askWithoutReading makes calls on a connection of their own, until one fails.
func askWithoutReading(ctx context.Context, t *testing.T, endpoint string, calls int) {
	conn := membertest.Dial(t, endpoint, grpc.WithStaticStreamWindowSize(64<<10))
	for range calls {
		stream, err := conn.NewStream(ctx, &grpc.StreamDesc{}, etcdserverpb.KV_Range_FullMethodName)
		if err != nil || stream.SendMsg(largeRange) != nil {
			return
		}
	}
}

func awaitAtLeast(t *testing.T, endpoint, series string, least float64) {
	t.Helper()
	require.Eventually(t, func() bool { return metricAt(t, endpoint, series) >= least }, membertest.Timeout, membertest.Poll, series)
}

func TestAClientThatAsksForMuchAndReadsNothingLosesItsConnection(t *testing.T) {
	endpoint := startWithLargeValue(t, largeValueBytes)
	before := liveBytes()
	askWithoutReading(membertest.Context(t), t, endpoint, 200)
	_, err := etcdserverpb.NewKVClient(membertest.Dial(t, endpoint)).Range(membertest.Context(t), largeRange)
	require.NoError(t, err)
	assert.Less(t, liveBytes()-before, int64(3*replyRoom))
	awaitAtLeast(t, endpoint, droppedMetric, 1)
}

func TestStalledClientsKeepTheirRoomOnlyUntilAnotherNeedsIt(t *testing.T) {
	t.Parallel()
	endpoint, ctx := startWithLargeValue(t, replyShare-1<<10), membertest.Context(t)
	for range replyRoom / replyShare {
		conn := membertest.Dial(t, endpoint, grpc.WithStaticStreamWindowSize(64<<10))
		stream, err := conn.NewStream(ctx, &grpc.StreamDesc{}, etcdserverpb.KV_Range_FullMethodName)
		require.NoError(t, err)
		require.NoError(t, stream.SendMsg(largeRange))
		_, err = stream.Header() // the reply has its room
		require.NoError(t, err)
	}
	require.NoError(t, clientOf(t, endpoint).Set(ctx, "small", nil))
	assert.Zero(t, metricAt(t, endpoint, droppedMetric))

	_, err := etcdserverpb.NewKVClient(membertest.Dial(t, endpoint)).Range(ctx, largeRange)
	require.NoError(t, err)
	assert.Positive(t, metricAt(t, endpoint, droppedMetric))
}

func TestReadersOfMoreThanThereIsRoomForTakeTurns(t *testing.T) {
	endpoint, ctx := startWithLargeValue(t, largeValueBytes), membertest.Context(t)
	var readers sync.WaitGroup
	for range 4 * replyRoom / largeValueBytes {
		kv := etcdserverpb.NewKVClient(membertest.Dial(t, endpoint))
		readers.Go(func() {
			resp, err := kv.Range(ctx, largeRange)
			if assert.NoError(t, err) {
				assert.Len(t, resp.GetKvs()[0].GetValue(), largeValueBytes)
			}
		})
	}
	readers.Wait()
	assert.Zero(t, metricAt(t, endpoint, droppedMetric))
}

func TestUnreadHTTPAnswersAreBoundedInSum(t *testing.T) {
	t.Parallel()
	endpoint := startWithLargeValue(t, 7<<20) // more than a socket's buffers take
	const body = `{"key": "aw=="}`
	for range 2 { // each takes most of the room
		_, err := fmt.Fprintf(dialTCP(t, endpoint), "POST /v3/kv/range HTTP/1.1\r\nHost: muster\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
		require.NoError(t, err)
	}
	awaitMetric(t, endpoint, droppedMetric, 1)
}

func TestAnotherSitesPageCannotPostToTheGateway(t *testing.T) {
	endpoint := startLimited(t, 1, func(*member.Config) {})
	req, err := http.NewRequestWithContext(membertest.Context(t), http.MethodPost, "http://"+endpoint+"/v3/kv/put", strings.NewReader(`{"key": "aw=="}`))
	require.NoError(t, err)
	req.Close = true
	req.Header.Set("Origin", "https://example.com")
	req.Header.Set("Content-Type", "text/plain")
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	require.NoError(t, resp.Body.Close())
	assert.Equal(t, http.StatusForbidden, resp.StatusCode)
}
