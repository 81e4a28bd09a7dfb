package clustertest

import (
	"cmp"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/ports"
)

// cluster is a testbed cluster whose waits fail the test.
type cluster struct {
	*testbed.Cluster
	t *testing.T
}

// startCluster starts a healthy cluster on loopback. flags go to "muster serve".
func startCluster(t *testing.T, size int, flags ...string) *cluster {
	t.Helper()
	return startConfigured(t, testbed.Config{Size: size, Flags: flags})
}

// startClusterOn starts a healthy cluster with one member on each host.
func startClusterOn(t *testing.T, hosts []*testbed.Host, flags ...string) *cluster {
	t.Helper()
	return startConfigured(t, testbed.Config{Hosts: hosts, Flags: flags})
}

// startConfigured ends the cluster with the test. A member that crashed fails
// the test, and a test that failed shows the members' logs.
func startConfigured(t *testing.T, config testbed.Config) *cluster {
	t.Helper()
	config.Binary, config.Dir = cmp.Or(config.Binary, binary(t)), t.TempDir()
	config.Env = append(config.Env, "GORACE=halt_on_error=1")
	started, err := testbed.Start(testContext(t), config)
	require.NoError(t, err)
	t.Cleanup(func() {
		started.Close()
		assert.NoError(t, started.Crashes())
		if t.Failed() {
			for _, m := range started.Members {
				t.Logf("log of %s (id %x):\n%s", m, m.ID(), m.LogTail())
			}
		}
	})
	return &cluster{started, t}
}

// startHosts makes a network of hosts with these names, or skips the test.
func startHosts(t *testing.T, names ...string) []*testbed.Host {
	t.Helper()
	needs.Namespaces(t)
	network, err := testbed.NewNetwork(t.TempDir(), names...)
	require.NoError(t, err)
	t.Cleanup(network.Close)
	return network.Hosts
}

// freeAddr returns a loopback host:port that no other test will take.
func freeAddr(t *testing.T) string {
	t.Helper()
	port, err := ports.Reserve()
	require.NoError(t, err)
	t.Cleanup(port.Release)
	return port.Addr
}

// leader waits for a leader, among the given members if there are any.
func (c *cluster) leader(among ...*testbed.Member) *testbed.Member {
	c.t.Helper()
	leader, err := c.Leader(testContext(c.t), among...)
	require.NoError(c.t, err)
	return leader
}

// killLeader kills the leader and returns it, without waiting for the next.
func (c *cluster) killLeader() *testbed.Member {
	c.t.Helper()
	leader := c.leader()
	leader.Kill()
	return leader
}

// restart starts the members that are down, and waits until all serve.
func (c *cluster) restart() {
	c.t.Helper()
	require.NoError(c.t, c.Restart())
	c.waitHealthy()
}

func (c *cluster) waitHealthy() {
	c.t.Helper()
	require.NoError(c.t, c.WaitHealthy(testContext(c.t)))
}

// waitConverged requires equal state hashes at one applied index.
func (c *cluster) waitConverged() {
	c.t.Helper()
	require.NoError(c.t, c.WaitConverged(testContext(c.t)))
}

// muster returns a muster command with MUSTER_ENDPOINTS set to the cluster.
func (c *cluster) muster(args ...string) *exec.Cmd {
	c.t.Helper()
	return withEnv(muster(c.t, args...), "MUSTER_ENDPOINTS="+strings.Join(c.Endpoints(), ","))
}

// musterOn is muster for a command on a host of the cluster's network.
func (c *cluster) musterOn(host *testbed.Host, args ...string) *exec.Cmd {
	c.t.Helper()
	return withEnv(host.Command(binary(c.t), args...), "MUSTER_ENDPOINTS="+strings.Join(c.HostEndpoints(), ","))
}
