package clustertest

import (
	"fmt"
	"io"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed/torchclient"
)

// startProxy starts "muster proxy" with flags, the last of which takes the address.
func (c *cluster) startProxy(flags ...string) (addr string, proxy *process) {
	c.t.Helper()
	proxy = start(c.t, c.muster(append(append([]string{"proxy"}, flags...), "127.0.0.1:0")...))
	return proxy.proxyAddr(), proxy
}

func (p *process) proxyAddr() string { return p.waitLine(`serving \w+: address=(\S+)`)[1] }

func dialTorch(t *testing.T, addr string) *torchclient.Client {
	t.Helper()
	client, err := torchclient.Dial(testContext(t), addr)
	require.NoError(t, err)
	client.Timeout = testTimeout
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// counter is a client that adds 1 to a key over and over.
type counter struct {
	// key is as the cluster stores it.
	key string
	// countTo makes it go on until n, and await waits until it has.
	countTo, await func(n int)
}

// scriptedCounter starts a script that reads each n from its input, and prints
// "reached n". finish closes that input and returns the script's output.
func scriptedCounter(t *testing.T, key string, cmd *exec.Cmd) (_ counter, finish func() string) {
	t.Helper()
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	script := start(t, cmd)
	return counter{
			key: key,
			countTo: func(n int) {
				_, err := io.WriteString(input, strconv.Itoa(n)+"\n")
				require.NoError(t, err)
			},
			await: func(n int) { script.waitLine(fmt.Sprintf(`^reached %d$`, n)) },
		}, func() string {
			require.NoError(t, input.Close())
			return script.succeed()
		}
}

// countWhileLeadersDie counts to total in batches, and kills the leader early in
// each but the first. Every other time an add has committed whose reply was
// lost, which a plain retry would count twice.
func (c *cluster) countWhileLeadersDie(client counter, total, batches int) {
	c.t.Helper()
	step, lostReplies := total/batches, 0
	client.countTo(step)
	client.await(step)
	for batch := 1; batch < batches; batch++ {
		leader, loseReply := c.leader(), batch%2 == 1
		if loseReply {
			for _, m := range c.Members {
				m.Clients().DropReplies()
			}
		}
		client.countTo((batch + 1) * step)
		// A proxy that hears nothing may hang up before the add is sent, so this wait can run out.
		for begun := time.Now(); time.Since(begun) < 2*time.Second; time.Sleep(time.Millisecond) {
			resp, _ := leader.Ask(testContext(c.t), ops.Batch(ops.Stat([]byte(client.key))))
			if ops.Found(ops.First(resp)).GetVersion() > int64(batch*step) {
				if loseReply {
					lostReplies++
				}
				break
			}
		}
		leader.Kill()
		c.Heal()
		client.await((batch + 1) * step)
		c.restart()
	}
	require.Positive(c.t, lostReplies, "no reply was lost, so nothing was shown")
}

// meet has n clients connect at once and pass one barrier.
func meet(t *testing.T, addr string, n, size int) *errgroup.Group {
	var ranks errgroup.Group
	ctx := testContext(t)
	for range n {
		ranks.Go(func() error {
			client, err := torchclient.Dial(ctx, addr)
			if err != nil {
				return err
			}
			defer client.Close()
			client.Timeout = testTimeout
			return client.Barrier("start", int64(size))
		})
	}
	return &ranks
}

func TestProxyBarrierOfThousandsOutlivesTheLeader(t *testing.T) {
	t.Parallel()
	const size = 4096
	var files syscall.Rlimit
	require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &files))
	if files.Cur < size+256 {
		t.Skipf("needs an open-file limit of %d", size+256)
	}
	c := startCluster(t, 3)
	addr, _ := c.startProxy("--namespace=job", "--torch")
	ranks, last := meet(t, addr, size-1, size), dialTorch(t, addr)
	arrivals := func() int {
		count, err := last.Get("start")
		require.NoError(t, err)
		n, err := strconv.Atoi(string(count))
		require.NoError(t, err)
		return n
	}
	require.Positive(t, arrivals())
	c.killLeader()
	eventually(t, "the others have arrived", func() bool { return arrivals() >= size-1 })
	require.NoError(t, last.Barrier("start", size))
	require.NoError(t, ranks.Wait())
	assert.Equal(t, size, arrivals())
}

func TestProxyShortOfFilesSaysSoAndStillFailsOver(t *testing.T) {
	t.Parallel()
	const limit, size = 64, 100
	c := startCluster(t, 3)
	proxy := start(t, withEnv(exec.Command("sh", "-c", fmt.Sprintf(`ulimit -n %d && exec "$@"`, limit), "sh",
		binary(t), "proxy", "--namespace=job", "--torch=127.0.0.1:0"), "MUSTER_ENDPOINTS="+strings.Join(c.Endpoints(), ",")))
	addr := proxy.proxyAddr()
	early := dialTorch(t, addr)
	ranks := meet(t, addr, size, size)
	proxy.waitLine(fmt.Sprintf(`out of file descriptors.*ulimit -n.*limit=%d`, limit))

	c.KillAll()
	c.restart()
	// Opening the barrier frees the ranks' files, and those who queued get their turn.
	_, err := early.Add("start", size)
	require.NoError(t, err)
	require.NoError(t, ranks.Wait())
}

func TestProxyStartsBeforeItsClusterAndFlushesAtSIGTERM(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	c.KillAll()
	addr, proxy := c.startProxy("--prefix=team", "--namespace=a/b", "--torch")
	proxy.waitLine(`holding calls until the cluster can serve`)
	require.NoError(t, dialTorch(t, addr).Set("k", []byte("kept")))
	proxy.Signal(syscall.SIGTERM)
	c.restart()
	proxy.succeed()
	assert.Equal(t, "kept", strings.TrimSpace(start(t, c.muster("get", "team/a%2Fb//k")).succeed()))
}

func TestProxyNamesTheWritesItCouldNotFinish(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	proxy := start(t, muster(t, "proxy", "--endpoints", freeAddr(t), "--namespace=job", "--torch=127.0.0.1:0"))
	require.NoError(t, dialTorch(t, proxy.proxyAddr()).Set("k", []byte("lost")))
	proxy.Signal(syscall.SIGTERM)
	ended := proxy.wait()
	assert.Equal(t, 3, ended.status)
	assert.Contains(t, ended.stderr, "yet to confirm 1 of the TCPStore clients' writes")
}

func TestProxyRefusesBadFlags(t *testing.T) {
	t.Parallel()
	taken := start(t, muster(t, "proxy", "--endpoints", freeAddr(t), "--listen=127.0.0.1:0")).proxyAddr()
	for flags, want := range map[string]string{
		"":                                   "nothing to serve",
		"--torch=127.0.0.1:0":                "--torch needs a --namespace",
		"--listen=127.0.0.1:0 --namespace=n": "--namespace applies only to --torch",
		"--namespace=n --torch=:0 --torch-allow=gpu1": `"gpu1" is neither an IP address nor a CIDR network`,
		"--namespace=n --torch=29500":                 "cannot listen for TCPStore clients on 29500",
		"--namespace=n --torch=" + taken:              taken + ": address already in use",
	} {
		ended := run(t, muster(t, append([]string{"proxy", "--endpoints", freeAddr(t)}, strings.Fields(flags)...)...))
		assert.Equal(t, 2, ended.status, flags)
		assert.Contains(t, ended.stderr, want)
	}
}
