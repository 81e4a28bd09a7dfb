package etcd_test

import (
	"io"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestKeepAlivesShareLogEntriesAndAreAnsweredInOrder(t *testing.T) {
	t.Parallel()
	onMemberAndProxy(t, etcd.Config{}, func(t *testing.T, c *membertest.Cluster, addr string) {
		const renewals, leases = 5000, 50
		ctx := membertest.Context(t)
		require.NoError(t, pipeline(ctx, c.Server(0), leases, func(i int) *pb.Request {
			return ops.Grant(&pb.LeaseGrant{Id: int64(i + 1), TtlMs: int64(1000+i+1) * 1000})
		}))
		before := memberStatus(t, c.Server(0)).GetAppliedIndex()
		stream, err := etcdserverpb.NewLeaseClient(dial(t, addr)).LeaseKeepAlive(ctx)
		require.NoError(t, err)
		go func() {
			for i := range int64(renewals) {
				_ = stream.Send(&etcdserverpb.LeaseKeepAliveRequest{ID: i % (leases + 1)}) // a failure shows in Recv
			}
			_ = stream.CloseSend()
		}()
		for i := range int64(renewals) {
			id, ttl := i%(leases+1), int64(0) // there is no lease 0
			if id > 0 {
				ttl = 1000 + id
			}
			response, err := stream.Recv()
			require.NoError(t, err)
			require.Equal(t, [2]int64{id, ttl}, [2]int64{response.GetID(), response.GetTTL()})
		}
		_, err = stream.Recv()
		require.ErrorIs(t, err, io.EOF)
		assert.Less(t, memberStatus(t, c.Server(0)).GetAppliedIndex()-before, uint64(renewals/2), "log entries")
	})
}
