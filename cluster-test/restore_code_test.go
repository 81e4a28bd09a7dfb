package clustertest

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

func TestQueuedJobsRunWithTheirCodeAfterARestore(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	const codeBytes = 192 << 20 // well above the heap at which a member begins to collect garbage
	etcdctl, c := needs.Program(t, "etcdctl"), startCluster(t, 1)
	member := c.Members[0]
	do := func(args ...string) string { return start(t, c.muster(args...)).succeed() }
	startAgent := func() (stop func()) {
		agent := start(t, c.muster("agent", "--name", "n1", "--work-dir", t.TempDir(), "--gpus", "0"))
		agent.waitLine("registered")
		return func() { agent.Signal(syscall.SIGTERM); agent.wait() }
	}
	stopAgent := startAgent()
	do("node", "drain", "n1")

	file, src := jobFolder(t, "name: large\ncommand: sha256sum weights\n")
	weights, err := os.Create(filepath.Join(src, "weights"))
	require.NoError(t, err)
	sum := sha256.New()
	_, err = io.CopyN(io.MultiWriter(weights, sum), rand.NewChaCha8([32]byte{}), codeBytes)
	require.NoError(t, errors.Join(err, weights.Close()))
	do("job", "submit", file)
	for _, name := range []string{"twin1", "twin2"} {
		file, src := jobFolder(t, "command: sh run.sh\nname: "+name)
		require.NoError(t, os.WriteFile(filepath.Join(src, "run.sh"), []byte("echo hello"), 0o600))
		do("job", "submit", file)
	}
	stopAgent()

	proxyAddr, proxy := c.startProxy("--listen")
	backup := filepath.Join(t.TempDir(), "backup")
	withEtcdctl := func(addr string) *exec.Cmd {
		return exec.Command(etcdctl, "--endpoints", addr, "--dial-timeout", testTimeout.String(), "snapshot", "save", backup)
	}
	for _, save := range []*exec.Cmd{c.muster("snapshot", "save", backup), withEtcdctl(member.Endpoint), withEtcdctl(proxyAddr)} {
		require.NoError(t, os.RemoveAll(backup))
		start(t, save).succeed()
		status := do("snapshot", "status", "--json", backup)
		assert.Contains(t, status, `"code_archives":2,`, save)
		assert.Contains(t, status, `"jobs_without_code":[]`, save)
	}
	if runtime.GOOS == "linux" {
		for name, pid := range map[string]int{"member": member.Process().PID(), "proxy": proxy.PID()} {
			process, err := procfs.NewProc(pid)
			require.NoError(t, err)
			status, err := process.NewStatus()
			require.NoError(t, err)
			t.Logf("the %s has used at most %d MiB", name, status.VmHWM>>20)
			assert.Less(t, status.VmHWM, uint64(codeBytes), "the memory of the %s", name)
		}
	}

	member.Kill()
	restoreFrom(t, backup, member)
	c.restart()
	defer startAgent()()
	do("node", "resume", "n1")
	for job, want := range map[string]string{"large": fmt.Sprintf("%x  weights\n", sum.Sum(nil)), "twin1": "hello\n", "twin2": "hello\n"} {
		do("job", "wait", job)
		assert.Equal(t, want, do("job", "logs", job))
	}
}
