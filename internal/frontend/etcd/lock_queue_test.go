package etcd_test

import (
	"context"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/concurrency"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/testkit/membertest"
	recipepb "github.com/muster/muster/proto/etcd"
	pb "github.com/muster/muster/proto/muster/v1"
)

func newSession(t *testing.T, client *clientv3.Client) *concurrency.Session {
	t.Helper()
	session, err := concurrency.NewSession(client, concurrency.WithTTL(600))
	require.NoError(t, err)
	t.Cleanup(session.Orphan)
	return session
}

func awaitLine(t *testing.T, client *clientv3.Client, name string, length int64) {
	t.Helper()
	require.Eventually(t, func() bool {
		line, err := client.Get(t.Context(), name+"/", clientv3.WithPrefix(), clientv3.WithCountOnly())
		return err == nil && line.Count == length
	}, membertest.Timeout, membertest.Poll)
}

func TestTheLockServiceAndClientMutexesExcludeEachOther(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 3)
	const each = 10
	var holders atomic.Int32
	var group errgroup.Group
	ctx, addrs := membertest.Context(t), append(c.Endpoints(), serve(t, c.Client(), etcd.Config{}))
	for _, addr := range addrs {
		client := connect(t, addr)
		hold := func() error {
			assert.EqualValues(t, 1, holders.Add(1))
			defer holders.Add(-1)
			_, err := concurrency.NewSTM(client, func(stm concurrency.STM) error {
				count, _ := strconv.Atoi(stm.Get("count"))
				stm.Put("count", strconv.Itoa(count+1))
				return nil
			})
			return err
		}
		mutex := concurrency.NewMutex(newSession(t, client), "name")
		locks, lease := recipepb.NewLockClient(client.ActiveConnection()), int64(newSession(t, client).Lease())
		group.Go(func() error {
			for range each {
				assert.NoError(t, mutex.Lock(ctx))
				assert.NoError(t, hold())
				assert.NoError(t, mutex.Unlock(ctx))
			}
			return nil
		})
		group.Go(func() error {
			for range each {
				held, err := locks.Lock(ctx, &recipepb.LockRequest{Name: []byte("name"), Lease: lease})
				assert.NoError(t, err)
				assert.NoError(t, hold())
				_, err = locks.Unlock(ctx, &recipepb.UnlockRequest{Key: held.GetKey()})
				assert.NoError(t, err)
			}
			return nil
		})
	}
	require.NoError(t, group.Wait())
	count, err := connect(t, addrs...).Get(ctx, "count")
	require.NoError(t, err)
	assert.Equal(t, strconv.Itoa(2*each*len(addrs)), string(count.Kvs[0].Value))
}

func TestAWaiterThatLostItsLeaseOrGaveUpGetsNothing(t *testing.T) {
	t.Parallel()
	onMemberAndProxy(t, etcd.Config{}, func(t *testing.T, _ *membertest.Cluster, addr string) {
		ctx, client, name := membertest.Context(t), connect(t, addr), []byte("name")
		locks, elections := recipepb.NewLockClient(client.ActiveConnection()), recipepb.NewElectionClient(client.ActiveConnection())
		held, err := locks.Lock(ctx, &recipepb.LockRequest{Name: name})
		require.NoError(t, err)

		locker, candidate := newSession(t, client), newSession(t, client)
		cancellable, giveUp := context.WithCancel(ctx)
		var waiters errgroup.Group
		waiters.Go(func() error {
			_, err := locks.Lock(ctx, &recipepb.LockRequest{Name: name, Lease: int64(locker.Lease())})
			assert.ErrorContains(t, err, concurrency.ErrSessionExpired.Error())
			return nil
		})
		waiters.Go(func() error {
			_, err := elections.Campaign(ctx, &recipepb.CampaignRequest{Name: name, Lease: int64(candidate.Lease())})
			assert.ErrorContains(t, err, concurrency.ErrElectionNotLeader.Error())
			return nil
		})
		waiters.Go(func() error {
			_, err := locks.Lock(cancellable, &recipepb.LockRequest{Name: name})
			assert.Error(t, err)
			return nil
		})
		awaitLine(t, client, "name", 4)
		giveUp()
		awaitLine(t, client, "name", 3)
		require.NoError(t, locker.Close())
		require.NoError(t, candidate.Close())
		_, err = locks.Unlock(ctx, &recipepb.UnlockRequest{Key: held.GetKey()})
		require.NoError(t, err)
		require.NoError(t, waiters.Wait())
	})
}

// failingReads is a backend that can only write.
type failingReads struct{ backend.Backend }

func (b failingReads) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if request.KindOf(req) == request.Read {
		return nil, pb.Errorf(pb.Code_CODE_NO_QUORUM, "no quorum")
	}
	return b.Backend.Do(ctx, req)
}

func TestALockCallThatFailsTakesBackOnlyItsOwnKey(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1)
	ctx, client := membertest.Context(t), connect(t, c.Endpoints()...)
	holder := newSession(t, client)
	mutex := concurrency.NewMutex(holder, "name")
	require.NoError(t, mutex.Lock(ctx))
	locks := recipepb.NewLockClient(dial(t, serve(t, failingReads{c.Server(0)}, etcd.Config{})))
	for _, session := range []*concurrency.Session{holder, newSession(t, client)} {
		_, err := locks.Lock(ctx, &recipepb.LockRequest{Name: []byte("name"), Lease: int64(session.Lease())})
		require.ErrorIs(t, err, rpctypes.ErrGRPCTimeout)
	}
	line, err := client.Get(ctx, "name/", clientv3.WithPrefix())
	require.NoError(t, err)
	require.Len(t, line.Kvs, 1)
	assert.Equal(t, mutex.Key(), string(line.Kvs[0].Key))
}

func TestALockCallThatFailsAndLeavesItsKeyInvitesNoRetry(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1)
	ctx, client := membertest.Context(t), connect(t, c.Endpoints()...)
	locks := recipepb.NewLockClient(dial(t, serve(t, failingReads{c.Server(0)}, etcd.Config{})))
	_, err := locks.Lock(ctx, &recipepb.LockRequest{Name: []byte("name"), Lease: int64(newSession(t, client).Lease())})
	assert.Equal(t, codes.Unknown, status.Code(err))
	line, err := client.Get(ctx, "name/", clientv3.WithPrefix())
	require.NoError(t, err)
	assert.Len(t, line.Kvs, 1, "a key at the front is kept")
}

// slowToLeave holds a backend's second write, which takes a caller out of the line.
type slowToLeave struct {
	backend.Backend
	writes       atomic.Int32
	resume, left chan struct{}
}

func (b *slowToLeave) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if request.KindOf(req) == request.Write && b.writes.Add(1) == 2 {
		defer close(b.left)
		<-b.resume
		ctx = context.WithoutCancel(ctx)
	}
	return b.Backend.Do(ctx, req)
}

func TestALockCallThatGaveUpDoesNotTakeTheLockFromItsRetry(t *testing.T) {
	t.Parallel()
	c := membertest.Start(t, 1)
	ctx, client := membertest.Context(t), connect(t, c.Endpoints()...)
	mutex := concurrency.NewMutex(newSession(t, client), "name")
	require.NoError(t, mutex.Lock(ctx))
	slow := &slowToLeave{Backend: c.Server(0), resume: make(chan struct{}), left: make(chan struct{})}
	slowLocks := recipepb.NewLockClient(dial(t, serve(t, slow, etcd.Config{})))
	lock := &recipepb.LockRequest{Name: []byte("name"), Lease: int64(newSession(t, client).Lease())}

	cancellable, giveUp := context.WithCancel(ctx)
	var first errgroup.Group
	first.Go(func() error {
		_, err := slowLocks.Lock(cancellable, lock)
		return err
	})
	awaitLine(t, client, "name", 2)
	giveUp()
	require.Error(t, first.Wait())
	require.Eventually(t, func() bool { return slow.writes.Load() == 2 }, membertest.Timeout, membertest.Poll)

	assert.NoError(t, mutex.Unlock(ctx))
	_, err := recipepb.NewLockClient(client.ActiveConnection()).Lock(ctx, lock)
	close(slow.resume)
	require.NoError(t, err)
	<-slow.left
	require.ErrorIs(t, mutex.TryLock(ctx), concurrency.ErrLocked)
}

func TestObserveFollowsLeadersOfBothKinds(t *testing.T) {
	t.Parallel()
	onMemberAndProxy(t, etcd.Config{}, func(t *testing.T, _ *membertest.Cluster, addr string) {
		ctx, client, name := membertest.Context(t), connect(t, addr), []byte("name")
		elections := recipepb.NewElectionClient(client.ActiveConnection())
		observed, err := elections.Observe(ctx, &recipepb.LeaderRequest{Name: name})
		require.NoError(t, err)
		expect := func(value string) {
			t.Helper()
			leader, err := observed.Recv()
			require.NoError(t, err)
			require.Equal(t, value, string(leader.GetKv().GetValue()))
		}

		first, err := elections.Campaign(ctx, &recipepb.CampaignRequest{Name: name, Value: []byte("first")})
		require.NoError(t, err)
		expect("first")
		var second errgroup.Group
		election := concurrency.NewElection(newSession(t, client), "name")
		second.Go(func() error { return election.Campaign(ctx, "second") })
		awaitLine(t, client, "name", 2)
		_, err = elections.Proclaim(ctx, &recipepb.ProclaimRequest{Leader: first.GetLeader(), Value: []byte("still first")})
		require.NoError(t, err)
		expect("still first")
		_, err = elections.Resign(ctx, &recipepb.ResignRequest{Leader: first.GetLeader()})
		require.NoError(t, err)
		expect("second")
		require.NoError(t, second.Wait())
		require.NoError(t, election.Proclaim(ctx, "still second"))
		expect("still second")
	})
}
