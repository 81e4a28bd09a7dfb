package etcd_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/server/member"
)

func TestMembersListEachOtherAndAgreeOnHashes(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 3)
	ctx, client := membertest.Context(t), connect(t, c.Endpoints()[0])
	require.Eventually(t, func() bool { return client.Sync(ctx) == nil && len(client.Endpoints()) == 3 }, membertest.Timeout, membertest.Poll)
	list, err := client.MemberList(ctx)
	require.NoError(t, err)
	require.NoError(t, pipeline(ctx, c.Server(0), 200, putKey(150, []byte("v"))))

	hashes, ids := map[uint32]int64{}, map[uint64]bool{}
	for _, m := range list.Members {
		ids[m.ID] = true
	}
	for _, m := range list.Members {
		_, err := connect(t, m.ClientURLs...).Get(ctx, "caught up")
		require.NoError(t, err)
		state, err := client.Status(ctx, m.ClientURLs[0])
		require.NoError(t, err)
		assert.Equal(t, m.ID, state.Header.MemberId)
		assert.True(t, ids[state.Leader], "the leader is not listed")
		for _, revision := range []int64{200, 201} {
			hash, err := client.HashKV(ctx, m.ClientURLs[0], revision)
			require.NoError(t, err)
			hashes[hash.Hash] = hash.HashRevision
		}
	}
	assert.Len(t, hashes, 2, "one for each revision")

	require.Eventually(t, func() bool {
		whole := map[uint32]bool{}
		for _, addr := range c.Endpoints() {
			hash, err := etcdserverpb.NewMaintenanceClient(dial(t, addr)).Hash(ctx, &etcdserverpb.HashRequest{})
			whole[hash.GetHash()] = err == nil
		}
		return len(whole) == 1 && !whole[0]
	}, membertest.Timeout, 10*membertest.Poll)
}

func TestAMemberListsItsOwnAddressBeforeItsClusterHasFormed(t *testing.T) {
	configs, err := member.Loopback(t.Context(), 3, t.TempDir())
	require.NoError(t, err)
	for _, absent := range configs[1:] {
		defer clientport.CloseAll(slices.Concat(absent.ClientListeners, absent.Server.PeerListeners))
	}
	alone, err := member.Start(t.Context(), configs[0])
	require.NoError(t, err)
	defer alone.Close()
	list, err := connect(t, alone.Endpoints()...).MemberList(membertest.Context(t), clientv3.WithSerializable())
	require.NoError(t, err)
	var urls []string
	for _, m := range list.Members {
		urls = append(urls, m.ClientURLs...)
	}
	assert.Equal(t, member.URLs(alone.Endpoints()), urls, "a client that syncs its endpoints would have none left")
}

func TestAProxyPosesAsAClusterOfOne(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1)
	ctx, addr := membertest.Context(t), serve(t, c.Client(), etcd.Config{ProxyAddress: "0.0.0.0:2379"})
	client := connect(t, addr)
	require.NoError(t, client.Sync(ctx))
	assert.Equal(t, []string{"http://" + addr}, client.Endpoints())
	list, err := client.MemberList(ctx)
	require.NoError(t, err)
	state, err := client.Status(ctx, addr)
	require.NoError(t, err)
	assert.Equal(t, list.Members[0].ID, state.Leader)
	assert.Equal(t, list.Members[0].ID, state.Header.MemberId)
}

func TestWhatIsNotServedIsRefusedByName(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1)
	// A client that has a password carries on without it.
	client, err := clientv3.New(clientv3.Config{Endpoints: c.Endpoints(), Username: "root", Password: "unused", Logger: zap.NewNop()})
	require.NoError(t, err)
	defer client.Close()
	ctx, conn := membertest.Context(t), client.ActiveConnection()
	_, err = client.Get(ctx, "k")
	require.NoError(t, err)
	for method, name := range map[string]string{
		etcdserverpb.Maintenance_Downgrade_FullMethodName: "Downgrade",
	} {
		err := conn.Invoke(ctx, method, &etcdserverpb.StatusRequest{}, &etcdserverpb.StatusResponse{})
		assert.Equal(t, codes.Unimplemented, status.Code(err), method)
		require.ErrorContains(t, err, name)
	}
	_, err = etcdserverpb.NewMaintenanceClient(conn).Alarm(ctx, &etcdserverpb.AlarmRequest{Action: etcdserverpb.AlarmRequest_ACTIVATE})
	assert.ErrorContains(t, err, "raising any alarm but CORRUPT")
}
