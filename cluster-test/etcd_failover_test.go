package clustertest

import (
	"fmt"
	"os/exec"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
)

// etcdUser keeps one connection, one watch stream and one keep-alive stream. Any
// error ends it, and so does a write that was not applied exactly once.
type etcdUser struct {
	rounds  atomic.Int64
	stop    atomic.Bool
	running errgroup.Group
}

func startEtcdUser(t *testing.T, addr, key string) *etcdUser {
	t.Helper()
	ctx, conn, u := t.Context(), bareConn(t, addr), &etcdUser{}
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
		if err != nil || len(seen.GetEvents()) != 1 || seen.GetEvents()[0].GetKv().GetModRevision() != put.GetHeader().GetRevision() {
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

func (u *etcdUser) goesOn(t *testing.T) {
	t.Helper()
	goal := u.rounds.Load() + 5
	eventually(t, "the client has gone on", func() bool { return u.rounds.Load() >= goal || u.stop.Load() })
	if u.stop.Load() {
		u.finish(t)
	}
}

func (u *etcdUser) finish(t *testing.T) {
	t.Helper()
	u.stop.Store(true)
	require.NoError(t, u.running.Wait())
}

func TestEtcdClientOfAProxyNoticesNoMembersDeath(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	addr, _ := c.startProxy("--listen")
	user := startEtcdUser(t, addr, "key")
	for _, m := range c.Members {
		user.goesOn(t)
		m.Kill()
		user.goesOn(t)
		c.restart()
	}
	c.KillAll()
	c.restart()
	user.goesOn(t)
	user.finish(t)
}

func TestPythonEtcd3CountsThroughAProxyWhileLeadersDie(t *testing.T) {
	t.Parallel()
	python := needs.SystemPython(t, "etcd3")
	c := startCluster(t, 3)
	addr, _ := c.startProxy("--listen")
	client, finish := scriptedCounter(t, "count", exec.Command(python, "testdata/etcd3_count.py", addr))
	c.countWhileLeadersDie(client, 120, 6)
	assert.Contains(t, finish(), "reached 120")
}

func TestEtcdPutInFlightDuringAnElectionIsAppliedOnce(t *testing.T) {
	t.Parallel()
	for name, committed := range map[string]bool{"sent to a frozen leader": false, "committed unheard": true} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, 3)
			ctx, key, leader := patient(t), []byte("key"), c.leader()
			follower := c.Others(leader)[0]
			kv := etcdserverpb.NewKVClient(bareConn(t, follower.Endpoint))
			_, err := kv.Put(ctx, &etcdserverpb.PutRequest{Key: key})
			require.NoError(t, err)

			if committed {
				leader.LinkTo(follower).HoldRequests()
				follower.LinkTo(leader).HoldReplies()
			} else {
				leader.Pause()
			}
			var call errgroup.Group
			call.Go(func() error {
				put, err := kv.Put(ctx, &etcdserverpb.PutRequest{Key: key, PrevKv: true})
				assert.EqualValues(t, 1, put.GetPrevKv().GetVersion())
				return err
			})
			if committed {
				eventually(t, "the put has committed", func() bool {
					resp, _ := c.Others(leader, follower)[0].Ask(ctx, ops.Batch(ops.Stat(key)))
					return ops.Found(ops.First(resp)).GetVersion() > 1
				})
				leader.Kill()
				c.Heal()
			}
			require.NoError(t, call.Wait())
			read, err := kv.Range(ctx, &etcdserverpb.RangeRequest{Key: key})
			require.NoError(t, err)
			assert.EqualValues(t, 2, read.GetKvs()[0].GetVersion())
		})
	}
}

func TestEtcdWatchResumedOnALaggingMemberDoesNotGoBack(t *testing.T) {
	t.Parallel()
	const half = 200
	c := startCluster(t, 3)
	ctx, leader := patient(t), c.leader()
	lagging := c.Others(leader)[0]
	writer := c.client(c.Others(lagging)...)
	write := func(n int) (revision int64) {
		for i := range n {
			resp, err := writer.Do(ctx, ops.Batch(ops.Put([]byte("key"), []byte(strconv.Itoa(i)), 0)))
			require.NoError(t, err)
			revision = resp.GetRevision()
		}
		return revision
	}
	c.Isolate(testbed.Silent, lagging)
	seen := write(half)

	watch, err := etcdserverpb.NewWatchClient(bareConn(t, lagging.Endpoint)).Watch(ctx)
	require.NoError(t, err)
	require.NoError(t, watch.Send(createWatch(&etcdserverpb.WatchCreateRequest{Key: []byte("key"), StartRevision: seen + 1})))
	created, err := watch.Recv()
	require.NoError(t, err)
	require.Less(t, created.GetHeader().GetRevision(), seen, "the member does not lag")
	require.NoError(t, watch.Send(requestProgress()))

	last := write(half)
	c.Heal()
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
}
