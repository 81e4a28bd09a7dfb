package clustertest

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

// sharedDir returns a directory that any user may write, with a copy of muster in it.
func sharedDir(t *testing.T) string {
	needs.Root(t)
	dir, err := os.MkdirTemp("", "muster-shared") //nolint:usetesting // other users cannot enter the parent of a t.TempDir
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, os.RemoveAll(dir)) })
	require.NoError(t, os.Chmod(dir, 0o777))
	program, err := os.ReadFile(binary(t))
	require.NoError(t, err)
	syscall.ForkLock.RLock() // a child that inherited the open file would make it busy
	defer syscall.ForkLock.RUnlock()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "muster"), program, 0o755))
	return dir
}

func TestDevServesOnlyTheUserWhoStartedIt(t *testing.T) {
	t.Parallel()
	const owner, other = "65533", "65534"
	dir, setpriv, endpoints := sharedDir(t), needs.Program(t, "setpriv"), ""
	as := func(uid string, args ...string) *exec.Cmd {
		cmd := exec.Command(setpriv, append([]string{"--reuid", uid, "--regid", uid, "--clear-groups"}, args...)...)
		cmd.Dir = dir
		return withEnv(cmd, "TMPDIR="+dir, "HOME="+dir, "MUSTER_ENDPOINTS="+endpoints)
	}
	require.NoError(t, os.WriteFile(filepath.Join(dir, "id.yml"), []byte("command: id -u\n"), 0o644))
	dev := start(t, as(owner, "./muster", "dev", "--port=0"))
	endpoints = dev.waitLine(`MUSTER_ENDPOINTS=(\S+)`)[1]
	addresses := strings.Split(endpoints, ",")

	curl := []string{needs.Program(t, "curl"), "-sS", "--fail-with-body", "--noproxy", "*"}
	for _, command := range [][]string{
		{"./muster", "job", "submit", "id.yml", "--timeout=0"},
		{"./muster", "set", "muster/jobs/key", "value", "--timeout=0"},
		append(curl, "http://"+addresses[1]+"/v3/kv/put", "-d", `{"key":"aw=="}`),
		append(curl, "http://"+addresses[2]+"/ui/api/keys"),
	} {
		refused := run(t, as(other, command...))
		assert.NotZero(t, refused.status, command)
		assert.Contains(t, refused.stdout+refused.stderr, "serves only the user who started it", command)
	}
	assert.Empty(t, start(t, as(owner, "./muster", "job", "list", "--json")).succeed())
	assert.Contains(t, start(t, as(owner, "./muster", "job", "submit", "id.yml", "--follow")).succeed(), owner)
	start(t, as(owner, append(curl, "http://"+addresses[0]+"/ui/api/keys")...)).succeed()

	// The owner's proxy does not give other users the owner's identity.
	proxy := start(t, as(owner, "./muster", "proxy", "--listen=127.0.0.1:0")).proxyAddr()
	putJobKey := slices.Concat(curl, []string{"http://" + proxy + "/v3/kv/put", "-d", `{"key":"bXVzdGVyL2pvYnMvaw=="}`})
	assert.Contains(t, run(t, as(other, putJobKey...)).stdout, "permission denied")
	start(t, as(owner, putJobKey...)).succeed()

	// No other user can impersonate a member that is down, although the agent keeps dialling its port.
	name, pid := leaderOfDev(dev)
	require.NoError(t, syscall.Kill(pid, syscall.SIGKILL))
	dev.waitLine(name + " is down")
	_, err := net.Listen("tcp", addresses[name[1]-'1'])
	require.ErrorIs(t, err, syscall.EADDRINUSE)
	dev.Signal(syscall.SIGINT)
	dev.succeed()
}
