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
	"github.com/muster/muster/server/member"
)

const (
	replyRoom       = 8 << 20
	largeValueBytes = 1 << 20
	unsentMetric    = "muster_unsent_reply_bytes"
	droppedMetric   = "muster_connections_dropped_total"
)

var largeRange = &etcdserverpb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l")}

func startWithLargeValue(t *testing.T, valueBytes int) (endpoint string) {
	endpoint = startLimited(t, 1, func(cfg *member.Config) { cfg.Port.ReplyBytes = replyRoom })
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
	require.Eventually(t, func() bool { return metricAt(t, endpoint, series) >= least }, membertest.Patience, membertest.Poll, series)
}

func TestAClientThatAsksForMuchAndReadsNothingLosesItsConnection(t *testing.T) {
	endpoint := startWithLargeValue(t, largeValueBytes)
	askWithoutReading(membertest.Context(t), t, endpoint, 200)
	awaitAtLeast(t, endpoint, droppedMetric, 1)
	assert.LessOrEqual(t, metricAt(t, endpoint, unsentMetric), float64(2*replyRoom))
	_, err := etcdserverpb.NewKVClient(membertest.Dial(t, endpoint)).Range(membertest.Context(t), largeRange)
	require.NoError(t, err)
}

func TestStalledClientsKeepTheirRoomOnlyUntilAnotherNeedsIt(t *testing.T) {
	endpoint := startWithLargeValue(t, replyRoom/4)
	ctx, giveUp := context.WithCancel(membertest.Context(t))
	defer giveUp()
	for range 4 {
		askWithoutReading(ctx, t, endpoint, 1)
	}
	awaitMetric(t, endpoint, unsentMetric, replyRoom)
	require.NoError(t, clientOf(t, endpoint).Set(ctx, "small", nil))
	assert.Zero(t, metricAt(t, endpoint, droppedMetric))

	_, err := etcdserverpb.NewKVClient(membertest.Dial(t, endpoint)).Range(ctx, largeRange)
	require.NoError(t, err)
	assert.Positive(t, metricAt(t, endpoint, droppedMetric))

	askWithoutReading(ctx, t, endpoint, 1)
	awaitAtLeast(t, endpoint, unsentMetric, replyRoom/4)
	giveUp()
	awaitMetric(t, endpoint, unsentMetric, 0)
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
	awaitMetric(t, endpoint, unsentMetric, 0)
	assert.Zero(t, metricAt(t, endpoint, droppedMetric))
}

func TestUnreadHTTPAnswersAreBoundedInSum(t *testing.T) {
	endpoint := startWithLargeValue(t, 8<<20) // more than a socket's buffers take
	const body = `{"key": "aw=="}`
	for range 5 {
		_, err := fmt.Fprintf(dialTCP(t, endpoint), "POST /v3/kv/range HTTP/1.1\r\nHost: muster\r\nContent-Length: %d\r\n\r\n%s", len(body), body)
		require.NoError(t, err)
	}
	awaitMetric(t, endpoint, droppedMetric, 1)
	awaitMetric(t, endpoint, unsentMetric, replyRoom)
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
