package member_test

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/tools/testbed/eggrollclient"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
	"github.com/muster/muster/server"
	"github.com/muster/muster/server/member"
)

// startLimited starts the first member of a cluster, which has a quorum only if it is alone.
func startLimited(t *testing.T, size int, limit func(*member.Config)) (endpoint string) {
	configs, err := member.Loopback(t.Context(), size, 0, t.TempDir())
	require.NoError(t, err)
	limit(&configs[0])
	members, err := member.StartAll(t.Context(), configs)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, member.CloseAll(members)) })
	require.NoError(t, member.CloseAll(members[1:]))
	return members[0].Endpoints()[0]
}

func clientOf(t *testing.T, endpoint string) *client.Client {
	return membertest.Connect(t, client.Config{Endpoints: []string{endpoint}})
}

func postJSON(t *testing.T, endpoint, path string, body io.Reader) (code int, answer string) {
	req, err := http.NewRequestWithContext(membertest.Context(t), http.MethodPost, "http://"+endpoint+path, body)
	require.NoError(t, err)
	req.Close = true
	resp, err := http.DefaultClient.Do(req)
	require.NoError(t, err)
	defer resp.Body.Close()
	text, err := io.ReadAll(resp.Body)
	require.NoError(t, err)
	return resp.StatusCode, string(text)
}

// metricAt returns one series, named with its labels, or -1 if there is none.
func metricAt(t *testing.T, endpoint, series string) float64 {
	_, page := httpGet(t, endpoint, "/metrics")
	for line := range strings.Lines(page) {
		if text, found := strings.CutPrefix(line, series+" "); found {
			value, err := strconv.ParseFloat(strings.TrimSpace(text), 64)
			require.NoError(t, err)
			return value
		}
	}
	return -1
}

func awaitMetric(t *testing.T, endpoint, series string, want float64) {
	t.Helper()
	for deadline := time.Now().Add(membertest.Patience); metricAt(t, endpoint, series) != want; time.Sleep(membertest.Poll) {
		require.True(t, time.Now().Before(deadline), "%s did not become %v", series, want)
	}
}

func TestAFullStoreRefusesOnEveryFrontEndAndResumes(t *testing.T) {
	t.Parallel()
	const quota = 64 << 10
	cluster := membertest.Start(t, 3, func(cfg *server.Config) { cfg.Limits.QuotaBytes = quota })
	endpoint, ctx := cluster.Endpoints()[(cluster.Leader()+1)%3], membertest.Context(t)
	c, conn := clientOf(t, endpoint), membertest.Dial(t, endpoint)
	kv, maintenance := etcdserverpb.NewKVClient(conn), etcdserverpb.NewMaintenanceClient(conn)
	lease, err := c.Grant(ctx, time.Minute)
	require.NoError(t, err)
	require.NoError(t, c.Set(ctx, "large", make([]byte, quota)))

	err = c.Set(ctx, "k", nil)
	assert.ErrorIs(t, err, client.ErrNoSpace)
	assert.ErrorContains(t, err, "64 KiB")
	_, err = musterrpc.NewStoreServiceClient(conn).Set(ctx, &pb.SetRequest{Key: []byte("k")})
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	_, err = kv.Put(ctx, &etcdserverpb.PutRequest{Key: []byte("k")})
	assert.Equal(t, rpctypes.ErrNoSpace, rpctypes.Error(err))
	code, answer := postJSON(t, endpoint, "/v3/lease/grant", strings.NewReader(`{"TTL": 5}`))
	assert.Equal(t, http.StatusTooManyRequests, code)
	assert.Contains(t, answer, "database space exceeded")
	assert.ErrorContains(t, eggrollclient.Store{Conn: conn, Prefix: "job"}.Set(ctx, "k", []byte("v")), "the store is full")

	alarms, err := maintenance.Alarm(ctx, &etcdserverpb.AlarmRequest{})
	require.NoError(t, err)
	require.Len(t, alarms.GetAlarms(), 1)
	assert.Equal(t, etcdserverpb.AlarmType_NOSPACE, alarms.GetAlarms()[0].GetAlarm())
	assert.EqualValues(t, 5, metricAt(t, endpoint, `muster_request_errors_total{code="no_space"}`))
	assert.EqualValues(t, quota, metricAt(t, endpoint, "etcd_server_quota_backend_bytes"))
	code, _ = httpGet(t, endpoint, "/readyz")
	assert.Equal(t, http.StatusOK, code, "a load balancer must go on sending the deletes")

	_, err = c.Renew(ctx, lease)
	require.NoError(t, err)
	large, err := c.Get(ctx, "large")
	require.NoError(t, err)
	assert.Len(t, large.Value, quota)
	_, err = kv.DeleteRange(ctx, &etcdserverpb.DeleteRangeRequest{Key: []byte("large")})
	require.NoError(t, err)
	require.NoError(t, c.Set(ctx, "k", nil))
	assert.Zero(t, metricAt(t, endpoint, `muster_alarm{kind="nospace"}`))
}

func TestWatchesWaitsAndLeasesAreRefusedPastTheirLimits(t *testing.T) {
	t.Parallel()
	endpoint := startLimited(t, 1, func(cfg *member.Config) { cfg.Server.Limits = server.Limits{Watchers: 1, Waiters: 1, Leases: 1} })
	ctx, c, conn := membertest.Context(t), clientOf(t, endpoint), membertest.Dial(t, endpoint)

	watcher, err := c.Watch(ctx, "k", client.WatchOptions{})
	require.NoError(t, err)
	_, err = c.Watch(ctx, "k", client.WatchOptions{})
	assert.ErrorIs(t, err, client.ErrTooMany)
	assert.ErrorContains(t, err, "--max-watchers")
	stream, err := etcdserverpb.NewWatchClient(conn).Watch(ctx)
	require.NoError(t, err)
	create := &etcdserverpb.WatchRequest_CreateRequest{CreateRequest: &etcdserverpb.WatchCreateRequest{Key: []byte("k")}}
	require.NoError(t, stream.Send(&etcdserverpb.WatchRequest{RequestUnion: create}))
	refusal, err := stream.Recv()
	require.NoError(t, err)
	assert.True(t, refusal.GetCanceled())
	assert.Contains(t, refusal.GetCancelReason(), rpctypes.ErrTooManyRequests.Error())
	watcher.Close()
	awaitMetric(t, endpoint, "etcd_debugging_mvcc_watcher_total", 0)
	_, err = c.Watch(ctx, "k", client.WatchOptions{})
	require.NoError(t, err)

	woken := make(chan error, 1)
	go func() { woken <- c.Wait(ctx, "k") }()
	awaitMetric(t, endpoint, "muster_waits_parked", 1)
	err = c.Wait(ctx, "other")
	assert.ErrorIs(t, err, client.ErrTooMany)
	assert.ErrorContains(t, err, "--max-waiters")
	_, err = eggrollclient.Store{Conn: conn, Prefix: "job"}.Get(ctx, "other", time.Minute)
	assert.ErrorContains(t, err, "--max-waiters")
	require.NoError(t, c.Set(ctx, "k", nil))
	require.NoError(t, <-woken)

	_, err = c.Grant(ctx, time.Minute)
	require.NoError(t, err)
	_, err = etcdserverpb.NewLeaseClient(conn).LeaseGrant(ctx, &etcdserverpb.LeaseGrantRequest{TTL: 5})
	assert.Equal(t, rpctypes.ErrTooManyRequests, rpctypes.Error(err))
}

func TestAMemberWithoutAQuorumHoldsOnlySoManyCalls(t *testing.T) {
	t.Parallel()
	const calls, held = 20, 3
	endpoint := startLimited(t, 3, func(cfg *member.Config) { cfg.Server.Limits.PendingBytes = held*(4<<10) + 1000 })
	ctx, cancel := context.WithCancel(membertest.Context(t))
	defer cancel()
	kv, answers := etcdserverpb.NewKVClient(membertest.Dial(t, endpoint)), make(chan error, calls)
	for i := range calls {
		go func() {
			_, err := kv.Range(ctx, &etcdserverpb.RangeRequest{Key: fmt.Append(nil, i)})
			answers <- rpctypes.Error(err)
		}()
	}
	for range calls - held {
		require.Equal(t, rpctypes.ErrTooManyRequests, <-answers)
	}
	cancel()
	awaitMetric(t, endpoint, "muster_pending_bytes", 0)
	assert.EqualValues(t, calls-held, metricAt(t, endpoint, `muster_request_errors_total{code="busy"}`))
}
