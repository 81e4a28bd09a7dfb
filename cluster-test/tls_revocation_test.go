package clustertest

import (
	"crypto/tls"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/testkit/certstest"
	"github.com/muster/muster/internal/testkit/needs"
)

// writerWith returns a function that writes over one connection for as long as that lasts, and counts the handshakes.
func (c *tlsCluster) writerWith(pair certstest.Pair, address string) (write func() error, handshakes *atomic.Int64) {
	files, err := certs.NewClient(certs.ClientOptions{CAFile: c.trusted, CertFile: pair.CertFile, KeyFile: pair.KeyFile})
	require.NoError(c.t, err)
	config, handshakes := files.Config(), new(atomic.Int64)
	config.VerifyConnection = func(tls.ConnectionState) error { handshakes.Add(1); return nil }
	conn, err := grpc.NewClient(address, grpc.WithTransportCredentials(credentials.NewTLS(config)), grpc.WithNoProxy())
	require.NoError(c.t, err)
	c.t.Cleanup(func() { _ = conn.Close() })
	ctx := testContext(c.t)
	return func() error {
		_, err := etcdserverpb.NewKVClient(conn).Put(ctx, &etcdserverpb.PutRequest{Key: []byte("k")})
		return err
	}, handshakes
}

func TestARevokedCertificateLosesItsOpenConnections(t *testing.T) {
	t.Parallel()
	c := startTLSCluster(t, 3)
	crl, stolen, peer := c.ca.Revoke(), c.ca.Issue("stolen client"), c.ca.Issue("stolen peer", "127.0.0.1")
	lists := []string{"--client-crl-file", crl, "--peer-crl-file", crl}
	for i, flags := range [][]string{lists, lists, {"--peer-cert-file", peer.CertFile, "--peer-key-file", peer.KeyFile}} {
		c.members[i].Kill()
		c.members[i] = c.serve(i, flags...)
		c.awaitServing(i)
	}
	proxy := start(t, c.muster("proxy", "--listen", "https://127.0.0.1:0", "--client-crl-file", crl,
		"--cert-file", c.member.CertFile, "--key-file", c.member.KeyFile, "--trusted-ca-file", c.trusted))

	for i, server := range []*process{c.members[0], proxy} {
		address := []string{c.addrs[0], proxy.proxyAddr()}[i]
		certstest.Overwrite(t, crl, c.ca.Revoke())
		thief, _ := c.writerWith(stolen, address)
		alice, handshakes := c.writerWith(c.alice, address)
		require.NoError(t, thief())
		require.NoError(t, alice())
		certstest.Overwrite(t, crl, c.ca.Revoke(stolen))
		eventually(t, "the revoked client cannot write", func() bool { return thief() != nil })
		server.waitLine(`closed connections.*stolen client.* is revoked`)
		require.NoError(t, alice())
		assert.EqualValues(t, 1, handshakes.Load(), "other clients keep their connections")
	}

	start(t, c.muster("set", "k", "before", "--endpoints", c.addrs[2])).succeed()
	certstest.Overwrite(t, crl, c.ca.Revoke(peer))
	eventually(t, "the revoked member has no quorum", func() bool { return run(t, c.muster("status", "--endpoints", c.addrs[2])).status != 0 })
	start(t, c.muster("set", "k", "after", "--endpoints", c.addrs[0], "--timeout=0")).succeed()
	stale := start(t, c.etcdctl(c.aliceFlags("--endpoints", "https://"+c.addrs[2], "get", "k", "--consistency=s")...)).succeed()
	assert.Equal(t, "k\nbefore\n", stale, "it is sent no more of the log")
}

func TestConnectionsOfExpiredCertificatesAreReplacedWithNoFailedCall(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	c, ctx := startTLSCluster(t, 3), testContext(t)
	install := func(member, alice certstest.Pair) {
		for file, source := range map[string]string{
			c.member.CertFile: member.CertFile, c.member.KeyFile: member.KeyFile, c.alice.CertFile: alice.CertFile, c.alice.KeyFile: alice.KeyFile,
		} {
			certstest.Overwrite(t, file, source)
		}
	}
	expiry := time.Now().Add(15 * time.Second)
	install(c.ca.IssueUntil(expiry, "member", "127.0.0.1"), c.ca.IssueUntil(expiry, "alice"))
	for i := range c.members {
		c.members[i].Kill()
		c.members[i] = c.serve(i)
	}
	store, err := client.New(client.Config{Endpoints: c.addrs, TLS: client.TLS{CAFile: c.trusted, CertFile: c.alice.CertFile, KeyFile: c.alice.KeyFile}})
	require.NoError(t, err)
	defer store.Close()
	var added int64
	add := func() {
		sum, err := store.Add(ctx, "counter", 1)
		require.NoError(t, err)
		added++
		require.Equal(t, added, sum)
	}
	add()
	unrenewed, _ := c.writerWith(c.ca.IssueUntil(expiry, "forgetful"), c.addrs[0])
	require.NoError(t, unrenewed())

	install(c.ca.Issue("member", "127.0.0.1"), c.ca.Issue("alice"))
	closed := func(name string) bool {
		return slices.ContainsFunc(c.members, func(m *process) bool {
			return len(allMatches(`closed connections.*(`+name+`).*expired`, m.Stderr())) > 0
		})
	}
	for !closed("member") || !closed("alice") || !closed("forgetful") {
		add()
	}
	for range 20 {
		add()
	}
	assert.Error(t, unrenewed())
}
