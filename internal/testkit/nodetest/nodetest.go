// Package nodetest runs real members inside a test's process, on free loopback
// ports and in temporary directories. All of it ends with the test.
package nodetest

import (
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/auth"
	"github.com/muster/muster/internal/node"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

const (
	// Patience is how long to wait for something that must happen, on a loaded machine.
	Patience = 30 * time.Second
	// Poll is how often to look meanwhile.
	Poll = 10 * time.Millisecond
)

// Cluster is a set of members, numbered from 0 and named from m1.
type Cluster struct {
	t       testing.TB
	configs []node.Config // for a restart on the same addresses
	nodes   []*node.Node  // nil while stopped
}

// Start starts a cluster, and waits until every member can serve. Each adjust
// may change each member's configuration.
func Start(t testing.TB, size int, adjust ...func(*server.Config)) *Cluster {
	t.Helper()
	configs, err := node.Loopback(t.Context(), size, 0, t.TempDir())
	require.NoError(t, err)
	c := &Cluster{t: t}
	for i := range configs {
		cfg := &configs[i]
		cfg.Server.Logger = hclog.New(&hclog.LoggerOptions{Name: cfg.Server.Name, Level: hclog.Warn, Output: t.Output()})
		for _, change := range adjust {
			change(&cfg.Server)
		}
		again := node.Config{
			Server:        cfg.Server,
			ListenClients: []string{cfg.ClientListeners[0].Addr().String()},
			ListenPeers:   []string{cfg.Server.PeerListeners[0].Addr().String()},
		}
		again.Server.PeerListeners = nil
		c.configs = append(c.configs, again)
	}
	c.nodes, err = node.StartAll(t.Context(), configs)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, node.CloseAll(c.nodes)) })
	c.WaitHealthy()
	return c
}

// WaitHealthy waits until every running member can serve.
func (c *Cluster) WaitHealthy() {
	c.t.Helper()
	troubled := func(n *node.Node) bool { return n != nil && n.Trouble() != "" }
	require.Eventually(c.t, func() bool { return !slices.ContainsFunc(c.nodes, troubled) },
		Patience, Poll, "the cluster did not become healthy")
}

// Endpoints returns each member's client host:port, stopped members included.
func (c *Cluster) Endpoints() []string {
	endpoints := make([]string, len(c.configs))
	for i, cfg := range c.configs {
		endpoints[i] = cfg.ListenClients[0]
	}
	return endpoints
}

// PeerAddress returns the host:port at which a member's peers reach it.
func (c *Cluster) PeerAddress(member int) string { return c.configs[member].ListenPeers[0] }

// DataDir returns a member's data directory.
func (c *Cluster) DataDir(member int) string { return c.configs[member].Server.DataDir }

// Server returns a running member, as a backend with no network in between.
func (c *Cluster) Server(member int) *server.Server { return c.nodes[member].Server() }

// Client returns a new client of the whole cluster.
func (c *Cluster) Client() *client.Client {
	c.t.Helper()
	connected, err := client.New(client.Config{Endpoints: c.Endpoints()})
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = connected.Close() }) // the test may have closed it
	return connected
}

// Leader waits until a running member leads, and returns its number.
func (c *Cluster) Leader() (member int) {
	c.t.Helper()
	require.Eventually(c.t, func() bool {
		member = slices.IndexFunc(c.nodes, c.leads)
		return member >= 0
	}, Patience, Poll, "no member became leader")
	return member
}

func (c *Cluster) leads(n *node.Node) bool {
	if n == nil || n.Trouble() != "" {
		return false
	}
	resp, err := n.Server().Do(auth.AsMember(c.t.Context()), ops.Status(&pb.GetStatus{}))
	return err == nil && resp.GetStatus().GetLeaderId() == resp.GetStatus().GetMemberId()
}

// Stop shuts a member down, as SIGTERM would.
func (c *Cluster) Stop(member int) {
	c.t.Helper()
	require.NoError(c.t, c.nodes[member].Close())
	c.nodes[member] = nil
}

// Restart starts a stopped member from its data directory, on its old addresses.
func (c *Cluster) Restart(member int) {
	c.t.Helper()
	require.Nil(c.t, c.nodes[member], "the member is running")
	restarted, err := node.Start(c.t.Context(), c.configs[member])
	require.NoError(c.t, err)
	c.nodes[member] = restarted
}
