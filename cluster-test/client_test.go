package clustertest

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/testbed"
	pb "github.com/muster/muster/proto/muster/v1"
)

// client returns a client that keeps to the given members, or else one of the whole cluster.
func (c *cluster) client(members ...*testbed.Member) *client.Client {
	c.t.Helper()
	config := client.Config{FixedEndpoints: len(members) > 0}
	if len(members) == 0 {
		members = c.Members
	}
	for _, m := range members {
		config.Endpoints = append(config.Endpoints, m.Endpoint)
	}
	store, err := client.New(config)
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = store.Close() })
	return store
}

// statusOf asks one member how it sees the cluster.
func (c *cluster) statusOf(m *testbed.Member) *pb.Status {
	c.t.Helper()
	status, err := m.Status(patient(c.t))
	require.NoError(c.t, err)
	return status
}

// writers keep a cluster busy. Each write of writer w adds 1 to "count/w" and
// sets "seen/w/N" in one transaction, where N counts w's writes from 1.
type writers struct {
	acknowledged []atomic.Int64
	stopping     atomic.Bool
	cancel       context.CancelFunc
	group        errgroup.Group
}

// startWriters starts four writers on each client. A writer ends at its first error.
func (c *cluster) startWriters(stores ...*client.Client) *writers {
	const perClient, maxWrites = 4, 1_000_000
	w := &writers{acknowledged: make([]atomic.Int64, perClient*len(stores))}
	var ctx context.Context
	ctx, w.cancel = context.WithCancel(c.t.Context())
	for i := range w.acknowledged {
		w.group.Go(func() error {
			for n := int64(1); n <= maxWrites && !w.stopping.Load(); n++ {
				if _, err := stores[i/perClient].Do(ctx, ops.Batch(
					ops.Add([]byte(countKey(i)), 1, pb.AddOp_ENCODING_DECIMAL),
					ops.Put([]byte(seenPath(i)+"/"+strconv.FormatInt(n, 10)), nil, 0),
				)); err != nil {
					return err
				}
				w.acknowledged[i].Store(n)
			}
			return nil
		})
	}
	c.t.Cleanup(w.abandon)
	return w
}

func countKey(writer int) string { return "count/" + strconv.Itoa(writer) }
func seenPath(writer int) string { return "seen/" + strconv.Itoa(writer) }

// abandon gives up on the calls in flight.
func (w *writers) abandon() {
	w.cancel()
	_ = w.group.Wait()
}

// finish lets the calls in flight end, and returns the first failure of any call.
func (w *writers) finish(ctx context.Context) error {
	w.stopping.Store(true)
	defer context.AfterFunc(ctx, w.cancel)()
	return w.group.Wait()
}

// waitWrites waits until every writer has had n more writes acknowledged.
func (c *cluster) waitWrites(w *writers, n int64) {
	c.t.Helper()
	targets := make([]int64, len(w.acknowledged))
	for i := range targets {
		targets[i] = w.acknowledged[i].Load() + n
	}
	for i, target := range targets {
		eventually(c.t, "writer "+strconv.Itoa(i)+" makes progress", func() bool { return w.acknowledged[i].Load() >= target })
	}
}

// requireWrites requires that store holds every acknowledged write exactly once,
// and at most unknown more from each writer.
func (c *cluster) requireWrites(store *client.Client, w *writers, unknown int64) {
	c.t.Helper()
	require.NoError(c.t, c.checkWrites(store, w, unknown))
}

func (c *cluster) checkWrites(store *client.Client, w *writers, unknown int64) error {
	c.t.Helper()
	for i := range w.acknowledged {
		acknowledged := w.acknowledged[i].Load()
		key, end := ops.Below([]byte(seenPath(i)))
		response, err := store.Do(patient(c.t), ops.Batch(
			ops.Get([]byte(countKey(i))),
			ops.Range(&pb.RangeOp{Key: key, End: end, CountOnly: true}),
		))
		require.NoError(c.t, err)
		seen := response.GetTxn().GetResults()[1].GetCount()
		switch count := string(ops.Found(ops.First(response)).GetValue()); {
		case seen < acknowledged:
			return fmt.Errorf("writer %d lost a write: %d were acknowledged and %d are there", i, acknowledged, seen)
		case seen > acknowledged+unknown:
			return fmt.Errorf("writer %d has writes that it never made: %d were acknowledged and %d are there", i, acknowledged, seen)
		case count != strconv.FormatInt(seen, 10):
			return fmt.Errorf("writer %d's %d adds came to %q", i, seen, count)
		}
	}
	return nil
}

const rootPassword = "the secret of root"

func enableAuth(t *testing.T, store *client.Client) {
	t.Helper()
	ctx := patient(t)
	require.NoError(t, store.AddUser(ctx, "root", rootPassword))
	require.NoError(t, store.GrantRole(ctx, "root", "root"))
	require.NoError(t, store.EnableAuth(ctx))
}
