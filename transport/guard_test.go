package transport

import (
	"bytes"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/testkit/certstest"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

func secrets(t *testing.T, letters ...string) *certs.Secrets {
	var text string
	for _, letter := range letters {
		text += strings.Repeat(letter, 32) + "\r\n"
	}
	file := filepath.Join(t.TempDir(), "secret")
	require.NoError(t, os.WriteFile(file, []byte(text), 0o600))
	loaded, err := certs.LoadSecrets(hclog.NewNullLogger(), file)
	require.NoError(t, err)
	return loaded
}

func peerTLS(t *testing.T, options certs.ServerOptions) *certs.Server {
	server, err := certs.NewServer(options, hclog.NewNullLogger())
	require.NoError(t, err)
	return server
}

func TestATrueGreetingIsNotEnough(t *testing.T) {
	ca := certstest.NewCA(t)
	holding := func(pair certstest.Pair, allowed ...string) *certs.Server {
		return peerTLS(t, certs.ServerOptions{CertFile: pair.CertFile, KeyFile: pair.KeyFile, CAFile: ca.File,
			AllowedNames: allowed})
	}
	own, auto := ca.Issue("member", "127.0.0.1"), peerTLS(t, certs.ServerOptions{SelfSigned: time.Hour})
	member, named, client := Guard{TLS: holding(own)}, Guard{TLS: holding(own, "member")},
		Guard{TLS: holding(ca.Issue("alice"))}
	secret := Guard{Secrets: secrets(t, "a")}
	for name, c := range map[string]struct {
		port, caller Guard
		refusal      string
	}{
		"a member's certificate":      {member, member, ""},
		"a client's, of the same CA":  {member, client, "no member has a peer URL there"},
		"the same, where any will do": {Guard{TLS: member.TLS, AnyHost: true}, client, ""},
		"an allowed name":             {named, Guard{TLS: holding(ca.Issue("member"))}, ""},
		"another name": {named, Guard{TLS: holding(ca.Issue("alice", "127.0.0.1"))},
			"refuses this client's certificate"},
		"another CA": {member, Guard{TLS: holding(certstest.NewCA(t).Issue("member", "127.0.0.1"))},
			"does not trust the CA"},
		"a port of another CA": {Guard{TLS: auto}, member, "the server's certificate"},
		"no TLS":               {member, Guard{}, "speaks only TLS"},
		"TLS at a plain port":  {Guard{}, member, "does not speak TLS"},
		"the secret":           {secret, secret, ""},
		"the secret under auto TLS": {Guard{TLS: auto, Secrets: secret.Secrets},
			Guard{TLS: auto, Secrets: secret.Secrets}, ""},
		"the second secret":            {Guard{Secrets: secrets(t, "b", "a")}, secret, ""},
		"another secret":               {secret, Guard{Secrets: secrets(t, "b")}, "is not in this member's"},
		"no secret":                    {secret, Guard{}, "asks for the cluster's secret"},
		"a port that proves no secret": {Guard{}, secret, "does not prove"},
	} {
		t.Run(name, func(t *testing.T) {
			err := callGuarded(startGuardedPair(t, c.port), c.caller)
			if c.refusal == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, c.refusal)
			}
		})
	}
	assert.True(t, member.Authenticates() && named.Authenticates() && secret.Authenticates())
	assert.False(t, Guard{TLS: auto}.Authenticates() || Guard{TLS: member.TLS, AnyHost: true}.Authenticates())
}

// callGuarded greets as a member would, and makes one call.
func callGuarded(p pair, caller Guard) error {
	addr, hello := p.link.greeting(LaneControl)
	raw, err := net.Dial("tcp", addr)
	require.NoError(p, err)
	defer raw.Close()
	conn, err := caller.greet(p.Context(), raw, addr, hello)
	if err != nil {
		return err
	}
	require.NoError(p, conn.send(&peerpb.Message{Id: 1, Body: &peerpb.Message_Term{}}))
	_, err = receiveAnswer(conn)
	return err
}

type recorder struct {
	net.Conn
	sent bytes.Buffer
}

func (r *recorder) Write(p []byte) (int, error) { return io.MultiWriter(&r.sent, r.Conn).Write(p) }

func TestAProofIsGoodOnceAndHidesTheSecret(t *testing.T) {
	guard := Guard{Secrets: secrets(t, "a")}
	addr, hello := startGuardedPair(t, guard).link.greeting(LaneControl)
	open := func() net.Conn {
		conn, err := net.Dial("tcp", addr)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	first := &recorder{Conn: open()}
	_, err := guard.greet(t.Context(), first, addr, hello)
	require.NoError(t, err)
	assert.NotContains(t, first.sent.String(), "aaaaaaaa")

	again := newFramedConn(open())
	_, err = again.Write(first.sent.Bytes())
	require.NoError(t, err)
	_, err = receiveAnswer(again) // the challenge
	require.NoError(t, err)
	_, err = receiveAnswer(again)
	require.ErrorContains(t, err, "is not in this member's")
}

func TestOnlyAMemberCanTellAnotherToStop(t *testing.T) {
	secret := Guard{Secrets: secrets(t, "a")}
	for want, port := range map[error]Guard{ErrOtherDataDir: secret, errNoProof: {}} {
		p := startGuardedPair(t, port)
		p.handler.otherDataDir.Store(true)
		require.EqualError(t, callGuarded(p, secret), want.Error())
	}
}
