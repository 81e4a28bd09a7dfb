package clustertest

import (
	"fmt"
	"net"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
)

func TestManualEmptiesAFullStoreAndRaisesItsQuota(t *testing.T) {
	t.Parallel()
	const fill = "head -c 70000 /dev/zero | muster set --prefix trial1 large --file -"
	o := newOperator(t)
	o.on(adminHost, "export ETCD_QUOTA_BACKEND_BYTES=64KiB")
	o.follow("Running a cluster")
	o.on(adminHost, fill)
	refused := o.try(adminHost, "muster set k v")
	assert.Equal(t, 3, refused.status)
	assert.Contains(t, refused.stderr, "the store is full")

	assert.Regexp(t, `(?s)Size: +6\d KiB of 64 KiB.*NOSPACE`, o.step("A full store"))
	o.step("A full store")
	o.on(adminHost, "muster set k v\n"+fill)
	assert.Equal(t, 3, o.try(adminHost, "muster set other v").status)

	o.stop("a", "b", "c")
	o.follow("A full store")
	assert.NotContains(t, o.on(adminHost, "muster set other v\nmuster status"), "NOSPACE")
}

func TestIdleConnectionsCannotTakeAMembersFiles(t *testing.T) {
	t.Parallel()
	const files = 256
	clients, peers := freeAddr(t), freeAddr(t)
	member := start(t, withEnv(exec.Command("sh", "-c", fmt.Sprintf(`ulimit -n %d && exec "$@"`, files), "sh", binary(t), "serve",
		"--data-dir", filepath.Join(t.TempDir(), "data"), "--snapshot-count=20",
		"--listen-client-urls=http://"+clients, "--listen-peer-urls=http://"+peers)))
	member.waitLine(fmt.Sprintf(`few clients can connect.*ulimit -n.*limit=%d`, files))
	early, err := client.New(client.Config{Endpoints: []string{clients}})
	require.NoError(t, err)
	defer early.Close()
	require.NoError(t, early.Set(testContext(t), "k", nil))

	// They dial concurrently. Dialling in turn on a busy machine, the first would time out before the last connected.
	idlers := make([]net.Conn, 2*files)
	var dialling errgroup.Group
	for i := range idlers {
		dialling.Go(func() (err error) {
			if idlers[i], err = net.Dial("tcp", []string{clients, peers}[i%2]); err == nil {
				t.Cleanup(func() { _ = idlers[i].Close() })
			}
			return err
		})
	}
	require.NoError(t, dialling.Wait())
	member.waitLine(`refusing connections.*may open 256 files.*ulimit -n`)
	for range 30 {
		require.NoError(t, early.Set(testContext(t), "k", nil))
	}
	member.waitLine("snapshot saved")
	assert.NotContains(t, member.Output(), "too many open files")

	for _, idler := range idlers {
		require.NoError(t, idler.Close())
	}
	assert.Equal(t, "1", strings.TrimSpace(start(t, muster(t, "count", "--endpoints", clients)).succeed()))
}

func TestAFullStoreRefusesAProxysClients(t *testing.T) {
	t.Parallel()
	c, metrics := startCluster(t, 1, "--quota-backend-bytes=1KiB"), freeAddr(t)
	addr, proxy := c.startProxy("--listen-metrics="+metrics, "--namespace=job", "--torch")
	refused, reader := dialTorch(t, addr), dialTorch(t, addr)
	require.NoError(t, refused.Set("large", make([]byte, 2000)))
	_, err := refused.Add("count", 1)
	require.Error(t, err)
	proxy.waitLine("closing a TCPStore connection.*the store is full")
	assert.Contains(t, scrape(t, metrics), `muster_request_errors_total{code="no_space"} 1`)

	_, err = reader.Delete("large")
	require.NoError(t, err)
	_, err = reader.Add("count", 1)
	require.NoError(t, err)
}
