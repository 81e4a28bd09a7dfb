package native_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/grpcerr"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// TestStoreService talks to a follower, so that every write is forwarded.
func TestStoreService(t *testing.T) {
	cluster := membertest.Start(t, 3)
	conn := membertest.Dial(t, cluster.Endpoints()[(cluster.Leader()+1)%3])
	for name, check := range map[string]func(context.Context, *testing.T, musterrpc.StoreServiceClient, []byte){
		"keys": checkKeys, "cas": checkCompareAndSet, "pages": checkPages, "leases": checkLeases, "refusals": checkRefusals,
		"barriers": checkBarriers,
	} {
		t.Run(name, func(t *testing.T) {
			check(membertest.Context(t), t, musterrpc.NewStoreServiceClient(conn), []byte(name))
		})
	}
}

func checkKeys(ctx context.Context, t *testing.T, store musterrpc.StoreServiceClient, prefix []byte) {
	key, awaited := []byte("k"), make(chan *pb.KeyValue, 1)
	go func() {
		got, _ := store.Get(ctx, &pb.GetRequest{Prefix: prefix, Key: []byte("late"), Wait: true})
		awaited <- got.GetKv()
	}()
	sum, err := store.Add(ctx, &pb.AddRequest{Prefix: prefix, Key: key, Delta: 4})
	require.NoError(t, err)
	assert.EqualValues(t, 4, sum.GetSum())
	appended, err := store.Append(ctx, &pb.AppendRequest{Prefix: prefix, Key: key, Value: []byte("2")})
	require.NoError(t, err)
	assert.EqualValues(t, 2, appended.GetLength())
	got, err := store.Get(ctx, &pb.GetRequest{Key: []byte("keys/k")})
	require.NoError(t, err)
	assert.Equal(t, "42", string(got.GetKv().GetValue()))

	set, err := store.Set(ctx, &pb.SetRequest{Prefix: prefix, Key: []byte("late")})
	require.NoError(t, err)
	assert.Equal(t, set.GetRevision(), (<-awaited).GetModRevision())
	_, err = store.Wait(ctx, &pb.WaitRequest{Prefix: prefix, Keys: [][]byte{key, []byte("late")}})
	require.NoError(t, err)

	deleted, err := store.Delete(ctx, &pb.DeleteRequest{Prefix: prefix, Key: key})
	require.NoError(t, err)
	assert.EqualValues(t, 1, deleted.GetDeleted())
	several, err := store.MultiGet(ctx, &pb.MultiGetRequest{Prefix: prefix, Keys: [][]byte{key, []byte("late")}})
	require.NoError(t, err)
	assert.Equal(t, key, several.GetKvs()[0].GetKey())
	assert.Equal(t, []int64{0, 1}, []int64{several.GetKvs()[0].GetVersion(), several.GetKvs()[1].GetVersion()})
	txn, err := store.Txn(ctx, &pb.TxnRequest{Prefix: prefix, Txn: &pb.Txn{Compares: []*pb.Compare{ops.Absent([]byte("late"))}}})
	require.NoError(t, err)
	assert.False(t, txn.GetResult().GetSucceeded())
	view, err := store.Status(ctx, &pb.GetStatus{})
	require.NoError(t, err)
	assert.Len(t, view.GetMembers(), 3)
}

func checkCompareAndSet(ctx context.Context, t *testing.T, store musterrpc.StoreServiceClient, prefix []byte) {
	for _, step := range []struct {
		req     *pb.CompareAndSetRequest
		swapped bool
		current string
	}{
		{&pb.CompareAndSetRequest{Condition: &pb.CompareAndSetRequest_Expected{}, Value: []byte("a")}, false, ""},
		{&pb.CompareAndSetRequest{Condition: &pb.CompareAndSetRequest_Absent{Absent: true}, Value: []byte("b")}, true, "b"},
		{&pb.CompareAndSetRequest{Condition: &pb.CompareAndSetRequest_Absent{Absent: true}, Value: []byte("c")}, false, "b"},
		{&pb.CompareAndSetRequest{Condition: &pb.CompareAndSetRequest_Expected{Expected: []byte("b")}, Value: []byte("d")}, true, "d"},
	} {
		step.req.Prefix, step.req.Key = prefix, []byte("k")
		resp, err := store.CompareAndSet(ctx, step.req)
		require.NoError(t, err)
		assert.Equal(t, step.swapped, resp.GetSwapped())
		assert.Equal(t, step.current, string(resp.GetCurrent().GetValue()))
	}
}

func checkPages(ctx context.Context, t *testing.T, store musterrpc.StoreServiceClient, prefix []byte) {
	entries := []*pb.MultiSetRequest_Entry{{Key: []byte("a")}, {Key: []byte("b")}, {Key: []byte("c")}}
	_, err := store.MultiSet(ctx, &pb.MultiSetRequest{Prefix: prefix, Entries: entries})
	require.NoError(t, err)
	first, err := store.List(ctx, &pb.ListRequest{Prefix: prefix, PageSize: 2})
	require.NoError(t, err)
	assert.Len(t, first.GetKvs(), 2)

	deleted, err := store.DeletePrefix(ctx, &pb.DeletePrefixRequest{Prefix: prefix})
	require.NoError(t, err)
	assert.EqualValues(t, 3, deleted.GetDeleted())
	last, err := store.List(ctx, &pb.ListRequest{Prefix: prefix, FromKey: first.GetNextKey(), Revision: first.GetRevision()})
	require.NoError(t, err)
	require.Len(t, last.GetKvs(), 1)
	assert.Equal(t, "c", string(last.GetKvs()[0].GetKey()))
	assert.Equal(t, first.GetRevision(), last.GetRevision())
	assert.Empty(t, last.GetNextKey())
}

func checkLeases(ctx context.Context, t *testing.T, store musterrpc.StoreServiceClient, prefix []byte) {
	numKeys := func() int64 {
		resp, err := store.NumKeys(ctx, &pb.NumKeysRequest{Prefix: prefix})
		require.NoError(t, err)
		return resp.GetCount()
	}
	lease, err := store.Grant(ctx, &pb.LeaseGrant{TtlMs: 600_000})
	require.NoError(t, err)
	_, err = store.Set(ctx, &pb.SetRequest{Prefix: prefix, Key: []byte("k"), Lease: lease.GetId()})
	require.NoError(t, err)
	renewed, err := store.Renew(ctx, &pb.LeaseRenew{Id: lease.GetId()})
	require.NoError(t, err)
	assert.EqualValues(t, 600_000, renewed.GetTtlMs())
	assert.EqualValues(t, 1, numKeys())
	_, err = store.Revoke(ctx, &pb.LeaseRevoke{Id: lease.GetId()})
	require.NoError(t, err)
	assert.Zero(t, numKeys())
}

func checkRefusals(ctx context.Context, t *testing.T, store musterrpc.StoreServiceClient, prefix []byte) {
	errorOf := func(_ any, err error) error { return err }
	tooLong := make([]byte, request.MaxValueBytes+1)
	full := &pb.MultiSetRequest_Entry{Value: tooLong[1:]}
	for want, errs := range map[pb.Code][]error{
		pb.Code_CODE_KEY_NOT_FOUND:   {errorOf(store.Get(ctx, &pb.GetRequest{Prefix: prefix}))},
		pb.Code_CODE_LEASE_NOT_FOUND: {errorOf(store.Set(ctx, &pb.SetRequest{Prefix: prefix, Lease: 7}))},
		pb.Code_CODE_TOO_LARGE: {
			errorOf(store.Set(ctx, &pb.SetRequest{Prefix: prefix, Value: tooLong})),
			errorOf(store.MultiSet(ctx, &pb.MultiSetRequest{Prefix: prefix, Entries: []*pb.MultiSetRequest_Entry{full, full, full}})),
		},
		pb.Code_CODE_INVALID: {
			errorOf(store.Set(ctx, &pb.SetRequest{})),
			errorOf(store.CompareAndSet(ctx, &pb.CompareAndSetRequest{Prefix: prefix})),
			errorOf(store.DeletePrefix(ctx, &pb.DeletePrefixRequest{})),
			errorOf(store.Txn(ctx, &pb.TxnRequest{})),
			errorOf(store.Do(ctx, &pb.Request{})),
		},
	} {
		for i, err := range errs {
			require.Error(t, err, "%v, case %d", want, i)
			assert.Equal(t, want, grpcerr.FromStatus(err).GetCode(), "case %d: %v", i, err)
		}
	}
	_, err := store.Set(ctx, &pb.SetRequest{Prefix: prefix, Value: make([]byte, request.MaxBytes+2<<20)})
	assert.Equal(t, codes.ResourceExhausted, status.Code(err))
	count, err := store.NumKeys(ctx, &pb.NumKeysRequest{Prefix: prefix})
	require.NoError(t, err)
	assert.Zero(t, count.GetCount())
}
