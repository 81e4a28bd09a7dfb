package certs

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
)

// recheckInterval is how long a connection may outlast its certificate.
const recheckInterval = 500 * time.Millisecond

// openConns closes the connections whose other end's certificate has expired or
// been revoked since the handshake. A certificate or CA that is merely replaced
// closes nothing, since that would fail the calls under way.
type openConns struct {
	revoked *Reloading[revocations]
	logger  hclog.Logger

	mu    sync.Mutex
	conns map[*verifiedConn]struct{}
	// checking says that a check is due. None follows the last connection's.
	checking bool
}

type verifiedConn struct {
	raw    net.Conn
	name   string
	expiry time.Time
	chain  []chainLink
}

// add returns what to call when the connection is closed. A nil openConns watches nothing.
func (o *openConns) add(raw net.Conn, state tls.ConnectionState) (remove func()) {
	if o == nil || len(state.VerifiedChains) == 0 {
		return func() {}
	}
	conn := &verifiedConn{
		raw:    raw,
		name:   state.VerifiedChains[0][0].Subject.CommonName,
		expiry: lastExpiry(state.VerifiedChains),
		chain:  linksOf(state.VerifiedChains),
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.conns[conn] = struct{}{}
	if !o.checking {
		o.checking = true
		time.AfterFunc(recheckInterval, o.check)
	}
	return func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		delete(o.conns, conn)
	}
}

// lastExpiry is when no chain is valid any longer. Each lasts until its first certificate expires.
func lastExpiry(chains [][]*x509.Certificate) (last time.Time) {
	for _, chain := range chains {
		first := slices.MinFunc(chain, func(a, b *x509.Certificate) int { return a.NotAfter.Compare(b.NotAfter) })
		if first.NotAfter.After(last) {
			last = first.NotAfter
		}
	}
	return last
}

func (o *openConns) check() {
	invalid, more := o.takeInvalid()
	closed := map[string]int{} // one certificate may have thousands
	for conn, cause := range invalid {
		_ = conn.raw.Close() // its user may have closed it meanwhile
		closed[cause.Error()]++
	}
	for cause, count := range closed {
		o.logger.Warn("closed connections", "cause", cause, "connections", count)
	}
	if more {
		time.AfterFunc(recheckInterval, o.check)
	}
}

func (o *openConns) takeInvalid() (invalid map[*verifiedConn]error, more bool) {
	var revoked revocations
	if o.count() > 0 { // a port that has been closed reads no more files
		revoked = o.revoked.Get()
	}
	o.mu.Lock()
	defer o.mu.Unlock()
	invalid, now := map[*verifiedConn]error{}, time.Now()
	for conn := range o.conns {
		err := revoked.check(conn.chain)
		if now.After(conn.expiry) {
			err = fmt.Errorf("the certificate of %q, or its CA's, has expired", conn.name)
		}
		if err != nil {
			invalid[conn] = err
			delete(o.conns, conn)
		}
	}
	o.checking = len(o.conns) > 0
	return invalid, o.checking
}

func (o *openConns) count() int {
	o.mu.Lock()
	defer o.mu.Unlock()
	return len(o.conns)
}
