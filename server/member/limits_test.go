package member_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"slices"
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
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/eggrollclient"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/util/memlimit"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
	"github.com/muster/muster/server"
	"github.com/muster/muster/server/member"
)

// startLimited starts the first member of a cluster, which has a quorum only if it is alone.
func startLimited(t *testing.T, size int, limit func(*member.Config)) (endpoint string) {
	configs, err := member.Loopback(t.Context(), size, t.TempDir())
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
	for deadline := time.Now().Add(membertest.Timeout); metricAt(t, endpoint, series) != want; time.Sleep(membertest.Poll) {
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

// startWithMemory has no measurement of the heap, which is the test's too. The test says how full memory is.
func startWithMemory(t *testing.T, size int) (endpoint string, fill func(percent int64)) {
	const limitBytes = 128 << 20
	memory := memlimit.New(limitBytes)
	endpoint = startLimited(t, size, func(cfg *member.Config) { cfg.Server.Limits.Memory = memory })
	return endpoint, func(percent int64) { memory.Observe(limitBytes/100*percent, 0) }
}

func TestAMemberWithoutAQuorumHoldsOnlySoManyCalls(t *testing.T) {
	t.Parallel()
	const calls, held = 300, 256
	endpoint, fill := startWithMemory(t, 3)
	fill(66)
	ctx := membertest.Context(t)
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
	assert.EqualValues(t, calls-held, metricAt(t, endpoint, `muster_request_errors_total{code="busy"}`))
}

func TestAMemberNearItsMemoryLimitShedsGrowthButNoRenewalOrDelete(t *testing.T) {
	t.Parallel()
	endpoint, fill := startWithMemory(t, 1)
	ctx, c := membertest.Context(t), clientOf(t, endpoint)
	kv := etcdserverpb.NewKVClient(membertest.Dial(t, endpoint))
	assert.EqualValues(t, 32<<20, metricAt(t, endpoint, "etcd_server_quota_backend_bytes"))
	lease, err := c.Grant(ctx, time.Minute)
	require.NoError(t, err)

	// In a burst, etcd's clients are refused, and the Go client's write is applied once, later.
	fill(66)
	_, err = kv.Put(ctx, &etcdserverpb.PutRequest{Key: []byte("k")})
	require.Equal(t, rpctypes.ErrTooManyRequests, rpctypes.Error(err))
	add := c.Start(ctx, ops.Batch(ops.Add([]byte("n"), 1, pb.AddOp_ENCODING_DECIMAL)))
	awaitAtLeast(t, endpoint, `muster_request_errors_total{code="busy"}`, 3)
	_, err = c.Renew(ctx, lease)
	require.NoError(t, err)
	_, err = kv.DeleteRange(ctx, &etcdserverpb.DeleteRangeRequest{Key: []byte("k")})
	require.NoError(t, err)
	fill(0)
	added, err := add()
	require.NoError(t, err)
	assert.EqualValues(t, 1, ops.First(added).GetSum())

	// If memory stays short, the member is full. A delete goes on behind the refused write.
	fill(66)
	put := c.Start(ctx, ops.Batch(ops.Put([]byte("k"), nil, 0)))
	deleted, err := c.Do(ctx, ops.Batch(ops.Delete([]byte("n"))))
	require.NoError(t, err)
	assert.EqualValues(t, 1, ops.First(deleted).GetCount())
	_, err = put()
	assert.ErrorIs(t, err, client.ErrNoSpace)
	assert.ErrorContains(t, err, "--memory-limit of 128 MiB")
	assert.EqualValues(t, 1, metricAt(t, endpoint, `muster_alarm{kind="nospace"}`))
	_, err = c.Watch(ctx, "k", client.WatchOptions{})
	assert.ErrorIs(t, err, client.ErrTooMany)
	_, err = kv.Range(ctx, largeRange)
	require.NoError(t, err)
	_, err = c.Do(ctx, ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
		Id: "run", Lease: int64(lease), Settings: &pb.RunSettings{MinNodes: 2, MaxNodes: 2, JoinTimeoutMs: 60_000},
		Offer: &pb.NodeOffer{Host: "h", Address: "10.0.0.1", Port: 1, Ranks: 1},
	}}}))
	require.NoError(t, err, "a job must be able to form its next round")

	// Memory has been high all along, but the member is no longer full. Large writes go in one by one.
	fill(60)
	large := ops.Batch(ops.Put([]byte("k"), make([]byte, 64<<10), 0))
	for _, wait := range []func() (*pb.Response, error){
		c.Start(ctx, large), c.Start(ctx, large), c.Start(ctx, large), c.Start(ctx, ops.Batch(ops.Delete([]byte("k")))),
	} {
		_, err = wait()
		require.NoError(t, err)
	}
	assert.Zero(t, metricAt(t, endpoint, `muster_alarm{kind="nospace"}`))
}

func TestAStoreOverTheDefaultQuotaOpensWholeAndRefusesToGrow(t *testing.T) {
	t.Parallel()
	const keys, valueBytes = 5, 1 << 20
	dir, ctx := t.TempDir(), membertest.Context(t)
	start := func(memory *memlimit.Limit) (*member.Member, *client.Client) {
		configs, err := member.Loopback(ctx, 1, dir)
		require.NoError(t, err)
		configs[0].Server.Limits.Memory = memory
		m, err := member.Start(ctx, configs[0])
		require.NoError(t, err)
		t.Cleanup(func() { require.NoError(t, m.Close()) })
		return m, clientOf(t, m.Endpoints()[0])
	}
	m, c := start(nil)
	for i := range keys {
		require.NoError(t, c.Set(ctx, fmt.Sprint("k", i), make([]byte, valueBytes)))
	}
	lease, err := c.Grant(ctx, time.Hour)
	require.NoError(t, err)
	require.NoError(t, c.Close())
	require.NoError(t, m.Close())

	_, c = start(memlimit.New(16 << 20))
	for i := range keys {
		kv, err := c.Get(ctx, fmt.Sprint("k", i))
		require.NoError(t, err)
		require.Len(t, kv.Value, valueBytes)
	}
	err = c.Set(ctx, "new", nil)
	assert.ErrorIs(t, err, client.ErrNoSpace)
	assert.ErrorContains(t, err, "4.0 MiB")
	_, err = c.Renew(ctx, lease)
	require.NoError(t, err)
	_, err = c.Do(ctx, ops.Batch(ops.Delete([]byte("k0")), ops.Delete([]byte("k1"))))
	require.NoError(t, err)
	require.NoError(t, c.Set(ctx, "new", nil))
}

func TestAResultThatIsTooLargeForMemoryIsRefused(t *testing.T) {
	t.Parallel()
	endpoint, _ := startWithMemory(t, 1)
	ctx, c := membertest.Context(t), clientOf(t, endpoint)
	puts := []*pb.Op{ops.Put([]byte("large"), make([]byte, 1<<20), 0)}
	for i := range 66_000 {
		puts = append(puts, ops.Put(fmt.Append(nil, "k", i), nil, 0))
	}
	_, err := c.Do(ctx, ops.Batch(puts...))
	require.NoError(t, err)

	_, err = c.Do(ctx, ops.Batch(slices.Repeat([]*pb.Op{ops.Get([]byte("large"))}, 100)...))
	assert.ErrorIs(t, err, client.ErrTooLarge)
	kv := etcdserverpb.NewKVClient(membertest.Dial(t, endpoint))
	_, err = kv.Range(ctx, largeRange)
	assert.ErrorContains(t, err, "ask for it in pages")
	page, err := kv.Range(ctx, &etcdserverpb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l"), Limit: 1000})
	require.NoError(t, err)
	assert.Len(t, page.GetKvs(), 1000)
}

func TestARequestOfTooManyPartsIsRefusedBeforeItIsDecoded(t *testing.T) {
	endpoint, ctx := startLimited(t, 1, func(*member.Config) {}), membertest.Context(t)
	const parts = 2 << 20
	txn := &etcdserverpb.TxnRequest{}
	txn.ProtoReflect().SetUnknown(bytes.Repeat([]byte{0x12, 0}, parts)) // empty steps
	kv := etcdserverpb.NewKVClient(membertest.Dial(t, endpoint))
	body := `{"success": [` + strings.Repeat("{},", parts) + `{}]}`
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	_, err := kv.Txn(ctx, txn)
	assert.Equal(t, codes.InvalidArgument, status.Code(err))
	assert.ErrorContains(t, err, "messages and list items")
	code, answer := postJSON(t, endpoint, "/v3/kv/txn", strings.NewReader(body))
	assert.Equal(t, http.StatusBadRequest, code)
	assert.Contains(t, answer, "messages and list items")
	runtime.ReadMemStats(&after)
	assert.Less(t, after.Mallocs-before.Mallocs, uint64(parts/10))
}
