package clustertest

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/writers"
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
	status, err := m.Status(testContext(c.t))
	require.NoError(c.t, err)
	return status
}

func (c *cluster) startWriters(stores ...*client.Client) *writers.Group {
	w := writers.Start(c.t.Context(), stores...)
	c.t.Cleanup(w.Abandon)
	return w
}

// waitWrites waits until every writer has had n more writes acknowledged.
func (c *cluster) waitWrites(w *writers.Group, n int64) {
	c.t.Helper()
	eventually(c.t, "every writer has made progress", w.Progress(n))
}

// requireWrites requires that store holds every acknowledged write exactly once,
// and at most unknown more from each writer.
func (c *cluster) requireWrites(store *client.Client, w *writers.Group, unknown int64) {
	c.t.Helper()
	require.NoError(c.t, w.Check(testContext(c.t), store, unknown))
}

const rootPassword = "the secret of root"

func enableAuth(t *testing.T, store *client.Client) {
	t.Helper()
	ctx := testContext(t)
	require.NoError(t, store.AddUser(ctx, "root", rootPassword))
	require.NoError(t, store.GrantRole(ctx, "root", "root"))
	require.NoError(t, store.EnableAuth(ctx))
}
