package simulation

import (
	"net/http"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	clientv3 "go.etcd.io/etcd/client/v3"
	"go.uber.org/zap"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/internal/testkit/writers"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/server"
)

// cluster has what the tests of single scenarios share.
type cluster struct {
	*simcluster.Cluster
	t *testing.T
}

// sized describes a cluster whose syncs are slow enough that writers who never pause cost little real time.
func sized(size int, adjust ...func(*server.Config)) simcluster.Config {
	return simcluster.Config{Size: size, SyncTime: 5 * time.Millisecond, Adjust: func(config *server.Config) {
		for _, change := range adjust {
			change(config)
		}
	}}
}

// simulate runs a parallel test in virtual time.
func simulate(t *testing.T, config simcluster.Config, test func(*testing.T, cluster)) {
	t.Helper()
	t.Parallel()
	simcluster.Test(t, config, func(t *testing.T, c *simcluster.Cluster) { test(t, cluster{c, t}) })
}

// killLeader kills the leader and returns it, without waiting for the next.
func (c cluster) killLeader() *simcluster.Member {
	c.t.Helper()
	leader := c.Leader()
	leader.Kill()
	return leader
}

func (c cluster) startWriters(stores ...*client.Client) *writers.Group {
	w := writers.Start(c.t.Context(), stores...)
	c.t.Cleanup(w.Abandon)
	return w
}

func (c cluster) waitWrites(w *writers.Group, n int64) {
	c.t.Helper()
	c.Eventually("every writer has made progress", w.Progress(n))
}

// finishWrites requires that no write failed, and that store holds each exactly once.
func (c cluster) finishWrites(store *client.Client, w *writers.Group) {
	c.t.Helper()
	require.NoError(c.t, w.Finish(c.Context()))
	require.NoError(c.t, w.Check(c.Context(), store, 0))
}

// bareConn never sends a call again.
func (c cluster) bareConn(addr string) *grpc.ClientConn {
	c.t.Helper()
	conn, err := grpc.NewClient("passthrough:///"+addr, driver.WithDialer(c.Clients.Dial),
		grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDisableRetry())
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// clientv3To returns etcd's own client. Its Watch cannot be used: it waits on a package-level
// channel, which stops the bubble's clock.
func (c cluster) clientv3To(addrs ...string) *clientv3.Client {
	c.t.Helper()
	library, err := clientv3.New(clientv3.Config{
		Endpoints: addrs, Logger: zap.NewNop(), DialOptions: []grpc.DialOption{driver.WithDialer(c.Clients.Dial)},
	})
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = library.Close() })
	return library
}

func (c cluster) httpClient() *http.Client {
	return &http.Client{Transport: &http.Transport{DialContext: c.Clients.Dial, DisableKeepAlives: true}}
}
