package clustertest

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/certstest"
	"github.com/muster/muster/internal/testkit/needs"
)

// tlsCluster has mutual TLS on both ports, from one CA and one set of files.
type tlsCluster struct {
	t  *testing.T
	ca *certstest.CA
	// trusted is the file of CAs that members and clients read.
	trusted       string
	member, alice certstest.Pair
	// plain is a further client address of the first member, without TLS.
	plain            string
	addrs, peerAddrs []string
	members          []*process
	dir              string
}

func startTLSCluster(t *testing.T, size int) *tlsCluster {
	c := &tlsCluster{t: t, ca: certstest.NewCA(t), dir: t.TempDir(), plain: freeAddr(t)}
	c.trusted, c.member, c.alice = filepath.Join(c.dir, "ca.pem"), c.ca.Issue("member", "127.0.0.1"), c.ca.Issue("alice")
	certstest.Overwrite(t, c.trusted, c.ca.File)
	for range size {
		c.addrs, c.peerAddrs = append(c.addrs, freeAddr(t)), append(c.peerAddrs, freeAddr(t))
	}
	for i := range size {
		c.members = append(c.members, c.serve(i))
	}
	for i := range size {
		c.awaitServing(i)
	}
	return c
}

// serve gives the peer port its settings as etcd's variables, which flags override.
func (c *tlsCluster) serve(i int, flags ...string) *process {
	var peers []string
	for j, addr := range c.peerAddrs {
		peers = append(peers, fmt.Sprintf("m%d=https://%s", j, addr))
	}
	listen := "https://" + c.addrs[i]
	if i == 0 {
		listen += ",http://" + c.plain
	}
	name := fmt.Sprint("m", i)
	member := start(c.t, withEnv(muster(c.t, append([]string{
		"serve", "--name", name, "--data-dir", filepath.Join(c.dir, name), "--initial-cluster", strings.Join(peers, ","),
		"--listen-client-urls", listen, "--cert-file", c.member.CertFile, "--key-file", c.member.KeyFile,
		"--trusted-ca-file", c.trusted, "--client-cert-auth",
	}, flags...)...), "ETCD_PEER_CERT_FILE="+c.member.CertFile, "ETCD_PEER_KEY_FILE="+c.member.KeyFile, "ETCD_PEER_TRUSTED_CA_FILE="+c.trusted))
	member.waitLine("listening for clients")
	return member
}

func (c *tlsCluster) awaitServing(i int) {
	eventually(c.t, "the member serves", func() bool { return run(c.t, c.muster("status", "--endpoints", c.addrs[i])).status == 0 })
}

func (c *tlsCluster) asAlice(cmd *exec.Cmd) *exec.Cmd {
	return withEnv(cmd, "MUSTER_ENDPOINTS="+strings.Join(c.addrs, ","),
		"MUSTER_CACERT="+c.trusted, "MUSTER_CERT="+c.alice.CertFile, "MUSTER_KEY="+c.alice.KeyFile)
}

func (c *tlsCluster) muster(args ...string) *exec.Cmd { return c.asAlice(muster(c.t, args...)) }

// aliceFlags suit muster, etcdctl and curl alike.
func (c *tlsCluster) aliceFlags(args ...string) []string {
	return append([]string{"--cacert", c.trusted, "--cert", c.alice.CertFile, "--key", c.alice.KeyFile}, args...)
}

func (c *tlsCluster) etcdctl(args ...string) *exec.Cmd {
	timeouts := []string{"--dial-timeout", testTimeout.String(), "--command-timeout", testTimeout.String()}
	return exec.Command(needs.Program(c.t, "etcdctl"), append(timeouts, args...)...)
}

func (c *tlsCluster) curl(args ...string) *exec.Cmd {
	return exec.Command(needs.Program(c.t, "curl"), append([]string{"-sS", "--noproxy", "*"}, args...)...)
}

func TestTLSWithRealClients(t *testing.T) {
	t.Parallel()
	c := startTLSCluster(t, 1)
	proxy := start(t, c.muster("proxy", "--listen", "https://127.0.0.1:0",
		"--cert-file", c.member.CertFile, "--key-file", c.member.KeyFile, "--trusted-ca-file", c.trusted))
	for _, addr := range []string{c.addrs[0], proxy.proxyAddr()} {
		url := "https://" + addr
		assert.Equal(t, "OK\n", start(t, c.etcdctl(c.aliceFlags("--endpoints", url, "put", "a", "1")...)).succeed())
		assert.Contains(t, start(t, c.etcdctl(c.aliceFlags("--endpoints", url, "member", "list")...)).succeed(), url)
		assert.Contains(t, start(t, c.curl(c.aliceFlags(url+"/v3/kv/range", "-d", `{"key":"YQ=="}`)...)).succeed(), `"MQ=="`)
		assert.Contains(t, start(t, c.curl(c.aliceFlags(url+"/metrics")...)).succeed(),
			fmt.Sprintf(`muster_certificate_expiry_timestamp_seconds{kind="server",port="client"} %g`, float64(c.member.Cert.NotAfter.Unix())))

		assert.NotZero(t, run(t, c.curl("--cacert", c.trusted, url+"/health")).status, "without a certificate")
		assert.Contains(t, start(t, c.curl("http://"+addr+"/health")).succeed(), "this port speaks only TLS")
		assert.Contains(t, run(t, c.etcdctl("--endpoints", addr, "get", "a")).stderr, "this port speaks only TLS")
	}
	assert.Equal(t, "1\n", start(t, c.muster("get", "a", "--endpoints", "http://"+c.plain)).succeed())

	// Children get what their launcher was given as flags.
	for _, launcher := range [][]string{{"run"}, {"register", "server", "up"}} {
		args := slices.Concat(launcher, c.aliceFlags("--endpoints", c.addrs[0], "--", binary(t), "get", "a", "--endpoints", c.addrs[0]))
		assert.Contains(t, start(t, muster(t, args...)).succeed(), "1\n")
	}
	for _, protocol := range []string{"native", "etcd"} {
		start(t, c.muster("bench", "put", "--protocol", protocol, "--clients", "2", "--count", "20")).succeed()
	}
	empty := startTLSCluster(t, 1)
	start(t, empty.muster("import", "--from", c.addrs[0], "--from-cacert", c.trusted, "--from-cert", c.alice.CertFile, "--from-key", c.alice.KeyFile)).succeed()
	assert.Equal(t, "1\n", start(t, empty.muster("get", "a")).succeed())
}

// The commands have no timeout, so each must fail by itself.
func TestTLSMistakesAreNamedWithoutWaiting(t *testing.T) {
	t.Parallel()
	c, other := startTLSCluster(t, 1), certstest.NewCA(t)
	untrusted := other.Issue("alice")
	for cause, settings := range map[string][]string{
		"speaks only TLS":               {"MUSTER_ENDPOINTS=http://" + c.addrs[0]},
		"does not speak TLS":            {"MUSTER_ENDPOINTS=https://" + c.plain},
		"the server's certificate":      {"MUSTER_CACERT=" + other.File},
		"localhost":                     {"MUSTER_ENDPOINTS=" + strings.Replace(c.addrs[0], "127.0.0.1", "localhost", 1)},
		"requires a client certificate": {"MUSTER_CERT=", "MUSTER_KEY="},
		"does not trust the CA":         {"MUSTER_CERT=" + untrusted.CertFile, "MUSTER_KEY=" + untrusted.KeyFile},
	} {
		for _, command := range []string{"wait k --timeout=0", "set k v --timeout=0", "watch k", "run --cluster-timeout=1h -- true"} {
			ended := run(t, withEnv(c.muster(strings.Fields(command)...), settings...))
			assert.Equal(t, 3, ended.status, "%s: %s", command, ended.stderr)
			assert.Contains(t, ended.stderr, cause, command)
		}
		ended := run(t, withEnv(c.python(`Repository(timeout=3600).get("k")`), settings...))
		assert.Regexp(t, "HandshakeError: no muster member can be reached .*"+cause, ended.stderr)
	}
}

func (c *tlsCluster) python(script string) *exec.Cmd {
	const imports = "from muster_rdzv.areal import MusterNameRecordRepository as Repository\n"
	return withEnv(c.asAlice(exec.Command(needs.Program(c.t, "python3"), "-Buc", imports+script)), "PYTHONPATH="+moduleRoot+"/python/src")
}

func TestTLSUnderTorchrun(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	python, c := needs.Torch(t), startTLSCluster(t, 1)
	site, err := installPackage()
	require.NoError(t, err)
	torchrun := exec.Command(python, "-m", "torch.distributed.run", "--rdzv-backend=muster", "--rdzv-id=job", "--rdzv-endpoint="+c.addrs[0],
		fmt.Sprintf("--rdzv-conf=cacert=%s,cert=%s,key=%s", c.trusted, c.alice.CertFile, c.alice.KeyFile),
		"--no-python", binary(t), "set", "trained", "yes")
	start(t, withEnv(torchrun, "PYTHONPATH="+site, "MUSTER_BINARY="+binary(t))).succeed()
	assert.Equal(t, "yes\n", start(t, c.muster("get", "trained")).succeed())
}

func TestTLSMovesToANewCAUnderLoad(t *testing.T) {
	t.Parallel()
	c, ctx := startTLSCluster(t, 3), testContext(t)
	store, err := client.New(client.Config{Endpoints: c.addrs, TLS: client.TLS{CAFile: c.trusted, CertFile: c.alice.CertFile, KeyFile: c.alice.KeyFile}})
	require.NoError(t, err)
	defer store.Close()
	var added atomic.Int64
	var done atomic.Bool
	var adding sync.WaitGroup
	defer adding.Wait()
	defer done.Store(true)
	adding.Go(func() {
		for !done.Load() {
			sum, err := store.Add(ctx, "counter", 1)
			if !assert.NoError(t, err) || !assert.Equal(t, added.Add(1), sum) {
				return
			}
		}
	})
	// Python makes a new connection for every call.
	script := start(t, c.python(`import itertools, time
names = Repository()
for i in itertools.count():
    names.add("a/name", str(i), replace=True)
    print(i)
    time.sleep(0.01)`))
	bothGoOn := func() {
		adds, lines := added.Load(), strings.Count(script.Stdout(), "\n")
		eventually(t, "both clients have gone on", func() bool {
			require.False(t, script.Exited() || t.Failed(), script.Stderr())
			return added.Load() > adds+5 && strings.Count(script.Stdout(), "\n") > lines+2
		})
	}

	next := certstest.NewCA(t)
	member, alice := next.Issue("member", "127.0.0.1"), next.Issue("alice")
	for _, step := range [][]string{
		{c.trusted, c.ca.File, next.File},
		{c.member.CertFile, member.CertFile}, {c.member.KeyFile, member.KeyFile},
		{c.alice.KeyFile, alice.KeyFile}, {c.alice.CertFile, alice.CertFile},
		{c.trusted, next.File},
	} {
		bothGoOn()
		certstest.Overwrite(t, step[0], step[1:]...)
	}
	// Each restart forces new handshakes with the other members, and finally with the client.
	for i := range c.members {
		c.members[i].Kill()
		bothGoOn()
		c.members[i] = c.serve(i)
		c.awaitServing(i)
	}
	old := c.ca.Issue("alice")
	assert.Contains(t, run(t, c.muster("status", "--cert", old.CertFile, "--key", old.KeyFile)).stderr, "does not trust the CA")

	// A client's certificate is not accepted as a member's, even with a member's data directory.
	c.members[2].Kill()
	impostor := c.serve(2, "--peer-client-cert-file", alice.CertFile, "--peer-client-key-file", alice.KeyFile)
	impostor.waitLine(`member is unreachable.*no member has a peer URL there`)
	bothGoOn()
}

func TestTLSCarriesLoginsJobsAndBackups(t *testing.T) {
	t.Parallel()
	c, dir := startTLSCluster(t, 3), t.TempDir()
	start(t, c.muster("agent", "--name", "gpu1", "--work-dir", t.TempDir())).waitLine("registered")
	require.NoError(t, os.WriteFile(filepath.Join(dir, "job.yml"), []byte("command: cat job.yml\ncode: .\n"), 0o600))
	assert.Contains(t, start(t, c.muster("job", "submit", "--follow", filepath.Join(dir, "job.yml"))).succeed(), "command: cat job.yml")
	start(t, c.muster("snapshot", "save", filepath.Join(dir, "backup"))).succeed()

	url := "https://" + c.addrs[0]
	for _, line := range []string{
		"user add root --no-password", "role add root", "user grant-role root root",
		"user add alice --no-password", "role add a", "role grant-permission a --prefix readwrite a", "user grant-role alice a", "auth enable",
	} {
		start(t, c.etcdctl(c.aliceFlags(append(strings.Fields(line), "--endpoints", url)...)...)).succeed()
	}
	start(t, c.muster("set", "a", "1")).succeed()
	assert.Contains(t, run(t, c.etcdctl(c.aliceFlags("--endpoints", url, "get", "b")...)).stderr, "permission denied")
	claimRoot := "Grpc-Metadata-Muster-Certificate-Name-Bin: cm9vdA=="
	for key, want := range map[string]string{"YQ==": `"MQ=="`, "Yg==": "permission denied"} {
		assert.Contains(t, start(t, c.curl(c.aliceFlags(url+"/v3/kv/range", "-H", claimRoot, "-d", `{"key":"`+key+`"}`)...)).succeed(), want)
	}
}
