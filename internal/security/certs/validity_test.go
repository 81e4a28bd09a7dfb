package certs

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/certstest"
)

func peerServer(t *testing.T, caFile, crlFile string, pair certstest.Pair) *Server {
	server, err := NewServer(ServerOptions{CertFile: pair.CertFile, KeyFile: pair.KeyFile, CAFile: caFile, CRLFile: crlFile}, hclog.NewNullLogger())
	require.NoError(t, err)
	return server
}

// connectToEcho returns a connection from one peer to another, which sends everything back.
func connectToEcho(t *testing.T, from, to *Server) Conn {
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer plain.Close()
	raw, err := net.Dial("tcp", plain.Addr().String())
	require.NoError(t, err)
	accepted, err := to.Listen(plain, nil).Accept()
	require.NoError(t, err)
	go func() {
		defer accepted.Close()
		_, _ = io.Copy(accepted, accepted)
	}()
	conn, err := from.Client().Handshake(t.Context(), raw, plain.Addr().String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	require.NoError(t, echo(conn))
	return conn
}

func echo(conn Conn) error {
	if _, err := conn.Write([]byte{1}); err != nil {
		return err
	}
	_, err := conn.Read(make([]byte, 1))
	return err
}

func requireClosedWhileIdle(t *testing.T, conn Conn) {
	t.Helper()
	_, err := conn.Read(make([]byte, 1))
	require.Error(t, err)
	require.NotContains(t, err.Error(), "timeout")
}

func TestRevocationClosesOnlyThatCertificatesConnectionsInBothDirections(t *testing.T) {
	t.Parallel()
	ca := certstest.NewCA(t)
	crl, stolen := ca.Revoke(), ca.Issue("stolen", "127.0.0.1")
	member := peerServer(t, ca.File, crl, ca.Issue("member", "127.0.0.1"))
	thief, friend := peerServer(t, ca.File, "", stolen), peerServer(t, ca.File, "", ca.Issue("friend", "127.0.0.1"))
	accepted, dialled := connectToEcho(t, thief, member), connectToEcho(t, member, thief)
	kept := []Conn{connectToEcho(t, friend, member), connectToEcho(t, member, friend)}

	// Replacing the CA closes nothing.
	certstest.Overwrite(t, ca.File, certstest.NewCA(t).File)
	certstest.Overwrite(t, crl, ca.Revoke(stolen))
	requireClosedWhileIdle(t, accepted)
	requireClosedWhileIdle(t, dialled)
	for _, conn := range kept {
		require.NoError(t, echo(conn))
		require.NoError(t, conn.Close())
	}
	assert.Eventually(t, func() bool { return watched(member.open) == 0 }, time.Minute, time.Millisecond, "closed connections are forgotten")
}

func TestExpiryClosesAConnection(t *testing.T) {
	t.Parallel()
	ca := certstest.NewCA(t)
	member := peerServer(t, ca.File, "", ca.Issue("member", "127.0.0.1"))
	brief := ca.IssueUntil(time.Now().Add(4*time.Second), "brief", "127.0.0.1")
	other := peerServer(t, ca.File, "", brief)
	for _, conn := range []Conn{connectToEcho(t, other, member), connectToEcho(t, member, other)} {
		requireClosedWhileIdle(t, conn)
		assert.True(t, time.Now().After(brief.Cert.NotAfter), "it was closed while its certificate was valid")
	}
}

func watched(o *openConns) int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.conns)
}
