// Package membertest runs real members inside a test's process, on free loopback
// ports and in temporary directories. All of it ends with the test.
package membertest

import (
	"slices"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/bcrypt"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
	"github.com/muster/muster/server/member"
)

const (
	// Timeout is how long to wait for something that must happen, on a loaded machine.
	Timeout = 30 * time.Second
	// Poll is how often to look meanwhile.
	Poll = 10 * time.Millisecond
)

// Under the race detector a password at its real cost takes over a second.
func init() { auth.HashCost = bcrypt.MinCost }

// Cluster is a set of members, numbered from 0 and named from m1.
type Cluster struct {
	t       testing.TB
	configs []member.Config  // for a restart on the same addresses
	members []*member.Member // nil while stopped
}

// Start starts a cluster, and waits until every member can serve. Each adjust
// may change each member's configuration.
func Start(t testing.TB, size int, adjust ...func(*server.Config)) *Cluster {
	t.Helper()
	configs, err := member.Loopback(t.Context(), size, t.TempDir())
	require.NoError(t, err)
	c := &Cluster{t: t}
	for i := range configs {
		cfg := &configs[i]
		cfg.Server.Logger = hclog.New(&hclog.LoggerOptions{
			Name: cfg.Server.Name, Level: hclog.Warn, Output: t.Output(),
		})
		cfg.Server.NeverRan = true
		for _, change := range adjust {
			change(&cfg.Server)
		}
		again := member.Config{
			Server:        cfg.Server,
			ListenClients: []string{cfg.ClientListeners[0].Addr().String()},
			ListenPeers:   []string{cfg.Server.PeerListeners[0].Addr().String()},
		}
		again.Server.PeerListeners = nil
		c.configs = append(c.configs, again)
	}
	c.members, err = member.StartAll(t.Context(), configs)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, member.CloseAll(c.members)) })
	c.WaitHealthy()
	return c
}

// WaitHealthy waits until every running member can serve.
func (c *Cluster) WaitHealthy() {
	c.t.Helper()
	troubled := func(m *member.Member) bool { return m != nil && m.Trouble() != "" }
	require.Eventually(c.t, func() bool { return !slices.ContainsFunc(c.members, troubled) },
		Timeout, Poll, "the cluster did not become healthy")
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
func (c *Cluster) PeerAddress(i int) string { return c.configs[i].ListenPeers[0] }

// DataDir returns a member's data directory.
func (c *Cluster) DataDir(i int) string { return c.configs[i].Server.DataDir }

// Server returns a running member, as a backend with no network in between.
func (c *Cluster) Server(i int) *server.Server { return c.members[i].Server() }

// Client returns a new client of the whole cluster.
func (c *Cluster) Client() *client.Client {
	c.t.Helper()
	return Connect(c.t, client.Config{Endpoints: c.Endpoints()})
}

// Leader waits until a running member leads, and returns its number.
func (c *Cluster) Leader() (i int) {
	c.t.Helper()
	require.Eventually(c.t, func() bool {
		i = slices.IndexFunc(c.members, c.leads)
		return i >= 0
	}, Timeout, Poll, "no member became leader")
	return i
}

func (c *Cluster) leads(m *member.Member) bool {
	if m == nil || m.Trouble() != "" {
		return false
	}
	resp, err := m.Server().Do(auth.AsMember(c.t.Context()), ops.Status(&pb.GetStatus{}))
	return err == nil && resp.GetStatus().GetLeaderId() == resp.GetStatus().GetMemberId()
}

// Stop shuts a member down, as SIGTERM would.
func (c *Cluster) Stop(i int) {
	c.t.Helper()
	require.NoError(c.t, c.members[i].Close())
	c.members[i] = nil
}

// Restart starts a stopped member from its data directory, on its old addresses.
func (c *Cluster) Restart(i int) {
	c.t.Helper()
	require.Nil(c.t, c.members[i], "the member is running")
	restarted, err := member.Start(c.t.Context(), c.configs[i])
	require.NoError(c.t, err)
	c.members[i] = restarted
}
