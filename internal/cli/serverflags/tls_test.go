package serverflags

import (
	"crypto/tls"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/security/certs"
)

func TestServeRefusesTLSFlagsThatPromiseTooMuch(t *testing.T) {
	const clients, peers = "--listen-client-urls https://a:1 ", "--listen-peer-urls https://a:2 "
	for line, message := range map[string]string{
		"--cert-file c --key-file k":                                    "would serve in the clear",
		clients + "--cert-file c":                                       "must be given together",
		clients + "--auto-tls --client-cert-auth":                       "without --trusted-ca-file",
		peers + "--peer-auto-tls --peer-cert-allowed-cn m":              "without --peer-trusted-ca-file",
		peers + "--peer-auto-tls --peer-trusted-ca-file ca":             "would refuse every member",
		peers + "--peer-auto-tls --initial-cluster default=http://a:2":  "mix http and https",
		clients + "--auto-tls --tls-min-version TLS1.1":                 "must each be TLS1.2 or TLS1.3",
		clients + "--auto-tls --cipher-suites TLS_RSA_WITH_RC4_128_SHA": "no longer safe",
	} {
		_, err := memberConfig(line)
		assert.ErrorContains(t, err, message, line)
	}
}

func TestServeReadsTLSFromEtcdsConfigFile(t *testing.T) {
	cfg, err := memberConfig("--config-file " + configFile(t, `
listen-client-urls: https://127.0.0.1:1,http://127.0.0.1:3
listen-peer-urls: https://127.0.0.1:2
cipher-suites: [TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305]
client-transport-security: {cert-file: c, key-file: k}
peer-transport-security: {cert-file: pc, key-file: pk, trusted-ca-file: ca, client-cert-auth: true, allowed-cn: [a b, c]}
`))
	require.NoError(t, err)
	assert.Equal(t, []string{"https://127.0.0.1:1", "http://127.0.0.1:3"}, cfg.Server.ClientURLs)
	assert.True(t, cfg.Security.IgnoreCertificateNames, "without client-cert-auth")
	assert.Equal(t, "c", cfg.Security.ClientTLS.CertFile)
	assert.Equal(t, &certs.ServerOptions{
		CertFile: "pc", KeyFile: "pk", CAFile: "ca", AllowedNames: []string{"a b", "c"}, AllowedHosts: []string{},
		MinVersion: tls.VersionTLS12, MaxVersion: tls.VersionTLS13, CipherSuites: []uint16{tls.TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256},
	}, cfg.Security.PeerTLS)
}
