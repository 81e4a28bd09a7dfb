package clustertest

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
	pb "github.com/muster/muster/proto/muster/v1"
)

// setsKeyFrom reports whether a TCPStore takes a write from a host, or closes the connection.
func setsKeyFrom(t *testing.T, host *testbed.Host, store string) bool {
	t.Helper()
	const (
		validate = "\x00\xce\xf7\x85\x3c"
		set      = "\x01" + "\x02\x00\x00\x00\x00\x00\x00\x00/k" + "\x01\x00\x00\x00\x00\x00\x00\x00v"
		ping     = "\x0dping"
	)
	socket, err := host.Dial(testContext(t), store)
	require.NoError(t, err)
	defer socket.Close()
	require.NoError(t, socket.SetDeadline(time.Now().Add(testTimeout)))
	_, err = io.WriteString(socket, validate+set+ping)
	require.NoError(t, err)
	if _, err = io.ReadFull(socket, make([]byte, len("ping"))); err != nil {
		require.Regexp(t, "EOF|reset", err.Error())
	}
	return err == nil
}

func configureHost(t *testing.T, host *testbed.Host, script string) {
	t.Helper()
	start(t, host.Command("sh", "-ec", script)).succeed()
}

func TestOnlyTheHostsOfARoundGetIntoItsStore(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	python, nft := needs.Torch(t), needs.Program(t, "nft")
	hosts := startHosts(t, "store", "first", "multihomed", "hidden", "nat", "spare", "unknown")
	first, multihomed, hidden, nat, spare, unknown := hosts[1], hosts[2], hosts[3], hosts[4], hosts[5], hosts[6]
	configureHost(t, multihomed, fmt.Sprintf(`ip addr add 10.77.0.101/24 dev eth0; ip addr add 10.77.0.102/24 dev eth0
		ip route add %s dev eth0 src 10.77.0.101`, first.IP))
	// The NAT gives each connection one of three addresses.
	configureHost(t, hidden, fmt.Sprintf(`ip route add %s via %s`, first.IP, nat.IP))
	configureHost(t, nat, fmt.Sprintf(`for n in 111 112 113; do ip addr add 10.77.0.$n/24 dev eth0; done
		cd /proc/sys/net/ipv4; echo 1 >ip_forward; echo 0 >conf/all/send_redirects; echo 0 >conf/eth0/send_redirects
		%s 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; }
		add rule ip nat out snat to numgen inc mod 3 map { 0 : 10.77.0.111, 1 : 10.77.0.112, 2 : 10.77.0.113 }'`, nft))

	const rank = `import os, torch.distributed as d
for _ in range(6):
    store = d.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store.add("connections", 1)
store.barrier("all", 3)
print("met with", store.get("connections").decode(), "connections")`
	j := startClusterOn(t, hosts[:1]).job(fmt.Sprintf(`%s -c '%s' && gate end`, python, rank), "--nnodes", "3")
	nodes := []*process{j.nodeOn(first), j.nodeOn(multihomed), j.nodeOn(hidden)}
	store := nodes[0].waitLine(`the store is at (\S+)`)[1]
	require.Contains(t, store, first.IP+":")
	for _, node := range nodes {
		node.waitLine(`met with 18 connections`)
	}
	assert.NotContains(t, nodes[0].Stderr(), "refused")

	t.Log("a host of the round may use any of its addresses")
	configureHost(t, multihomed, fmt.Sprintf(`ip route replace %s dev eth0 src 10.77.0.102`, first.IP))
	assert.True(t, setsKeyFrom(t, multihomed, store))

	j.nodeOn(spare).waitLine(`waiting as a spare`)
	for _, outsider := range []*testbed.Host{unknown, spare} {
		assert.False(t, setsKeyFrom(t, outsider, store), outsider.Name)
		nodes[0].waitLine(`it is refused: no host of the round owns ` + regexp.QuoteMeta(outsider.IP))
	}
	j.open("end")
	for _, node := range nodes {
		node.succeed()
	}
}

// requireOnlyMemberGetsIn checks a store whose node 0 logs to first.
func requireOnlyMemberGetsIn(t *testing.T, store string, first *process, member, unknown *testbed.Host) {
	t.Helper()
	require.True(t, setsKeyFrom(t, member, store))
	require.False(t, setsKeyFrom(t, unknown, store))
	first.waitLine(`it is refused: no host of the round owns ` + regexp.QuoteMeta(unknown.IP))
}

func TestAnAgentsStoreRefusesOtherHosts(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	hosts := startHosts(t, "h1", "h2", "h3", "unknown")
	c := startClusterOn(t, hosts[:1], "--unsafe-open-jobs")
	f := c.startAgents(nil, func(i int, args ...string) *exec.Cmd { return c.musterOn(hosts[i], args...) })
	spec := f.scriptJob("train", 3, 1, `echo "store $MASTER_ADDR:$MASTER_PORT"; gate end`)
	spec.Distribution = &pb.Distribution{Type: pb.Distribution_TYPE_PYTORCH}
	job := f.awaitRunning(f.submit(spec), 1)
	member := hosts[slices.Index(f.agents, f.agentOf(job, 1))]
	requireOnlyMemberGetsIn(t, f.awaitPrinted(job, 0, 0, `store (\S+:\d+)`), f.agentOf(job, 0).process, member, hosts[3])
	f.open("end")
	f.awaitEnd("train", pb.JobState_JOB_STATE_SUCCEEDED)
}

func TestTorchrunsStoreRefusesOtherHosts(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	torchrun := filepath.Join(filepath.Dir(needs.Torch(t)), "torchrun")
	site, err := installPackage()
	require.NoError(t, err)
	hosts := startHosts(t, "gpu1", "gpu2", "unknown")
	c, dir := startClusterOn(t, hosts[:1]), t.TempDir()
	var nodes []*process
	for _, host := range hosts[:2] {
		cmd := host.Command(torchrun, "--rdzv-backend=muster", "--rdzv-endpoint="+c.HostEndpoints()[0], "--rdzv-id=job",
			"--nnodes=2", "--no-python", "sh", "-c", printStore+`until [ -e "$TMPDIR/end" ]; do sleep 0.05; done`)
		path := "PATH=" + filepath.Dir(binary(t)) + ":" + os.Getenv("PATH")
		nodes = append(nodes, start(t, withEnv(cmd, "PYTHONPATH="+site, path, "TMPDIR="+dir)))
	}
	at := nodes[0].waitLine(`store (\S+) (\d+) 1$`)
	requireOnlyMemberGetsIn(t, net.JoinHostPort(at[1], at[2]), nodes[0], hosts[1], hosts[2])
	require.NoError(t, os.WriteFile(filepath.Join(dir, "end"), nil, 0o600))
	for _, node := range nodes {
		node.succeed()
	}
}

func TestARoundMixesTheReleasesLaunchersWithNewOnes(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	old := theRelease(t).muster
	for name, launchers := range map[string][]string{"node 0 is old": {old, binary(t)}, "node 0 is new": {binary(t), old}} {
		t.Run(name, func(t *testing.T) {
			hosts := startHosts(t, "gpu1", "gpu2")
			// The second host dials from an address that it does not advertise.
			configureHost(t, hosts[1], `ip addr add 10.77.0.101/24 dev eth0; ip route add `+hosts[0].IP+` dev eth0 src 10.77.0.101`)
			c := startClusterOn(t, hosts[:1])
			j := c.job(`gate end`, "--nnodes", "2", "--endpoints", c.HostEndpoints()[0])
			var nodes []*process
			for i, host := range hosts {
				nodes = append(nodes, start(t, host.Command(launchers[i], j.args(host.Name, []string{"--advertise-addr", host.IP})...)))
			}
			assert.True(t, setsKeyFrom(t, hosts[1], nodes[0].waitLine(`the store is at (\S+)`)[1]))
			j.open("end")
			for _, node := range nodes {
				node.succeed()
				assert.NotContains(t, node.Stderr(), "closing a TCPStore connection")
			}
			assert.Equal(t, launchers[0] != old, strings.Contains(nodes[0].Stderr(), "gpu2 has not published its addresses"))
		})
	}
}

func TestProxyLetsOnlyTheNamedHostsUseItsTorchPort(t *testing.T) {
	t.Parallel()
	hosts := startHosts(t, "proxy", "worker", "unknown")
	c := startClusterOn(t, hosts[:1])
	proxy := func(flags ...string) *exec.Cmd {
		return c.musterOn(hosts[0], append([]string{"proxy", "--namespace=job", "--torch=0.0.0.0:0"}, flags...)...)
	}
	ended := run(t, proxy())
	assert.Equal(t, 2, ended.status)
	assert.Contains(t, ended.stderr, "listen on loopback, or name the job's hosts with --torch-allow")

	serving := start(t, proxy("--torch-allow", "192.0.2.0/24,"+hosts[1].IP))
	_, port, err := net.SplitHostPort(serving.proxyAddr())
	require.NoError(t, err)
	store := net.JoinHostPort(hosts[0].IP, port)
	assert.True(t, setsKeyFrom(t, hosts[0], store))
	assert.True(t, setsKeyFrom(t, hosts[1], store))
	assert.False(t, setsKeyFrom(t, hosts[2], store))
	serving.waitLine(`client=` + regexp.QuoteMeta(hosts[2].IP) + `:.*not in --torch-allow`)
}
