package certs_test

import (
	"bytes"
	"crypto/tls"
	"io"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/testkit/certstest"
)

func newServer(t *testing.T, options certs.ServerOptions) (*certs.Server, *bytes.Buffer) {
	var log bytes.Buffer
	server, err := certs.NewServer(options, hclog.New(&hclog.LoggerOptions{Output: &log}))
	require.NoError(t, err)
	return server, &log
}

func newClient(t *testing.T, ca *certstest.CA, pair certstest.Pair) *certs.Client {
	client, err := certs.NewClient(certs.ClientOptions{CAFile: ca.File, CertFile: pair.CertFile, KeyFile: pair.KeyFile})
	require.NoError(t, err)
	return client
}

// meet makes one connection, and returns the name on the server's certificate.
func meet(t *testing.T, server *certs.Server, client *certs.Client) (string, error) {
	plain, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer plain.Close()
	raw, err := net.Dial("tcp", plain.Addr().String())
	require.NoError(t, err)
	accepted, err := server.Listen(plain, nil).Accept()
	require.NoError(t, err)
	done := make(chan struct{})
	go func() {
		defer close(done)
		defer accepted.Close()
		_, _ = accepted.Write([]byte{1})
	}()
	defer func() { _ = raw.Close(); <-done }()

	conn, err := client.Handshake(t.Context(), raw, plain.Addr().String())
	if err != nil {
		return "", err
	}
	_, err = io.ReadFull(conn, make([]byte, 1))
	return conn.ConnectionState().PeerCertificates[0].Subject.CommonName, certs.Explain(err)
}

func TestBothEndsNameTheCauseOfARefusal(t *testing.T) {
	ca, other, past := certstest.NewCA(t), certstest.NewCA(t), time.Now().Add(-time.Hour)
	member, alice, revoked := ca.Issue("m1", "127.0.0.1"), ca.Issue("alice"), ca.Issue("alice")
	for _, c := range []struct {
		server, client certstest.Pair
		told, logged   string
	}{
		{other.Issue("m1", "127.0.0.1"), alice, "is signed by an unknown CA", "remote error"},
		{ca.Issue("m1", "elsewhere"), alice, `is for ["elsewhere"], not for 127.0.0.1`, "remote error"},
		{ca.IssueUntil(past, "m1", "127.0.0.1"), alice, "the server's certificate has expired", "until it is replaced"},
		{member, certstest.Pair{}, "requires a client certificate", "didn't provide a certificate"},
		{member, other.Issue("alice"), "does not trust the CA", "is signed by an unknown CA"},
		{member, ca.IssueUntil(past, "alice"), "this client's certificate has expired", "has expired"},
		{member, revoked, "refuses this client's certificate", "is revoked"},
		{member, ca.Issue("bob"), "refuses this client's certificate", "none of the allowed names"},
		{member, alice, "", ""},
		{member, ca.Issue("bob", "gpu1"), "", ""},
	} {
		server, log := newServer(t, certs.ServerOptions{
			CertFile: c.server.CertFile, KeyFile: c.server.KeyFile, CAFile: ca.File, CRLFile: ca.Revoke(revoked),
			AllowedNames: []string{"alice"}, AllowedHosts: []string{"gpu1"},
		})
		_, err := meet(t, server, newClient(t, ca, c.client))
		if c.told == "" {
			assert.NoError(t, err)
			continue
		}
		assert.ErrorContains(t, err, c.told)
		assert.IsType(t, certs.Refusal(""), err)
		assert.Contains(t, log.String(), c.logged)
	}
}

func TestAnOldVersionIsRefused(t *testing.T) {
	server, _ := newServer(t, certs.ServerOptions{SelfSigned: time.Hour, MinVersion: tls.VersionTLS13})
	old, err := certs.NewClient(certs.ClientOptions{InsecureSkipVerify: true, Base: &tls.Config{MaxVersion: tls.VersionTLS12}})
	require.NoError(t, err)
	_, err = meet(t, server, old)
	require.ErrorContains(t, err, "protocol version")
}

func TestAHalfWrittenPairKeepsTheOldOne(t *testing.T) {
	ca := certstest.NewCA(t)
	live, next := ca.Issue("old", "127.0.0.1"), ca.IssueUntil(time.Now().Add(time.Hour), "new", "127.0.0.1")
	server, log := newServer(t, certs.ServerOptions{CertFile: live.CertFile, KeyFile: live.KeyFile})
	metrics := prometheus.NewRegistry()
	metering.RegisterExpiries(metrics, "client", server.Expiries())
	expect := func(want certstest.Pair) {
		t.Helper()
		name, err := meet(t, server, newClient(t, ca, certstest.Pair{}))
		require.NoError(t, err)
		require.Equal(t, want.Cert.Subject.CommonName, name)
		families, err := metrics.Gather()
		require.NoError(t, err)
		require.EqualValues(t, want.Cert.NotAfter.Unix(), families[0].GetMetric()[0].GetGauge().GetValue())
	}

	certstest.Overwrite(t, live.CertFile, next.CertFile)
	expect(live)
	assert.Equal(t, 1, bytes.Count(log.Bytes(), []byte("private key does not match")))
	require.NoError(t, os.Remove(live.KeyFile))
	expect(live)
	certstest.Overwrite(t, live.CertFile, next.CertFile, ca.File)
	cutShort(t, live.CertFile)
	certstest.Overwrite(t, live.KeyFile, next.KeyFile)
	expect(live)
	certstest.Overwrite(t, live.CertFile, next.CertFile, ca.File)
	expect(next)
}

func cutShort(t *testing.T, file string) {
	info, err := os.Stat(file)
	require.NoError(t, err)
	require.NoError(t, os.Truncate(file, info.Size()-100))
}

func TestCAsAndRevocationsAreReloaded(t *testing.T) {
	ca, next := certstest.NewCA(t), certstest.NewCA(t)
	member, alice, bundle, crl := ca.Issue("m1", "127.0.0.1"), ca.Issue("alice"), filepath.Join(t.TempDir(), "ca"), ca.Revoke()
	certstest.Overwrite(t, bundle, ca.File)
	server, _ := newServer(t, certs.ServerOptions{CertFile: member.CertFile, KeyFile: member.KeyFile, CAFile: bundle, CRLFile: crl})
	admitted := func(pair certstest.Pair) bool {
		_, err := meet(t, server, newClient(t, ca, pair))
		return err == nil
	}
	bob := next.Issue("bob")
	require.False(t, admitted(bob))
	certstest.Overwrite(t, bundle, next.File, ca.File)
	cutShort(t, bundle)
	require.True(t, admitted(alice), "half a bundle is not taken for all of it")
	certstest.Overwrite(t, bundle, next.File, ca.File)
	require.True(t, admitted(bob))
	certstest.Overwrite(t, crl, ca.Revoke(alice), next.Revoke())
	require.False(t, admitted(alice))
	require.True(t, admitted(bob))
}

func TestFilesAreReadAsPeopleSaveThemAndNeverQuoted(t *testing.T) {
	pair := certstest.NewCA(t).Issue("alice")
	key, err := os.ReadFile(pair.KeyFile)
	require.NoError(t, err)
	windows := append([]byte("\ufeff"), bytes.ReplaceAll(key, []byte("\n"), []byte("\r\n"))...)
	require.NoError(t, os.WriteFile(pair.KeyFile, windows, 0o600))
	_, err = certs.NewClient(certs.ClientOptions{CertFile: pair.CertFile, KeyFile: pair.KeyFile})
	require.NoError(t, err)

	for want, options := range map[string]certs.ClientOptions{
		"in place of a file's path":        {CertFile: pair.CertFile, KeyFile: string(key)},
		"no PEM block of type CERTIFICATE": {CertFile: pair.KeyFile, KeyFile: pair.CertFile},
		"must be given together":           {CertFile: pair.CertFile},
		"no such file":                     {CAFile: pair.CertFile + "x"},
	} {
		_, err = certs.NewClient(options)
		require.ErrorContains(t, err, want)
		assert.NotContains(t, err.Error(), string(bytes.Split(key, []byte("\n"))[1]))
	}
	require.NoError(t, os.WriteFile(pair.KeyFile, []byte("hush\n"), 0o600))
	_, err = certs.LoadSecrets(hclog.NewNullLogger(), pair.KeyFile)
	require.ErrorContains(t, err, "line 1 has fewer than 32")
	assert.NotContains(t, err.Error(), "hush")
}
