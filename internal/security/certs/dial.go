package certs

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
)

// ClientOptions say whom a client trusts, and who it is. It has the fields of client.TLS.
type ClientOptions struct {
	CAFile, CertFile, KeyFile string
	InsecureSkipVerify        bool
	Base                      *tls.Config
}

// Client is the calling end of TLS.
type Client struct {
	base *tls.Config
	cas  *Reloading[authorities]
	pair *Reloading[*tls.Certificate]
	// open is set between peers, where the end that was called is given data too.
	open *openConns
}

// NewClient fails unless the files are good now.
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

// Config returns the settings for one connection, from the files as they are now.
func (c *Client) Config() *tls.Config {
	config := c.base.Clone()
	config.RootCAs = cmp.Or(c.cas.Get().pool, config.RootCAs)
	if pair := c.pair.Get(); pair != nil {
		// Left to itself, TLS withholds a certificate of the wrong CA, and the server could not name the cause.
		config.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return pair, nil }
	}
	return config
}

// Handshake secures a connection to the host:port address. In TLS 1.3 the
// server's verdict on the client comes later, as the error of the first Read.
func (c *Client) Handshake(ctx context.Context, raw net.Conn, address string, protocols ...string) (Conn, error) {
	config := c.Config()
	host, _, _ := net.SplitHostPort(address)
	config.ServerName, config.NextProtos = cmp.Or(config.ServerName, host), protocols
	conn := tls.Client(raw, config)
	if err := conn.HandshakeContext(ctx); err != nil {
		return Conn{conn, func() {}}, Explain(err)
	}
	return Conn{conn, c.open.add(raw, conn.ConnectionState())}, nil
}

// Conn is a connection that was dialled.
type Conn struct {
	*tls.Conn
	unwatch func()
}

// Close skips TLS's goodbye, which a frozen server could hold up for seconds.
func (c Conn) Close() error {
	c.unwatch()
	return c.NetConn().Close()
}

// Refusal is a failure to connect that trying again will not cure, until a
// file or a setting changes.
type Refusal string

func (r Refusal) Error() string { return string(r) }

// Explain turns an error of a handshake or a Read into a Refusal, if it is one.
func Explain(err error) error {
	if _, ok := errors.AsType[tls.RecordHeaderError](err); ok {
		return Refusal("the port does not speak TLS; use http://, or give the server an https:// URL to listen on")
	}
	if failure, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return Refusal("the server's certificate " + fault(failure))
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
		return Refusal("the server refuses this client's certificate: it may be revoked, have a name that is not allowed, or not be meant for clients; the server's log says which")
	default:
		return Refusal("the server refuses the TLS handshake: " + alert)
	}
}

// fault completes a sentence about a certificate.
func fault(failure *tls.CertificateVerificationError) string {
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
	hosts := append([]string{}, cert.DNSNames...)
	for _, ip := range cert.IPAddresses {
		hosts = append(hosts, ip.String())
	}
	return hosts
}

// UseTLS is what a client port tells a caller that speaks in the clear.
const UseTLS = "this port speaks only TLS; use an https:// endpoint, and name the CA that signed its certificate"
