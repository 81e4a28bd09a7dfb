package clustertest

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strconv"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/registry/trial"
	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	someTrial = "u/e/t"
	serverKey = someTrial + "/gen_servers/s"
	// idleServer prints its own process id and that of a child.
	idleServer = `sleep 600 & echo "pids $$ $!"; while :; do wait; done`
)

// register runs a shell script under serverKey.
func (c *cluster) register(script string, flags ...string) *process {
	args := append([]string{"register", serverKey, "{ip}:80"}, flags...)
	return start(c.t, c.muster(append(args, "--", "sh", "-c", script)...))
}

func (p *process) serverPIDs() (pids [2]int) {
	for i, text := range p.waitLine(`^pids (\d+) (\d+)$`)[1:] {
		pids[i], _ = strconv.Atoi(text)
	}
	return pids
}

func (c *cluster) showTrial() (shown trial.Trial) {
	c.t.Helper()
	if ended := run(c.t, c.muster("trial", "show", "--json", "--timeout=1m", someTrial)); ended.status != 1 {
		require.NoError(c.t, json.Unmarshal([]byte(ended.stdout), &shown), ended.stderr)
	}
	return shown
}

// serverLiveness is empty if nothing is known of a generation server.
func (c *cluster) serverLiveness() trial.Liveness {
	c.t.Helper()
	if servers := c.showTrial().GenServers; len(servers) > 0 {
		return servers[0].Liveness
	}
	return ""
}

func awaitKey(t *testing.T, store *client.Client, key string) client.KeyValue {
	t.Helper()
	kv, err := store.WaitGet(testContext(t), key)
	require.NoError(t, err)
	return kv
}

func TestKilledRegistrationExpiresAndStaysLost(t *testing.T) {
	t.Parallel()
	const ttl = 2 * time.Second
	c := startCluster(t, 3, "--snapshot-count=16")
	store := c.client()
	server := c.register(idleServer, "--ttl="+ttl.String())
	pids := server.serverPIDs()
	assert.Equal(t, "127.0.0.1:80", string(awaitKey(t, store, serverKey).Value))

	server.Kill()
	began, killed := time.Now(), c.statusOf(c.leader())
	var age time.Duration
	eventually(t, "the key is gone", func() bool {
		// Time is read before the key, so a slow test cannot blame the cluster.
		now := c.statusOf(c.leader())
		age = time.Duration(now.GetClusterTimeMs()-killed.GetClusterTimeMs()) * time.Millisecond
		limit := ttl + time.Second
		if stalled := time.Since(began)-age >= 500*time.Millisecond; stalled || now.GetTerm() != killed.GetTerm() {
			limit += reconnectGrace // a machine this busy has caused an outage
		}
		missing, err := store.Missing(testContext(t), serverKey)
		require.NoError(t, err)
		require.True(t, len(missing) > 0 || age <= limit, "it is still there after %v", age)
		return len(missing) > 0
	})
	t.Logf("gone after %v of cluster time", age)
	requireGone(t, pids[0])
	requireGone(t, pids[1])

	lost := c.showTrial().GenServers
	require.Len(t, lost, 1)
	assert.Equal(t, trial.Lost, lost[0].Liveness)
	assert.WithinDuration(t, time.Now(), lost[0].LostAt, testTimeout)
	for i := range 64 {
		require.NoError(t, store.Set(testContext(t), "filler", []byte{byte(i)}))
	}
	compact := &pb.Compact{Revision: awaitKey(t, store, "filler").ModRevision}
	_, err := store.Do(testContext(t), &pb.Request{Body: &pb.Request_Compact{Compact: compact}})
	require.NoError(t, err)
	c.KillAll()
	c.restart()
	c.waitConverged()
	assert.Equal(t, lost, c.showTrial().GenServers)
}

func TestHealthyRegistrationStaysThroughKillsAndPausesOfTheLeader(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	health := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
	defer health.Close()
	c := startCluster(t, 3)
	store := c.client()
	c.register(idleServer, "--ttl="+holderTTL.String(), "--health="+health.URL)
	first := awaitKey(t, store, serverKey)
	for range 2 {
		c.passClusterTime(holderTTL+reconnectGrace, c.Others(c.killLeader())...)
		c.restart()
		paused := c.leader()
		paused.Pause()
		c.passClusterTime(holderTTL+reconnectGrace, c.Others(paused)...)
		paused.Resume()
		c.waitHealthy()
	}
	c.passClusterTime(holderTTL)
	assert.Equal(t, first, awaitKey(t, store, serverKey), "it was never written again")
}

func TestRegister(t *testing.T) {
	t.Parallel()
	shared := startCluster(t, 1)
	store := shared.client()
	test := func(name string, body func(t *testing.T, c *cluster)) {
		t.Run(name, func(t *testing.T) {
			_, err := store.Do(testContext(t), ops.Batch(ops.DeleteBelow(nil)))
			require.NoError(t, err)
			body(t, &cluster{shared.Cluster, t})
		})
	}

	test("a clean stop withdraws the key and passes the status on", func(t *testing.T, c *cluster) {
		server := c.register(`trap 'echo reloaded' HUP; trap 'echo stopping; exit 7' TERM; `+idleServer, "--ttl=1h")
		pids := server.serverPIDs()
		awaitKey(t, store, serverKey)
		server.Signal(syscall.SIGHUP)
		server.waitLine(`^reloaded$`)
		assert.Equal(t, trial.Live, c.serverLiveness())
		server.Signal(syscall.SIGTERM)
		ended := server.wait()
		assert.Equal(t, 7, ended.status)
		assert.Contains(t, ended.stdout, "stopping\n")
		assert.Empty(t, c.serverLiveness())
		requireGone(t, pids[1])
	})

	test("a crash is lost at once", func(t *testing.T, c *cluster) {
		server := c.register(idleServer, "--ttl=1h")
		pids := server.serverPIDs()
		awaitKey(t, store, serverKey)
		require.NoError(t, syscall.Kill(pids[0], syscall.SIGKILL))
		ended := server.wait()
		assert.Equal(t, 137, ended.status)
		assert.Contains(t, ended.stderr, "sh was killed by SIGKILL")
		assert.Equal(t, trial.Lost, c.serverLiveness())
		requireGone(t, pids[1])
	})

	test("a quick command leaves nothing", func(t *testing.T, c *cluster) {
		assert.Equal(t, "done\n", c.register("echo done", "--ttl=1h").succeed())
		assert.Empty(t, c.serverLiveness())
	})

	test("a command that will not stop is killed", func(t *testing.T, c *cluster) {
		server := c.register(`trap '' TERM; `+idleServer, "--shutdown-grace=100ms")
		pids := server.serverPIDs()
		server.Signal(syscall.SIGTERM)
		assert.Equal(t, 137, server.wait().status)
		requireGone(t, pids[1])
	})

	test("the key comes back after a pause longer than its lease", func(t *testing.T, c *cluster) {
		server := c.register(idleServer, "--ttl=1s", "--unique")
		key := server.waitLine(`registered (` + serverKey + `/[0-9a-f]{8}) =`)[1]
		server.Signal(syscall.SIGSTOP)
		eventually(t, "the server is lost", func() bool { return c.serverLiveness() == trial.Lost })
		server.Signal(syscall.SIGCONT)
		assert.NotZero(t, awaitKey(t, store, key).Lease)
		server.Signal(syscall.SIGINT)
		server.Signal(syscall.SIGTERM)
		server.wait()
	})

	test("the key follows the health check", func(t *testing.T, c *cluster) {
		var healthy atomic.Bool
		var asked atomic.Int64
		health := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if asked.Add(1); !healthy.Load() {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		}))
		defer health.Close()
		server := c.register(idleServer, "--ttl=1h", "--health="+health.URL, "--health-interval=10ms", "--health-timeout=1m")
		eventually(t, "it has been checked for a while", func() bool { return asked.Load() > 5 })
		assert.Empty(t, c.serverLiveness())
		for range 2 {
			healthy.Store(true)
			awaitKey(t, store, serverKey)
			healthy.Store(false)
			eventually(t, "the server is lost", func() bool { return c.serverLiveness() == trial.Lost })
		}
		server.waitLine(`removing .* answered 503`)
		server.Signal(syscall.SIGTERM)
		assert.Equal(t, 143, server.wait().status)
		assert.Empty(t, c.serverLiveness(), "it was stopped on purpose")
	})

	test("mistakes are found before the command starts", func(t *testing.T, c *cluster) {
		for want, args := range map[string][]string{
			"then -- and the command": {"k", "--", "echo"},
			"no command to run":       {"k", "v", "--"},
			"KEY is empty":            {"", "v", "--unique", "--", "echo"},
			"--ttl must be at least":  {"k", "v", "--ttl=0", "--", "echo"},
			"is not a URL such as":    {"k", "v", "--health=localhost:80/health", "--", "echo"},
			"need a --health URL":     {"k", "v", "--health-failures=1", "--", "echo"},
			"file not found":          {"k", "v", "--", "no-such-program"},
		} {
			ended := run(t, c.muster(append([]string{"register"}, args...)...))
			assert.Equal(t, 2, ended.status, want)
			assert.Contains(t, ended.stderr, want)
			assert.Empty(t, ended.stdout)
		}
		ended := c.register("echo started", "--endpoints="+freeAddr(t), "--cluster-timeout=200ms").wait()
		assert.Equal(t, 3, ended.status)
		assert.Empty(t, ended.stdout)
	})
}
