package clustertest

import (
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

func TestEtcdctlChangesMembers(t *testing.T) {
	t.Parallel()
	program := needs.Program(t, "etcdctl")
	c := startCluster(t, 3)
	command := func(line string) *exec.Cmd {
		options := []string{"--endpoints", strings.Join(c.Endpoints(), ","), "--dial-timeout", testTimeout.String(), "--command-timeout", testTimeout.String()}
		return exec.Command(program, append(options, strings.Fields(line)...)...)
	}
	etcdctl := func(line string) string { return start(t, command(line)).succeed() }
	refused := func(line, why string) { assert.Contains(t, run(t, command(line)).stderr, why, line) }

	fresh, err := c.NewMember()
	require.NoError(t, err)
	c.Members = c.Others(fresh) // for now, no endpoint
	added := etcdctl("member add m4 --learner --peer-urls=http://" + freeAddr(t))
	require.Contains(t, added, `ETCD_INITIAL_CLUSTER_STATE="existing"`)
	id := regexp.MustCompile(`Member +(\w+) added`).FindStringSubmatch(added)[1]
	assert.Contains(t, etcdctl("member list"), id+", unstarted, ")
	assert.Contains(t, etcdctl("member update "+id+" --peer-urls=http://"+fresh.PeerAddr), "updated")
	refused("member add m5 --peer-urls=http://"+fresh.PeerAddr, "Peer URLs already exists")
	refused("member promote "+id, "in sync with leader")
	refused("move-leader "+id, "bad leader transferee")
	refused("member remove 1", "member not found")

	c.Members = append(c.Members, fresh)
	require.NoError(t, fresh.Join())
	eventually(t, "the learner has started", func() bool {
		return strings.Contains(etcdctl("member list"), id+", started, m4, http://"+fresh.PeerAddr+", http://"+fresh.Endpoint+", true")
	})
	eventually(t, "the learner is promoted", func() bool { return run(t, command("member promote "+id)).status == 0 })
	refused("member promote "+id, "can only promote a learner")
	assert.Contains(t, etcdctl("move-leader "+id), "Leadership transferred")
	require.Equal(t, fresh, c.leader())

	// The leader is removed through itself.
	fresh.ExpectExit()
	removal := command("member remove " + id)
	removal.Args[2] = fresh.Endpoint
	assert.Contains(t, start(t, removal).succeed(), "removed from cluster")
	require.NoError(t, fresh.AwaitRefusal(testContext(t), "was removed from the cluster"))
	require.NoError(t, c.Forget(fresh))
	assert.Equal(t, 3, strings.Count(etcdctl("member list"), ", started, "))
}

func TestManualReplacesAndRestartsMembers(t *testing.T) {
	t.Parallel()
	o := newOperator(t)
	o.follow("Running a cluster")
	o.on(adminHost, "muster set greeting hello")
	for _, host := range []string{"a", "b", "c"} {
		o.step("A rolling restart")
		o.stop(host)
		o.restart(host)
		o.step("A rolling restart")
	}

	o.stop("b")
	require.Contains(t, o.try(adminHost, "muster member remove a").stderr, "removing a would lose the quorum")
	o.destroy("b")
	require.Contains(t, o.try("b", o.members["b"].command).stderr, "run 'muster member remove b'")
	o.follow("A damaged member")

	o.destroy("c")
	require.Regexp(t, `(?m)^d +\w+ +follower +http://\S+4:2379`, o.follow("Replacing a member"))
	o.destroy("a")
	require.Equal(t, "hello\n", o.on(adminHost, "muster get greeting # until there is a leader"))
}

// The members admit a certificate only for a member's host, and were recorded with http:// URLs.
func TestAMemberJoinsOverTLS(t *testing.T) {
	t.Parallel()
	needs.Program(t, "openssl")
	o := newOperator(t)
	o.follow("Running a cluster")
	o.stop("a", "b", "c")
	o.follow("Turning on TLS")
	o.on(adminHost, `$ISSUE -subj /CN=d -addext subjectAltName=IP:10.0.0.4 -out d.pem -keyout d-key.pem
JOIN=$(muster member add d --peer-urls https://10.0.0.4:2380)`)
	o.on("d", `muster serve $JOIN --data-dir /var/lib/muster --listen-client-urls https://$IP:2379 --listen-peer-urls https://$IP:2380 \
  --cert-file d.pem --key-file d-key.pem --trusted-ca-file trusted.pem \
  --peer-cert-file d.pem --peer-key-file d-key.pem --peer-trusted-ca-file trusted.pem
muster member promote d # until it has caught up`)
	o.on(adminHost, "muster member remove a")
	require.Contains(t, o.members["a"].wait().stderr, "was removed from the cluster")
	o.destroy("b")
	o.on(adminHost, "muster set greeting hello # until c and d have a leader")
}
