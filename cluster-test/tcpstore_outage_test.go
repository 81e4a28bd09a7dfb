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

func TestTorchsBlockingPopsOnSeveralProxiesNeverFindTheQueueEmpty(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	python := needs.Torch(t)
	c := startCluster(t, 3)
	args := []string{"testdata/tcpstore_queue.py"}
	for i, endpoints := 0, c.Endpoints(); i < len(endpoints); i++ {
		// Each proxy begins on a member of its own.
		addr, _ := c.startProxy("--endpoints="+endpoints[i], "--endpoints="+endpoints[(i+1)%3], "--namespace=job", "--torch")
		args = append(args, addr)
	}
	consumers, finish := scriptedCounter(t, "", exec.Command(python, args...))
	consumers.countTo(40)
	consumers.await(40)
	for _, total := range []int{80, 120} {
		leader := c.leader()
		consumers.countTo(total)
		leader.Kill()
		consumers.await(total)
		c.restart()
	}
	assert.Contains(t, finish(), "items: 120 left: 0 keys: 0\n")
}

func TestNCCLsWatchdogIsNotHeldUpWhileTheClusterIsAway(t *testing.T) {
	t.Parallel()
	python := needs.Torch(t)
	c := startCluster(t, 1)
	hung := filepath.Join(t.TempDir(), "hung")
	node := start(t, c.muster("run", "--", python, "testdata/nccl_monitor.py", hung))
	node.waitLine(`polling$`)
	c.Members[0].Pause()
	require.NoError(t, os.WriteFile(hung, nil, 0o600))
	node.waitLine(`the monitor read rank 0$`)
	node.waitLine(`the watchdog may abort$`)
	c.Members[0].Resume()
	node.succeed()
}
