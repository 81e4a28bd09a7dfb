// Package simcluster runs whole clusters in virtual time. The members, their logs, their front ends
// and their clients are real. The network is simnet's, and the disks are diskfault's, on real files.
//
// What a process would do cannot be had: nothing stops a member's timers, or uses up its processor.
// Tests of that, and of other programs, are in cluster-test.
package simcluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/frontend/proxy"
	"github.com/muster/muster/internal/testkit/bubble"
	"github.com/muster/muster/internal/testkit/simnet"
	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/server"
)

const (
	// Timeout is how long, in virtual time, to wait for something that must happen.
	Timeout = time.Minute
	// ClientHost is where all clients and proxies run.
	ClientHost = "clients"

	pollInterval = 20 * time.Millisecond
	// drainTime lets the sleeping goroutines of closed members and clients end. The clock stops with the test.
	drainTime = 10 * time.Minute
)

// Config describes a cluster.
type Config struct {
	Size int
	// Latency is the least that a message takes, and SyncTime what a sync takes. Zero is a fast machine's.
	Latency, SyncTime time.Duration
	// Adjust, if set, may change a member's configuration at each start.
	Adjust func(*server.Config)
}

// Cluster is a set of members, and their network.
type Cluster struct {
	// Members are named m1, m2 and so on, and so are their hosts.
	Members []*Member
	Network *simnet.Network
	// Clients has the sockets of all clients.
	Clients *simnet.Process
	// Logger writes between the members' lines, in the log that a failed test leaves.
	Logger hclog.Logger

	t        *testing.T
	config   Config
	dir      string
	log      *logBuffer
	named    int
	lastPort uint16
	running  sync.WaitGroup
	// pausing is held by the one goroutine that may call synctest.Wait.
	pausing wake.Lock
}

// Test runs a test in a bubble, with a healthy cluster. It fails if a member stops by itself.
func Test(t *testing.T, config Config, test func(*testing.T, *Cluster)) {
	t.Helper()
	config.SyncTime = cmp.Or(config.SyncTime, 500*time.Microsecond)
	log := &logBuffer{}
	t.Cleanup(func() {
		if t.Failed() {
			saveLog(t, log)
		}
	})
	bubble.Test(t, func(t *testing.T) {
		c := &Cluster{t: t, config: config, dir: dataRoot(t), log: log, pausing: wake.NewLock()}
		c.Network = simnet.New(cmp.Or(config.Latency, 100*time.Microsecond))
		c.Clients = c.Network.NewProcess(ClientHost)
		c.Logger = newLogger("test", c.log)
		t.Cleanup(c.close)
		for range config.Size {
			c.NewMember()
		}
		c.Restart()
		test(t, c)
	})
}

// dataRoot prefers a file system in memory. A real sync takes no virtual time, but would take most of the real time.
func dataRoot(t *testing.T) string {
	dir, err := os.MkdirTemp("/dev/shm", "muster-simulation-")
	if err != nil {
		return t.TempDir()
	}
	t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
	return dir
}

func (c *Cluster) close() {
	for _, m := range c.Members {
		m.Kill()
	}
	c.Clients.Kill()
	c.Network.Heal()
	c.running.Wait()
	time.Sleep(drainTime)
}

func saveLog(t *testing.T, log *logBuffer) {
	file, err := os.CreateTemp("", "muster-simulation-*.log")
	require.NoError(t, err)
	_, err = file.WriteString(log.String())
	require.NoError(t, errors.Join(err, file.Close()))
	t.Logf("the members' log is in %s", file.Name())
}

// whileStill runs do once every other goroutine is blocked. They stay so unless do wakes them.
func (c *Cluster) whileStill(do func()) {
	c.pausing.Lock()
	defer c.pausing.Unlock()
	synctest.Wait()
	do()
}

// Context ends with the test, or after Timeout.
func (c *Cluster) Context() context.Context {
	ctx, cancel := context.WithTimeout(c.t.Context(), Timeout)
	c.t.Cleanup(cancel)
	return ctx
}

// Await requires that check passes within Timeout. It calls check on the caller's goroutine.
func (c *Cluster) Await(check func() error) {
	c.t.Helper()
	require.NoError(c.t, poll(c.Context(), check))
}

// Eventually is Await for a condition.
func (c *Cluster) Eventually(what string, condition func() bool) {
	c.t.Helper()
	c.Await(func() error {
		if condition() {
			return nil
		}
		return errors.New("gave up waiting until " + what)
	})
}

func poll(ctx context.Context, check func() error) error {
	for {
		if err := check(); err == nil || !wake.After(ctx, pollInterval) {
			return err
		}
	}
}

// Others returns the members that are not among those given.
func (c *Cluster) Others(members ...*Member) []*Member {
	return slices.DeleteFunc(slices.Clone(c.Members), func(m *Member) bool { return slices.Contains(members, m) })
}

// Restart starts the members that are down, and waits until all serve.
func (c *Cluster) Restart() {
	c.t.Helper()
	for _, m := range c.Members {
		if !m.Running() {
			m.Restart()
		}
	}
	c.WaitHealthy()
}

// KillAll kills every member at one instant.
func (c *Cluster) KillAll() {
	for _, m := range c.Members {
		m.Kill()
	}
}

// Endpoints returns the client addresses of the given members, or else of all.
func (c *Cluster) Endpoints(members ...*Member) (endpoints []string) {
	if len(members) == 0 {
		members = c.Members
	}
	for _, m := range members {
		endpoints = append(endpoints, m.Endpoint)
	}
	return endpoints
}

// Client returns a client that keeps to the given members, or else one of the whole cluster.
func (c *Cluster) Client(members ...*Member) *client.Client {
	c.t.Helper()
	store, err := client.New(client.Config{
		Endpoints: c.Endpoints(members...), FixedEndpoints: len(members) > 0, Dial: c.Clients.Dial,
	})
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = store.Close() })
	return store
}

// StartProxy runs muster proxy until the test ends, and returns its gRPC and TCPStore addresses.
func (c *Cluster) StartProxy(namespace string) (rpc, torch string) {
	c.t.Helper()
	c.lastPort += 2
	rpc, torch = c.Network.Address(ClientHost, c.lastPort-1), c.Network.Address(ClientHost, c.lastPort)
	store := c.Client()
	config := proxy.Config{
		Store: store, Cluster: store, Logger: newLogger(fmt.Sprint("proxy", c.lastPort/2), c.log),
		RPCAddr: rpc, TorchAddr: torch, Namespace: namespace, AllowOpenJobs: true, Listen: c.Clients.Listen,
	}
	ended := make(chan error, 1)
	go func() { ended <- proxy.Run(c.t.Context(), config) }()
	c.t.Cleanup(func() { assert.NoError(c.t, <-ended, "a proxy failed") })
	c.whileStill(func() {}) // It is listening now.
	return rpc, torch
}
