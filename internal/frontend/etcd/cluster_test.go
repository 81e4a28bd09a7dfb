package etcd_test

import (
	"io"
	"net/http"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/frontend/clientport"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/server/member"
)

func TestMembersListEachOtherAndAgreeOnHashes(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 3)
	ctx, client := membertest.Context(t), connect(t, c.Endpoints()[0])
	require.Eventually(t, func() bool { return client.Sync(ctx) == nil && len(client.Endpoints()) == 3 }, membertest.Patience, membertest.Poll)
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
	}, membertest.Patience, 10*membertest.Poll)
}

func TestAMemberListsItsOwnAddressBeforeItsClusterHasFormed(t *testing.T) {
	configs, err := member.Loopback(t.Context(), 3, 0, t.TempDir())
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

func TestAMemberWithoutAQuorum(t *testing.T) {
	t.Parallel()
	needs.Long(t)
	c := membertest.Start(t, 3)
	ctx, addr := membertest.Context(t), c.Endpoints()[0]
	conn, strict := dial(t, addr), clientv3.WithRequireLeader(ctx)
	kv, key := etcdserverpb.NewKVClient(conn), []byte("k")
	_, err := kv.Put(ctx, &etcdserverpb.PutRequest{Key: key})
	require.NoError(t, err)
	lenient := openWatchStream(t, conn)
	lenient.create(allKeys(0))
	require.True(t, lenient.next().GetCreated())
	var demanding etcdserverpb.Watch_WatchClient
	require.Eventually(t, func() bool { // a starved member may be in trouble before its time
		demanding, _ = etcdserverpb.NewWatchClient(conn).Watch(strict)
		watchStream{demanding, t}.create(allKeys(0))
		_, err := demanding.Recv()
		return err == nil
	}, membertest.Patience, membertest.Poll)

	c.Stop(1)
	c.Stop(2)
	var held errgroup.Group
	held.Go(func() error {
		_, err := kv.Range(ctx, &etcdserverpb.RangeRequest{Key: key})
		assert.ErrorIs(t, err, rpctypes.ErrGRPCTimeout)
		return nil
	})
	held.Go(func() error {
		_, err := kv.DeleteRange(ctx, &etcdserverpb.DeleteRangeRequest{Key: []byte("absent")})
		assert.Equal(t, codes.Unknown, status.Code(err), "a write that may yet be applied must not invite a retry")
		return nil
	})
	_, err = demanding.Recv()
	require.ErrorIs(t, err, rpctypes.ErrGRPCNoLeader)

	stale := &etcdserverpb.RangeRequest{Key: key, Serializable: true}
	_, err = kv.Range(strict, stale)
	require.ErrorIs(t, err, rpctypes.ErrGRPCNoLeader)
	_, err = kv.Range(ctx, stale)
	require.NoError(t, err)
	list, err := etcdserverpb.NewClusterClient(conn).MemberList(ctx, &etcdserverpb.MemberListRequest{})
	require.NoError(t, err)
	assert.Len(t, list.GetMembers(), 3)
	for path, want := range map[string]int{"/livez": http.StatusOK, "/readyz": http.StatusServiceUnavailable} {
		req, _ := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+addr+path, nil)
		req.Close = true
		resp, err := http.DefaultClient.Do(req)
		require.NoError(t, err)
		body, _ := io.ReadAll(resp.Body)
		resp.Body.Close()
		assert.Equal(t, want, resp.StatusCode, "%s: %s", path, body)
	}

	// Watchers come and go all the same, and have missed nothing when the quorum is back.
	lenient.create(allKeys(0))
	lenient.cancel(0)
	answers := map[int64]*etcdserverpb.WatchResponse{}
	for range 2 {
		response := lenient.next()
		answers[response.GetWatchId()] = response
	}
	assert.True(t, answers[0].GetCanceled())
	assert.True(t, answers[1].GetCreated())
	require.NoError(t, held.Wait())
	c.Restart(1)
	_, err = c.Client().Do(ctx, putKey(1, nil)(0))
	require.NoError(t, err)
	assert.EqualValues(t, 3, lenient.next().GetEvents()[0].GetKv().GetModRevision())
}
