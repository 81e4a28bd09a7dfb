package clientport

import (
	"bytes"
	"context"
	"io"
	"net"
	"net/http"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	testpb "google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"

	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/testkit/certstest"
)

type whoAmI struct {
	testpb.UnimplementedTestServiceServer
}

func (whoAmI) UnaryCall(ctx context.Context, _ *testpb.SimpleRequest) (*testpb.SimpleResponse, error) {
	return &testpb.SimpleResponse{Username: CertificateName(ctx)}, nil
}

func askName(ctx context.Context, t *testing.T, conn *grpc.ClientConn) string {
	answer, err := testpb.NewTestServiceClient(conn).UnaryCall(metadata.AppendToOutgoingContext(ctx, nameHeader, "root"), &testpb.SimpleRequest{})
	assert.NoError(t, err)
	return answer.GetUsername()
}

func TestOnlyAVerifiedCertificateNamesACaller(t *testing.T) {
	ca := certstest.NewCA(t)
	member, alice := ca.Issue("m1", "127.0.0.1"), ca.Issue("alice")
	client, err := certs.NewClient(certs.ClientOptions{CAFile: ca.File, CertFile: alice.CertFile, KeyFile: alice.KeyFile})
	require.NoError(t, err)
	for caFile, want := range map[string]string{ca.File: "alice", "": ""} {
		server, err := certs.NewServer(certs.ServerOptions{CertFile: member.CertFile, KeyFile: member.KeyFile, CAFile: caFile}, hclog.NewNullLogger())
		require.NoError(t, err)
		listeners, err := ListenWithTLS(t.Context(), "clients", server, "https://127.0.0.1:0")
		require.NoError(t, err)
		port := New(Config{Trouble: func() string { return "" }, Metrics: prometheus.NewRegistry(), Logger: hclog.NewNullLogger()})
		testpb.RegisterTestServiceServer(port.GRPC, whoAmI{})
		port.HTTP.HandleFunc("/who", func(w http.ResponseWriter, r *http.Request) {
			_, _ = io.WriteString(w, CertificateName(r.Context())+","+askName(r.Context(), t, port.Self))
		})
		port.Serve(listeners...)
		t.Cleanup(port.Close)

		conn, err := grpc.NewClient(listeners[0].Addr().String(), grpc.WithTransportCredentials(credentials.NewTLS(client.Config())))
		require.NoError(t, err)
		assert.Equal(t, want, askName(t.Context(), t, conn))
		require.NoError(t, conn.Close())

		web := &http.Client{Transport: &http.Transport{TLSClientConfig: client.Config(), ForceAttemptHTTP2: true, DisableKeepAlives: true}}
		response, err := web.Get(Address(listeners[0]) + "/who")
		require.NoError(t, err)
		names, err := io.ReadAll(response.Body)
		require.NoError(t, err)
		require.NoError(t, response.Body.Close())
		assert.Equal(t, want+","+want, string(names))
	}
}

// listenerAt has an address and no socket.
type listenerAt struct {
	net.Listener
	ip string
}

func (l listenerAt) Addr() net.Addr { return &net.TCPAddr{IP: net.ParseIP(l.ip), Port: 2379} }

func TestOpenPortsAreWarnedOf(t *testing.T) {
	secure := func(caFile string) net.Listener {
		server, err := certs.NewServer(certs.ServerOptions{SelfSigned: time.Hour, CAFile: caFile}, hclog.NewNullLogger())
		require.NoError(t, err)
		return Secure(listenerAt{ip: "192.0.2.1"}, server)
	}
	for _, c := range []struct {
		listener net.Listener
		auth     bool
		want     string
	}{
		{listenerAt{ip: "::1"}, false, "^$"},
		{listenerAt{ip: "0.0.0.0"}, false, "no TLS and no access control"},
		{listenerAt{ip: "192.0.2.1"}, true, "in the clear"},
		{secure(""), false, "no access control and no client certificates"},
		{secure(""), true, "^$"},
		{secure(certstest.NewCA(t).File), false, "^$"},
	} {
		var log bytes.Buffer
		WarnOfExposure(hclog.New(&hclog.LoggerOptions{Output: &log}), c.auth, c.listener)
		assert.Regexp(t, c.want, log.String())
	}
}
