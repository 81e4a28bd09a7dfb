package simulation

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/simcluster"
)

func createWatch(create *etcdserverpb.WatchCreateRequest) *etcdserverpb.WatchRequest {
	return &etcdserverpb.WatchRequest{RequestUnion: &etcdserverpb.WatchRequest_CreateRequest{CreateRequest: create}}
}

func requestProgress() *etcdserverpb.WatchRequest {
	progress := &etcdserverpb.WatchRequest_ProgressRequest{ProgressRequest: &etcdserverpb.WatchProgressRequest{}}
	return &etcdserverpb.WatchRequest{RequestUnion: progress}
}

// etcdUser keeps one connection, one watch stream and one keep-alive stream. Any
// error ends it, and so does a write that was not applied exactly once.
type etcdUser struct {
	rounds  atomic.Int64
	stop    atomic.Bool
	running errgroup.Group
}

func (c cluster) startEtcdUser(addr, key string) *etcdUser {
	t := c.t
	t.Helper()
	ctx, conn, u := t.Context(), c.bareConn(addr), &etcdUser{}
	kv, leases := etcdserverpb.NewKVClient(conn), etcdserverpb.NewLeaseClient(conn)
	lease, err := leases.LeaseGrant(ctx, &etcdserverpb.LeaseGrantRequest{TTL: 20})
	require.NoError(t, err)
	keepAlive, err := leases.LeaseKeepAlive(ctx)
	require.NoError(t, err)
	watch, err := etcdserverpb.NewWatchClient(conn).Watch(ctx)
	require.NoError(t, err)
	require.NoError(t, watch.Send(createWatch(&etcdserverpb.WatchCreateRequest{Key: []byte(key)})))
	_, err = watch.Recv()
	require.NoError(t, err)

	round := func(n int64) error {
		put, err := kv.Put(ctx, &etcdserverpb.PutRequest{Key: []byte(key), Lease: lease.GetID()})
		if err != nil {
			return fmt.Errorf("put: %w", err)
		}
		read, err := kv.Range(ctx, &etcdserverpb.RangeRequest{Key: []byte(key)})
		if err != nil || len(read.GetKvs()) != 1 || read.GetKvs()[0].GetVersion() != n {
			return fmt.Errorf("read {%v}: %w", read, err)
		}
		seen, err := watch.Recv()
		if err != nil || len(seen.GetEvents()) != 1 ||
			seen.GetEvents()[0].GetKv().GetModRevision() != put.GetHeader().GetRevision() {
			return fmt.Errorf("watched {%v}: %w", seen, err)
		}
		_ = keepAlive.Send(&etcdserverpb.LeaseKeepAliveRequest{ID: lease.GetID()}) // a failure shows in Recv
		if renewed, err := keepAlive.Recv(); err != nil || renewed.GetTTL() != lease.GetTTL() {
			return fmt.Errorf("renewed {%v}: %w", renewed, err)
		}
		return nil
	}
	u.running.Go(func() error {
		defer u.stop.Store(true)
		for !u.stop.Load() {
			if err := round(u.rounds.Load() + 1); err != nil {
				return fmt.Errorf("%s, round %d: %w", key, u.rounds.Load()+1, err)
			}
			u.rounds.Add(1)
		}
		return nil
	})
	return u
}

func (u *etcdUser) goesOn(c cluster) {
	c.t.Helper()
	goal := u.rounds.Load() + 5
	c.Eventually("the client has gone on", func() bool { return u.rounds.Load() >= goal || u.stop.Load() })
	if u.stop.Load() {
		u.finish(c.t)
	}
}

func (u *etcdUser) finish(t *testing.T) {
	t.Helper()
	u.stop.Store(true)
	require.NoError(t, u.running.Wait())
}

func TestEtcdClientOfAProxyNoticesNoMembersDeath(t *testing.T) {
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		addr, _ := c.StartProxy("job")
		user := c.startEtcdUser(addr, "key")
		for _, m := range c.Members {
			user.goesOn(c)
			m.Kill()
			user.goesOn(c)
			c.Restart()
		}
		c.KillAll()
		c.Restart()
		user.goesOn(c)
		user.finish(t)
	})
}

func TestEtcdPutInFlightDuringAnElectionIsAppliedOnce(t *testing.T) {
	t.Parallel()
	for name, committed := range map[string]bool{"sent to a frozen leader": false, "committed unheard": true} {
		t.Run(name, func(t *testing.T) {
			simulate(t, sized(3), func(t *testing.T, c cluster) {
				ctx, key, leader := c.Context(), []byte("key"), c.Leader()
				follower := c.Others(leader)[0]
				kv := etcdserverpb.NewKVClient(c.bareConn(follower.Endpoint))
				_, err := kv.Put(ctx, &etcdserverpb.PutRequest{Key: key})
				require.NoError(t, err)

				if committed {
					c.Network.Break(simcluster.Cut(simcluster.Silent, members{leader}, members{follower})...)
				} else {
					leader.Freeze()
				}
				var call errgroup.Group
				call.Go(func() error {
					put, err := kv.Put(ctx, &etcdserverpb.PutRequest{Key: key, PrevKv: true})
					assert.EqualValues(t, 1, put.GetPrevKv().GetVersion())
					return err
				})
				if committed {
					c.Eventually("the put has committed", func() bool {
						resp, _ := c.Others(leader, follower)[0].Ask(ctx, ops.Batch(ops.Stat(key)))
						return ops.Found(ops.First(resp)).GetVersion() > 1
					})
					leader.Kill()
					c.Network.Heal()
				}
				require.NoError(t, call.Wait())
				read, err := kv.Range(ctx, &etcdserverpb.RangeRequest{Key: key})
				require.NoError(t, err)
				assert.EqualValues(t, 2, read.GetKvs()[0].GetVersion())
			})
		})
	}
}

func TestEtcdWatchResumedOnALaggingMemberDoesNotGoBack(t *testing.T) {
	const half = 200
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		ctx, leader := c.Context(), c.Leader()
		lagging := c.Others(leader)[0]
		writer := c.Client(c.Others(lagging)...)
		write := func(n int) (revision int64) {
			for i := range n {
				resp, err := writer.Do(ctx, ops.Batch(ops.Put([]byte("key"), []byte(strconv.Itoa(i)), 0)))
				require.NoError(t, err)
				revision = resp.GetRevision()
			}
			return revision
		}
		c.Isolate(simcluster.Silent, lagging)
		seen := write(half)

		watch, err := etcdserverpb.NewWatchClient(c.bareConn(lagging.Endpoint)).Watch(ctx)
		require.NoError(t, err)
		resume := &etcdserverpb.WatchCreateRequest{Key: []byte("key"), StartRevision: seen + 1}
		require.NoError(t, watch.Send(createWatch(resume)))
		created, err := watch.Recv()
		require.NoError(t, err)
		require.Less(t, created.GetHeader().GetRevision(), seen, "the member does not lag")
		require.NoError(t, watch.Send(requestProgress()))

		last := write(half)
		c.Network.Heal()
		for progress := int64(0); progress < last; {
			response, err := watch.Recv()
			require.NoError(t, err)
			for _, event := range response.GetEvents() {
				seen++
				require.Equal(t, seen, event.GetKv().GetModRevision())
			}
			if len(response.GetEvents()) == 0 {
				progress = response.GetHeader().GetRevision()
				require.Equal(t, seen, progress)
			}
			require.NoError(t, watch.Send(requestProgress()))
		}
	})
}

func watchAllKeys() *etcdserverpb.WatchRequest {
	return createWatch(&etcdserverpb.WatchCreateRequest{RangeEnd: []byte{0}})
}

func openWatch(ctx context.Context, t *testing.T, conn *grpc.ClientConn) etcdserverpb.Watch_WatchClient {
	stream, err := etcdserverpb.NewWatchClient(conn).Watch(ctx)
	require.NoError(t, err)
	require.NoError(t, stream.Send(watchAllKeys()))
	response, err := stream.Recv()
	require.NoError(t, err)
	require.True(t, response.GetCreated())
	return stream
}

func TestAMemberWithoutAQuorum(t *testing.T) {
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		ctx, addr := c.Context(), c.Endpoints()[0]
		conn, strict := c.bareConn(addr), clientv3.WithRequireLeader(ctx)
		kv, key := etcdserverpb.NewKVClient(conn), []byte("k")
		_, err := kv.Put(ctx, &etcdserverpb.PutRequest{Key: key})
		require.NoError(t, err)
		lenient, demanding := openWatch(ctx, t, conn), openWatch(strict, t, conn)

		for _, m := range c.Members[1:] {
			require.NoError(t, m.Terminate(ctx))
		}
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
			resp, err := c.httpClient().Do(req)
			require.NoError(t, err)
			body, _ := io.ReadAll(resp.Body)
			resp.Body.Close()
			assert.Equal(t, want, resp.StatusCode, "%s: %s", path, body)
		}

		// Watchers come and go all the same, and have missed nothing when the quorum is back.
		require.NoError(t, lenient.Send(watchAllKeys()))
		cancel := &etcdserverpb.WatchRequest_CancelRequest{CancelRequest: &etcdserverpb.WatchCancelRequest{WatchId: 0}}
		require.NoError(t, lenient.Send(&etcdserverpb.WatchRequest{RequestUnion: cancel}))
		answers := map[int64]*etcdserverpb.WatchResponse{}
		for range 2 {
			response, err := lenient.Recv()
			require.NoError(t, err)
			answers[response.GetWatchId()] = response
		}
		assert.True(t, answers[0].GetCanceled())
		assert.True(t, answers[1].GetCreated())
		require.NoError(t, held.Wait())
		c.Members[1].Restart()
		_, err = c.Client().Do(ctx, ops.Batch(ops.Put(key, nil, 0)))
		require.NoError(t, err)
		response, err := lenient.Recv()
		require.NoError(t, err)
		assert.EqualValues(t, 3, response.GetEvents()[0].GetKv().GetModRevision())
	})
}

func TestALeaseThatIsNotRenewedTakesItsKeysInOneRevision(t *testing.T) {
	simulate(t, sized(1), func(t *testing.T, c cluster) {
		ctx, client := c.Context(), c.clientv3To(c.Endpoints()...)
		lease, err := client.Grant(ctx, 0)
		require.NoError(t, err)
		leased := clientv3.WithLease(lease.ID)
		written, err := client.Txn(ctx).Then(clientv3.OpPut("b", "", leased), clientv3.OpPut("a", "", leased)).Commit()
		require.NoError(t, err)

		response, err := openWatch(ctx, t, client.ActiveConnection()).Recv()
		require.NoError(t, err)
		events := response.GetEvents()
		require.Len(t, events, 2)
		for i, key := range []string{"a", "b"} {
			assert.Equal(t, mvccpb.Event_DELETE, events[i].Type)
			assert.Equal(t, key, string(events[i].Kv.Key))
			assert.Equal(t, written.Header.Revision+1, events[i].Kv.ModRevision)
		}
		left, err := client.TimeToLive(ctx, lease.ID)
		require.NoError(t, err)
		assert.EqualValues(t, -1, left.TTL)
	})
}
