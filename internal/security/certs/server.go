package certs

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hashicorp/go-hclog"
)

type ServerOptions struct {
	CertFile, KeyFile string
	// SelfSigned, if positive, is the validity of a generated certificate that replaces CertFile and KeyFile. Client
	// then does not verify the servers that it connects to.
	SelfSigned time.Duration
	// CAFile makes the port require a certificate of every caller.
	CAFile string
	// CRLFile lists certificates that are refused.
	CRLFile string
	// AllowedNames and AllowedHosts, if either has entries, admit only a
	// certificate with one of those common names, or valid for one of those hosts.
	AllowedNames, AllowedHosts []string
	// CallerCertFile and CallerKeyFile replace CertFile and KeyFile on outgoing connections.
	CallerCertFile, CallerKeyFile string

	MinVersion, MaxVersion uint16
	CipherSuites           []uint16
}

type Server struct {
	options      ServerOptions
	pair, caller *Reloading[*tls.Certificate]
	cas          *Reloading[authorities]
	revoked      *Reloading[revocations]
	refusals     *RefusalLog
	open         *openConns
}

// NewServer loads the files, and fails if they are invalid.
func NewServer(options ServerOptions, logger hclog.Logger) (_ *Server, err error) {
	s := &Server{options: options, refusals: NewRefusalLog(logger)}
	if options.SelfSigned > 0 {
		s.pair, err = selfSigned(options.SelfSigned)
	} else {
		s.pair, err = loadPair(logger, options.CertFile, options.KeyFile)
	}
	if err != nil || s.pair == nil {
		return nil, fmt.Errorf("cannot load the certificate: %w", cmp.Or(err, errors.New("none was given")))
	}
	if s.caller, err = loadPair(logger, options.CallerCertFile, options.CallerKeyFile); err != nil {
		return nil, fmt.Errorf("cannot load the certificate to call with: %w", err)
	}
	if s.cas, err = loadAuthorities(logger, options.CAFile); err != nil {
		return nil, fmt.Errorf("cannot load the CA: %w", err)
	}
	if s.revoked, err = loadRevocations(logger, options.CRLFile); err != nil {
		return nil, fmt.Errorf("cannot load the revocation list: %w", err)
	}
	s.open = &openConns{revoked: s.revoked, logger: logger, conns: map[*verifiedConn]struct{}{}}
	if expiry := s.pair.Get().Leaf.NotAfter; time.Now().After(expiry) {
		logger.Error("the certificate has expired, and callers will refuse it until it is replaced",
			"file", options.CertFile, "expiry", expiry)
	}
	return s, nil
}

// VerifiesCallers reports whether every caller needs a certificate. A nil Server verifies none.
func (s *Server) VerifiesCallers() bool { return s != nil && s.cas != nil }

// NamesCallers reports whether callers are restricted by AllowedNames or AllowedHosts.
func (s *Server) NamesCallers() bool {
	return s.VerifiesCallers() && len(s.options.AllowedNames)+len(s.options.AllowedHosts) > 0
}

func (s *Server) baseConfig() *tls.Config {
	return &tls.Config{
		MinVersion: s.options.MinVersion, MaxVersion: s.options.MaxVersion, CipherSuites: s.options.CipherSuites,
	}
}

func (s *Server) config(protocols []string) *tls.Config {
	config := s.baseConfig()
	config.Certificates = []tls.Certificate{*s.pair.Get()}
	config.NextProtos = protocols
	config.SessionTicketsDisabled = true // a resumed session would skip the checks against the current files
	if s.VerifiesCallers() {
		config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, s.cas.Get().pool
		config.VerifyConnection = s.admit
	}
	return config
}

func (s *Server) admit(state tls.ConnectionState) error {
	if err := s.checkRevocation(state); err != nil {
		return err
	}
	leaf := state.PeerCertificates[0]
	if s.NamesCallers() && !slices.Contains(s.options.AllowedNames, leaf.Subject.CommonName) &&
		!ValidForAny(leaf, s.options.AllowedHosts) {
		return fmt.Errorf("the certificate of %q, for %q, has none of the allowed names",
			leaf.Subject.CommonName, Hosts(leaf))
	}
	return nil
}

func (s *Server) checkRevocation(state tls.ConnectionState) error {
	return s.revoked.Get().check(linksOf(state.VerifiedChains))
}

// ValidForAny reports whether a certificate is for one of the hosts.
func ValidForAny(cert *x509.Certificate, hosts []string) bool {
	return slices.ContainsFunc(hosts, func(host string) bool { return cert.VerifyHostname(host) == nil })
}

// Client returns the client side for connecting to servers with the same options, such as a member's peers.
func (s *Server) Client() *Client {
	base := s.baseConfig()
	base.InsecureSkipVerify = s.options.SelfSigned > 0
	base.VerifyConnection = s.checkRevocation
	return &Client{base: base, cas: s.cas, pair: cmp.Or(s.caller, s.pair), open: s.open}
}

// Expiries returns functions that give the expiry of the "server" certificate and, if configured, of the "client"
// certificate and the earliest "ca". Each rereads its files, so it describes what the next handshake will use.
func (s *Server) Expiries() map[string]func() time.Time {
	if s == nil {
		return nil
	}
	expiries := map[string]func() time.Time{"server": func() time.Time { return s.pair.Get().Leaf.NotAfter }}
	if s.caller != nil {
		expiries["client"] = func() time.Time { return s.caller.Get().Leaf.NotAfter }
	}
	if s.cas != nil {
		expiries["ca"] = func() time.Time { return s.cas.Get().expiry }
	}
	return expiries
}
