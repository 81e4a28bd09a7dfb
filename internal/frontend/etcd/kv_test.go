package etcd_test

import (
	"errors"
	"io"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestRangeStreamIsOneRevisionInSmallParts(t *testing.T) {
	t.Parallel()
	onMemberAndProxy(t, etcd.Config{}, func(t *testing.T, c *membertest.Cluster, addr string) {
		ctx, kv := membertest.Context(t), etcdserverpb.NewKVClient(dial(t, addr))
		require.NoError(t, pipeline(ctx, c.Server(0), 199, putKey(199, make([]byte, 20<<10))))
		for _, limit := range []int64{0, 32, 199, 200, 201} {
			_, err := c.Server(0).Do(ctx, ops.Batch(ops.Put([]byte("k0199"), nil, 0)))
			require.NoError(t, err)
			req := &etcdserverpb.RangeRequest{Key: []byte("k"), RangeEnd: []byte("l"), Limit: limit}
			want, err := kv.Range(ctx, req)
			require.NoError(t, err)
			stream, err := kv.RangeStream(ctx, req)
			require.NoError(t, err)
			got := &etcdserverpb.RangeResponse{}
			for {
				part, err := stream.Recv()
				if errors.Is(err, io.EOF) {
					break
				}
				require.NoError(t, err)
				require.Less(t, proto.Size(part), 2<<20)
				proto.Merge(got, part.GetRangeResponse())
				_, err = c.Server(0).Do(ctx, ops.Batch(ops.Delete([]byte("k0199"))))
				require.NoError(t, err)
			}
			assert.True(t, proto.Equal(want, got), "with a limit of %d: %d keys of %d", limit, len(got.GetKvs()), len(want.GetKvs()))
		}
	})
}

func TestLimitsFollowTheConfig(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1)
	ctx, client := membertest.Context(t), connect(t, serve(t, c.Server(0), etcd.Config{MaxRequestBytes: 16 << 20, MaxTxnOps: 2}))
	get := clientv3.OpGet("k")

	_, err := client.Put(ctx, "k", strings.Repeat("v", 4<<20))
	require.NoError(t, err)
	_, err = client.Put(ctx, "k", strings.Repeat("v", 16<<20))
	require.ErrorIs(t, err, rpctypes.ErrRequestTooLarge)
	_, err = client.Txn(ctx).Then(get, get).Commit()
	require.NoError(t, err)
	_, err = client.Txn(ctx).Then(get, get, get).Commit()
	require.ErrorIs(t, err, rpctypes.ErrTooManyOps)

	// The store's own limits hold whatever the settings, and are named.
	_, err = client.Put(ctx, "k", strings.Repeat("v", 9<<20))
	assert.Equal(t, codes.InvalidArgument, status.Code(err))
	require.ErrorContains(t, err, "the value is 9437184 bytes, over the limit of 8388608")
	_, err = client.Put(ctx, strings.Repeat("k", 65<<10), "")
	assert.ErrorContains(t, err, "over the limit of 65536")
}

func TestIntendedDifferencesOfReads(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1)
	ctx, client := membertest.Context(t), connect(t, c.Endpoints()...)
	for _, key := range []string{"d", "c", "b", "a"} {
		_, err := client.Put(ctx, key, "")
		require.NoError(t, err)
	}
	oldest, err := client.Get(ctx, "", clientv3.WithFromKey(), clientv3.WithLimit(1), clientv3.WithSort(clientv3.SortByCreateRevision, clientv3.SortNone))
	require.NoError(t, err)
	assert.Equal(t, "d", string(oldest.Kvs[0].Key), "the whole range is sorted before the limit")

	_, err = client.Compact(ctx, 3)
	require.NoError(t, err)
	latest, err := client.Txn(ctx).Then(clientv3.OpGet("a", clientv3.WithRev(-5))).Commit()
	require.NoError(t, err)
	assert.EqualValues(t, 1, latest.Responses[0].GetResponseRange().GetCount())

	_, err = client.Txn(ctx).Then(clientv3.OpDelete("a", clientv3.WithFromKey()), clientv3.OpPut("b", "", clientv3.WithIgnoreValue())).Commit()
	require.ErrorIs(t, err, rpctypes.ErrKeyNotFound)
	assert.EqualValues(t, 4, memberStatus(t, c.Server(0)).GetKeys(), "a failed transaction deleted keys")

	_, err = etcdserverpb.NewKVClient(client.ActiveConnection()).Txn(ctx, &etcdserverpb.TxnRequest{Compare: []*etcdserverpb.Compare{{Key: []byte("a"), Result: 9}}})
	assert.ErrorContains(t, err, "9 is not a known compare result")
}

func TestAMissingLeaseIsReportedBeforeAMissingKey(t *testing.T) {
	t.Parallel()
	client := connect(t, membertest.Start(t, 1).Endpoints()...)
	_, err := client.Put(membertest.Context(t), "absent", "", clientv3.WithIgnoreValue(), clientv3.WithLease(7))
	assert.ErrorIs(t, err, rpctypes.ErrLeaseNotFound)
}
