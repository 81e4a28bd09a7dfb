package clustertest

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

func writeSecrets(t *testing.T, file string, letters ...string) {
	var text string
	for _, letter := range letters {
		text += strings.Repeat(letter, 32) + "\n"
	}
	require.NoError(t, os.WriteFile(file, []byte(text), 0o600))
}

func TestAccessControlNeedsAGuardedPeerPort(t *testing.T) {
	t.Parallel()
	etcdctl, host, dir := needs.Program(t, "etcdctl"), startHosts(t, "a")[0], t.TempDir()
	secret := filepath.Join(dir, "secret")
	writeSecrets(t, secret, "a")
	serve := func(flags ...string) *process {
		return start(t, host.Command(binary(t), append([]string{"serve", "--data-dir", filepath.Join(dir, "data"), "--listen-peer-urls", "http://" + host.IP + ":2380"}, flags...)...))
	}
	ask := func(line string) outcome {
		return run(t, host.Command(etcdctl, append(strings.Fields(line), "--dial-timeout=1m", "--command-timeout=1m")...))
	}

	member := serve()
	member.waitLine("INSECURE: anyone who can reach the peer port")
	for _, line := range []string{"user add root:hush", "role add root", "user grant-role root root"} {
		require.Zero(t, ask(line).status, line)
	}
	assert.Contains(t, ask("auth enable").stderr, "takes anyone for a member")
	require.Zero(t, ask("put k v").status, "the refusal holds up no later write")
	member.Kill()

	member = serve("--peer-secret-file", secret)
	member.waitLine("INSECURE: members talk in the clear")
	require.Zero(t, ask("auth enable").status)
	member.Kill()

	ended := serve().wait()
	assert.NotZero(t, ended.status)
	assert.Contains(t, ended.stderr, "access control is on, but the peer port")

	serve("--unsafe-open-peer-port").waitLine("INSECURE: anyone who can reach the peer port")
	assert.Equal(t, "k\nv\n", ask("get k --user root:hush").stdout)
}

func TestAMemberJoinsOnlyWithTheClustersSecret(t *testing.T) {
	t.Parallel()
	dir, clients, peers := t.TempDir(), []string{freeAddr(t), freeAddr(t)}, []string{freeAddr(t), freeAddr(t)}
	serve := func(i int, flags ...string) *process {
		name := fmt.Sprint("m", i)
		return start(t, muster(t, append([]string{
			"serve", "--name", name, "--data-dir", filepath.Join(dir, name), "--auto-tls", "--listen-client-urls", "https://" + clients[i],
			"--peer-auto-tls", "--listen-peer-urls", "https://" + peers[i], "--peer-secret-file", filepath.Join(dir, name+".secret"),
		}, flags...)...))
	}
	ask := func(i int, line string) string {
		return start(t, muster(t, append(strings.Fields(line), "--endpoints", clients[i], "--insecure-skip-tls-verify", "--timeout", testTimeout.String())...)).succeed()
	}
	writeSecrets(t, filepath.Join(dir, "m0.secret"), "a")
	writeSecrets(t, filepath.Join(dir, "m1.secret"), "b", "a")
	first := serve(0)
	ask(0, "set k v")
	ask(0, "member add m1 --peer-urls https://"+peers[1])

	// As 'member add' lists a member that was started before TLS was turned on.
	join := []string{"--initial-cluster-state=existing", "--initial-cluster", "m0=http://" + peers[0] + ",m1=https://" + peers[1]}
	refused := serve(1, join...)
	first.waitLine("refused a connection.*peer-secret-file is not in this member's")
	refused.Kill()

	writeSecrets(t, filepath.Join(dir, "m0.secret"), "a", "b")
	second := serve(1, join...)
	assert.Equal(t, "v\n", ask(1, "get k"))
	assert.NotRegexp(t, "a{32}|b{32}", first.Output()+refused.Output()+second.Output())
}
