package certs

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/muster/muster/internal/util/lists"
)

// ClientOptions name the CAs that a client trusts, and its own certificate. The fields match client.TLS.
type ClientOptions struct {
	CAFile, CertFile, KeyFile string
	InsecureSkipVerify        bool
	Base                      *tls.Config
}

type Client struct {
	base *tls.Config
	cas  *Reloading[authorities]
	pair *Reloading[*tls.Certificate]
	// open is set only for connections between members, where the client must also recheck the server's certificate.
	open *openConns
}

func NewClient(options ClientOptions) (_ *Client, err error) {
	c := &Client{base: cmp.Or(options.Base, &tls.Config{}).Clone()}
	c.base.InsecureSkipVerify = c.base.InsecureSkipVerify || options.InsecureSkipVerify
	if c.cas, err = loadAuthorities(hclog.NewNullLogger(), options.CAFile); err != nil {
		return nil, fmt.Errorf("cannot load the CA: %w", err)
	}
	if c.pair, err = loadPair(hclog.NewNullLogger(), options.CertFile, options.KeyFile); err != nil {
		return nil, fmt.Errorf("cannot load the client's certificate: %w", err)
	}
	return c, nil
}

// Config returns the settings for one connection, from the files' current contents.
func (c *Client) Config() *tls.Config {
	config := c.base.Clone()
	config.RootCAs = cmp.Or(c.cas.Get().pool, config.RootCAs)
	if pair := c.pair.Get(); pair != nil {
		// By default crypto/tls does not send a certificate from the wrong CA, so the server could not report the
		// cause.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	}
	return config
}

// Handshake runs the TLS handshake on a connection to the host:port address. In TLS 1.3, a server's rejection of the
// client's certificate arrives later, as the error of the first Read.
func (c *Client) Handshake(ctx context.Context, raw net.Conn, address string, protocols ...string) (Conn, error) {
	config := c.Config()
	host, _, _ := net.SplitHostPort(address)
	config.ServerName = cmp.Or(config.ServerName, host)
	config.NextProtos = protocols
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		return Conn{conn, func() {}}, Explain(err)
	}
	return Conn{conn, c.open.add(raw, conn.ConnectionState())}, nil
}

type Conn struct {
	*tls.Conn
	unwatch func()
}

// Close does not send close_notify, which could block for seconds if the server is frozen.
func (c Conn) Close() error {
	c.unwatch()
	return c.NetConn().Close()
}

// Refusal is a permanent connection error: retrying will not help until a file or a setting changes.
type Refusal string

func (r Refusal) Error() string { return string(r) }

// Explain converts a TLS error from a handshake or a Read into a Refusal. It returns other errors unchanged.
func Explain(err error) error {
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return Refusal("the port does not speak TLS; use http://, or give the server an https:// URL to listen on")
	}
	if failure, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return Refusal("the server's certificate " + describeFailure(failure))
	}
	// The standard library has no type for an alert that was received.
	remote, ok := errors.AsType[*net.OpError](err)
	if !ok || remote.Op != "remote error" {
		return err
	}
	switch alert := strings.TrimPrefix(remote.Err.Error(), "tls: "); alert {
	case "certificate required":
		return Refusal("the server requires a client certificate, and none was given")
	case "unknown certificate authority":
		return Refusal("the server does not trust the CA that signed this client's certificate")
	case "expired certificate":
		return Refusal("the server says that this client's certificate has expired or is not yet valid")
	case "bad certificate":
		return Refusal(
			"the server refuses this client's certificate: it may be revoked, have a name that is not allowed, " +
				"or not be meant for clients; the server's log says which")
	default:
		return Refusal("the server refuses the TLS handshake: " + alert)
	}
}

// describeFailure completes a sentence that begins "the certificate".
func describeFailure(failure *tls.CertificateVerificationError) string {
	if _, ok := errors.AsType[x509.UnknownAuthorityError](failure); ok {
		return fmt.Sprintf("is signed by an unknown CA, %q", failure.UnverifiedCertificates[0].Issuer)
	}
	if wrong, ok := errors.AsType[x509.HostnameError](failure); ok {
		return fmt.Sprintf("is for %q, not for %s", Hosts(wrong.Certificate), wrong.Host)
	}
	if invalid, ok := errors.AsType[x509.CertificateInvalidError](failure); ok && invalid.Reason == x509.Expired {
		if cert := invalid.Cert; time.Now().After(cert.NotAfter) {
			return fmt.Sprintf("has expired: %q was valid until %s", cert.Subject, cert.NotAfter.Format(time.RFC3339))
		}
		return fmt.Sprintf("is not valid before %s; check the clocks", invalid.Cert.NotBefore.Format(time.RFC3339))
	}
	return "is not valid: " + failure.Err.Error()
}

// Hosts returns the names and addresses that a certificate is for.
func Hosts(cert *x509.Certificate) []string {
	return slices.Concat(cert.DNSNames, lists.Map(cert.IPAddresses, net.IP.String))
}

// UseTLS is the error that a client port sends to a plaintext caller.
const UseTLS = "this port speaks only TLS; use an https:// endpoint, and name the CA that signed its certificate"
