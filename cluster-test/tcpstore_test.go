package clustertest

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

func TestTorchClientRunsEveryOperation(t *testing.T) {
	t.Parallel()
	python := needs.Torch(t)
	addr, _ := startCluster(t, 3).startProxy("--namespace=job", "--torch")
	assert.Contains(t, start(t, exec.Command(python, "testdata/tcpstore_ops.py", addr)).succeed(), "all passed")
}

func TestTorchClientCountsExactlyWhileLeadersDie(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	python := needs.Torch(t)
	c := startCluster(t, 3)
	addr, _ := c.startProxy("--namespace=job", "--torch")
	client, finish := scriptedCounter(t, "job//count", exec.Command(python, "testdata/tcpstore_count.py", addr))
	c.countWhileLeadersDie(client, 1000, 10)
	assert.Contains(t, finish(), "adds: 1000 appends: 1000\n")
	c.waitConverged()
}

func TestStockTorchrunOutlivesLeadersThroughProxies(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	python := needs.Torch(t)
	c := startCluster(t, 3)
	proceed := filepath.Join(t.TempDir(), "proceed")
	startNode := func() *process {
		addr, _ := c.startProxy("--namespace=job", "--torch")
		return start(t, withEnv(exec.Command(python, "-m", "torch.distributed.run",
			"--rdzv-backend=c10d", "--rdzv-conf=is_host=0", "--rdzv-endpoint="+addr, "--rdzv-id=demo",
			"--nnodes=2", "--max-restarts=0", "--local-addr=127.0.0.1", "testdata/c10d_worker.py", proceed)))
	}

	first := startNode()
	start(t, c.muster("wait", "job//torch.rendezvous.demo", "--timeout", testTimeout.String())).succeed()
	c.killLeader()
	nodes := []*process{first, startNode()}
	for _, node := range nodes {
		node.waitLine(`^formed$`)
	}
	c.restart()
	c.killLeader()
	require.NoError(t, os.WriteFile(proceed, nil, 0o600))
	for _, node := range nodes {
		assert.Contains(t, node.succeed(), "sum 3\n")
	}
}
