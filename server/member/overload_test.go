package member_test

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
	"github.com/muster/muster/server/member"
)

func TestAConnectionOverTheLimitIsToldWhy(t *testing.T) {
	endpoint, ctx := startLimited(t, 1, func(cfg *member.Config) { cfg.Port.Connections = 1 }), membertest.Context(t)
	first := clientOf(t, endpoint)
	require.NoError(t, first.Set(ctx, "k", nil))

	_, err := musterrpc.NewStoreServiceClient(membertest.Dial(t, endpoint)).Get(ctx, &pb.GetRequest{Key: []byte("k")})
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	assert.ErrorContains(t, err, "--max-connections")
	_, err = etcdserverpb.NewKVClient(membertest.Dial(t, endpoint)).Range(ctx, &etcdserverpb.RangeRequest{Key: []byte("k")})
	assert.Equal(t, rpctypes.ErrTooManyRequests, rpctypes.Error(err))
	code, answer := postJSON(t, endpoint, "/v3/kv/range", strings.NewReader(`{"key": "aw=="}`))
	assert.Equal(t, http.StatusTooManyRequests, code)
	assert.Contains(t, answer, "limit of 1 connections")
	assert.GreaterOrEqual(t, metricAt(t, endpoint, "muster_connections_refused_total"), 3.0, "a monitor is still answered")

	second := clientOf(t, endpoint)
	require.Eventually(t, func() bool { return strings.Contains(fmt.Sprint(second.Trouble()), "--max-connections") }, membertest.Timeout, membertest.Poll)
	require.NoError(t, first.Set(ctx, "k", nil))
	require.NoError(t, first.Close())
	require.NoError(t, second.Set(ctx, "k", nil))
}

func TestOneConnectionHasOnlySoManyCallsAndEndsWhenIdle(t *testing.T) {
	endpoint := startLimited(t, 1, func(cfg *member.Config) { cfg.Port.Streams, cfg.Port.Idle = 2, time.Second })
	ctx, conn := membertest.Context(t), membertest.Dial(t, endpoint)
	store, answers := musterrpc.NewStoreServiceClient(conn), make(chan error)
	const calls = 6
	for range calls {
		go func() {
			_, err := store.Get(ctx, &pb.GetRequest{Key: []byte("k"), Wait: true})
			answers <- err
		}()
	}
	awaitMetric(t, endpoint, "muster_waits_parked", 2)
	other := clientOf(t, endpoint)
	require.NoError(t, other.Set(ctx, "other", nil))
	assert.EqualValues(t, 2, metricAt(t, endpoint, "muster_waits_parked"))
	require.NoError(t, other.Set(ctx, "k", nil))
	for range calls {
		require.NoError(t, <-answers)
	}
	require.True(t, conn.WaitForStateChange(ctx, connectivity.Ready), "the idle connection was kept")
	_, err := store.Get(ctx, &pb.GetRequest{Key: []byte("k")})
	require.NoError(t, err)
}

func TestScansWaitForAClientThatTakesNoReplies(t *testing.T) {
	const scans, reads = 180, `muster_request_duration_seconds_count{kind="read"}`
	endpoint := startLimited(t, 1, func(*member.Config) {})
	ctx := membertest.Context(t)
	other := clientOf(t, endpoint)
	require.NoError(t, other.Set(ctx, "p/k", make([]byte, 1<<20)))
	stream, err := musterrpc.NewStreamServiceClient(membertest.Dial(t, endpoint)).Calls(ctx)
	require.NoError(t, err)
	batch := &pb.CallBatch{}
	for id := range uint64(scans) {
		batch.Calls = append(batch.Calls, &pb.Call{Id: id + 1, Request: ops.Batch(ops.Range(&pb.RangeOp{Key: []byte("p"), End: []byte("q")}))})
	}
	require.NoError(t, stream.Send(batch))

	// 8 MiB of replies, those being built, and those in gRPC's windows.
	require.Eventually(t, func() bool { return metricAt(t, endpoint, reads) >= 8 }, membertest.Timeout, membertest.Poll)
	for range 20 {
		require.NoError(t, other.Set(ctx, "other", nil))
	}
	assert.Less(t, metricAt(t, endpoint, reads), 60.0)
	for answered := 0; answered < scans; {
		replies, err := stream.Recv()
		require.NoError(t, err)
		for _, reply := range replies.GetReplies() {
			require.Len(t, ops.First(reply.GetResponse()).GetKvs(), 1)
			answered++
		}
	}
}

func TestUnfinishedHTTPBodiesAreDroppedOnceMemoryIsExhausted(t *testing.T) {
	t.Parallel()
	endpoint, fill := startWithMemory(t, 1)
	stalled := dialTCP(t, endpoint)
	_, err := fmt.Fprintf(stalled, "POST /v3/kv/put HTTP/1.1\r\nHost: muster\r\nContent-Length: %d\r\n\r\n{\"value\": \"%s",
		30<<20, strings.Repeat("A", 20<<20))
	require.NoError(t, err)
	fill(80)
	awaitMetric(t, endpoint, droppedMetric, 1)
	code, _ := postJSON(t, endpoint, "/v3/kv/deleterange", strings.NewReader(`{"key": "aw=="}`))
	assert.Equal(t, http.StatusOK, code)
}

func TestAnHTTPClientThatStopsReadingIsDropped(t *testing.T) {
	endpoint, ctx := startLimited(t, 1, func(cfg *member.Config) { cfg.Port.Idle = 500 * time.Millisecond }), membertest.Context(t)
	c, deaf := clientOf(t, endpoint), dialTCP(t, endpoint)
	const watch = `{"create_request": {"key": "aw=="}}`
	_, err := fmt.Fprintf(deaf, "POST /v3/watch HTTP/1.1\r\nHost: muster\r\nContent-Length: %d\r\n\r\n%s", len(watch), watch)
	require.NoError(t, err)
	awaitMetric(t, endpoint, "etcd_debugging_mvcc_watcher_total", 1)
	for range 2 { // more than the sockets hold
		require.NoError(t, c.Set(ctx, "k", make([]byte, 8<<20)))
	}
	awaitMetric(t, endpoint, "etcd_debugging_mvcc_watcher_total", 0)
}

func TestMalformedJSONOnAStreamIsNamed(t *testing.T) {
	endpoint := startLimited(t, 1, func(*member.Config) {})
	for path, good := range map[string]string{"/v3/watch": `{"create_request": {"key": "aw=="}}`, "/v3/lease/keepalive": `{"ID": "7"}`} {
		for _, bad := range []string{`{"create_request": `, `not json`, `{"create_request": 5, "ID": "x"}`} {
			code, answer := postJSON(t, endpoint, path, strings.NewReader(bad))
			assert.Equal(t, http.StatusBadRequest, code, "%s: %s", path, bad)
			assert.Contains(t, answer, "cannot read the request as JSON")
		}

		// Requests and answers take turns, until a request is malformed.
		ctx, cancel := context.WithCancel(membertest.Context(t))
		defer cancel()
		later, more := io.Pipe()
		defer more.Close()
		req, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+endpoint+path, io.MultiReader(strings.NewReader(good), later))
		require.NoError(t, err)
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		defer resp.Body.Close()
		answers := bufio.NewReader(resp.Body)
		for _, turn := range [][2]string{{"", `"result"`}, {good, `"result"`}, {"}", "cannot read the request as JSON"}} {
			_, err = io.WriteString(more, turn[0]+"\n")
			require.NoError(t, err)
			answer, err := answers.ReadString('\n')
			require.NoError(t, err)
			assert.Contains(t, answer, turn[1])
		}
	}
}
