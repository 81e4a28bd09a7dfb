package eggroll_test

import (
	"bytes"
	"context"
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/eggrollclient"
	"github.com/muster/muster/internal/testkit/membertest"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
)

// start connects to the client port of a new member.
func start(t *testing.T) (*membertest.Cluster, *grpc.ClientConn) {
	t.Helper()
	cluster := membertest.Start(t, 1)
	conn := membertest.Dial(t, cluster.Endpoints()[0])
	return cluster, conn
}

func requireStatus(t *testing.T, err error, code codes.Code, text string) {
	t.Helper()
	require.Equal(t, code, status.Code(err), "%v", err)
	require.ErrorContains(t, err, text)
}

func requireValue(t *testing.T, store eggrollclient.Store, key string, want []byte) {
	t.Helper()
	got, err := store.Get(t.Context(), key, 0)
	require.NoError(t, err)
	require.True(t, bytes.Equal(want, got), "%s is %.40q, not %.40q", key, got, want)
}

func TestSetAndGet(t *testing.T) {
	_, conn := start(t)
	store, ctx := eggrollclient.Store{Conn: conn, Prefix: "job"}, t.Context()
	for _, timeout := range []time.Duration{-time.Second, 0, 20 * time.Millisecond} {
		_, err := store.Get(ctx, "k", timeout)
		require.ErrorIs(t, err, eggrollclient.ErrTimeout)
	}
	for _, value := range [][]byte{make([]byte, request.MaxValueBytes), nil, []byte("\x00\xff")} {
		require.NoError(t, store.Set(ctx, "k", value))
		requireValue(t, store, "k", value)
	}
	_, err := store.Get(ctx, "k", time.Nanosecond)
	require.NoError(t, err, "a key that exists is found however short the timeout")
	requireStatus(t, store.Set(ctx, "k", make([]byte, request.MaxValueBytes+1)), codes.Internal, "over the limit of 8388608")
}

func TestGetBlocksThroughADestroy(t *testing.T) {
	cluster, conn := start(t)
	store, ctx := eggrollclient.Store{Conn: conn, Prefix: "job"}, t.Context()
	got := make(chan string, 1)
	go func() {
		value, err := store.Get(ctx, "k", 24*time.Hour)
		assert.NoError(t, err)
		got <- string(value)
	}()
	require.Eventually(t, func() bool {
		resp, _ := cluster.Server(0).Do(ctx, &pb.Request{Body: &pb.Request_ListWaits{ListWaits: &pb.ListWaits{}}})
		blocked := resp.GetWaits().GetBlocked()
		return len(blocked) == 1 && blocked[0].GetWaiter() == "127.0.0.1"
	}, membertest.Timeout, membertest.Poll)
	_, err := store.Destroy(ctx)
	require.NoError(t, err)
	require.NoError(t, store.Set(ctx, "k", []byte("v")))
	assert.Equal(t, "v", <-got)
}

func TestAddIsBigEndian(t *testing.T) {
	_, conn := start(t)
	store, ctx := eggrollclient.Store{Conn: conn, Prefix: "job"}, t.Context()
	for _, step := range [][2]int64{{math.MaxInt64, math.MaxInt64}, {1, math.MinInt64}, {math.MaxInt64 - 1, -2}} {
		sum, err := store.Add(ctx, "n", step[0])
		require.NoError(t, err)
		assert.Equal(t, step[1], sum)
	}
	requireValue(t, store, "n", []byte("\xff\xff\xff\xff\xff\xff\xff\xfe"))

	require.NoError(t, store.Set(ctx, "n", []byte("7")))
	_, err := store.Add(ctx, "n", 1)
	requireStatus(t, err, codes.Internal, "job/rendezvous/add: ")
	requireValue(t, store, "n", []byte("7"))
}

func TestPrefixesAreIndependent(t *testing.T) {
	_, conn := start(t)
	prefixes, ctx := []string{"", "%", "a", "a/b", "a%2Fb", "ab"}, t.Context()
	for _, prefix := range prefixes {
		for _, key := range []string{"", "b/k", "k"} {
			sum, err := eggrollclient.Store{Conn: conn, Prefix: prefix}.Add(ctx, key, 1)
			require.NoError(t, err)
			assert.EqualValues(t, 1, sum, "%q %q", prefix, key)
		}
	}
	for _, prefix := range prefixes {
		count, err := eggrollpb.NewDeepspeedRendezvousStoreClient(conn).NumKeys(ctx, &eggrollpb.StoreNumKeysRequest{Prefix: prefix})
		require.NoError(t, err)
		assert.EqualValues(t, 3, count.GetNumKeys(), "%q", prefix)
		for _, want := range []bool{true, false} {
			existed, err := eggrollclient.Store{Conn: conn, Prefix: prefix}.Destroy(ctx)
			require.NoError(t, err)
			assert.Equal(t, want, existed, "%q", prefix)
		}
	}
}

func TestDeclaredService(t *testing.T) {
	_, conn := start(t)
	service, ctx := eggrollpb.NewDeepspeedRendezvousStoreClient(conn), t.Context()
	swap := func(expect, update string) error {
		_, err := service.CompareAndSet(ctx, &eggrollpb.StoreCompareAndSetRequest{Prefix: "job", Key: "k", Expect: expect, Update: update})
		return err
	}
	wait := func(ctx context.Context, timeout time.Duration) error {
		_, err := service.Wait(ctx, &eggrollpb.StoreWaitRequest{Prefix: "job", Key: "k", Timeout: durationpb.New(timeout)})
		return err
	}

	requireStatus(t, swap("old", "new"), codes.FailedPrecondition, `"k" does not hold the expected value`)
	requireStatus(t, wait(ctx, 10*time.Millisecond), codes.DeadlineExceeded, `"k" was not set within 10ms`)
	short, cancel := context.WithTimeout(ctx, 20*time.Millisecond)
	defer cancel()
	assert.Equal(t, codes.DeadlineExceeded, status.Code(wait(short, time.Hour)))

	require.NoError(t, swap("", "a"))
	requireStatus(t, swap("", "b"), codes.FailedPrecondition, "left as it is")
	require.NoError(t, swap("a", ""))
	require.NoError(t, swap("", "c"))
	require.NoError(t, wait(ctx, 0))
	requireValue(t, eggrollclient.Store{Conn: conn, Prefix: "job"}, "k", []byte("c"))

	_, err := service.Add(ctx, &eggrollpb.StoreAddRequest{Prefix: "job", Key: []byte("k"), Amount: 1})
	assert.Equal(t, codes.FailedPrecondition, status.Code(err))
	for _, want := range []bool{true, false} {
		deleted, err := service.DeleteKey(ctx, &eggrollpb.StoreDeleteKeyRequest{Prefix: "job", Key: "k"})
		require.NoError(t, err)
		assert.Equal(t, want, deleted.GetSuccess())
	}
}

// The inner messages are written out, so that a change to the schema cannot
// change both sides at once.
func TestEnvelopeOnTheWire(t *testing.T) {
	_, conn := start(t)
	call := func(uri string, args ...[]byte) (*eggrollpb.CommandResponse, error) {
		resp := &eggrollpb.CommandResponse{}
		req := &eggrollpb.CommandRequest{Id: "the same every time", Uri: uri, Args: args}
		return resp, conn.Invoke(t.Context(), "/com.webank.eggroll.core.command.CommandService/call", req, resp)
	}
	const root, prefix = "v1/cluster-manager/job/rendezvous/", "\x0a\x01p"
	for _, step := range [][3]string{
		{"set", prefix + "\x12\x01k\x1a\x01v", ""},
		{"get", prefix + "\x12\x01k\x1a\x02\x08\x01", "\x0a\x01v"},
		{"get", prefix + "\x12\x01n", "\x10\x01"},
		{"add", prefix + "\x12\x01n\x18\x05", "\x08\x05"},
		{"add", prefix + "\x12\x01n\x18\x05", "\x08\x0a"},
		{"destroy", prefix, "\x08\x01"},
	} {
		resp, err := call(root+step[0], []byte(step[1]))
		require.NoError(t, err)
		assert.Equal(t, "the same every time", resp.GetId())
		require.Len(t, resp.GetResults(), 1)
		assert.Equal(t, step[2], string(resp.GetResults()[0]))
	}

	_, err := call("v1/cluster-manager/job/nothing", nil)
	requireStatus(t, err, codes.Internal, `does not serve the Eggroll command "v1/cluster-manager/job/nothing"`)
	_, err = call(root + "set")
	requireStatus(t, err, codes.Internal, "args is empty")
	_, err = call(root+"set", []byte("\xff"))
	requireStatus(t, err, codes.Internal, "args[0] is not a StoreSetRequest")
}
