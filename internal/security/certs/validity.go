package certs

import (
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/go-hclog"
)

// recheckInterval is how long a connection may stay open after its certificate becomes invalid.
const recheckInterval = 500 * time.Millisecond

// openConns closes connections whose remote certificate has expired or been revoked since the handshake. Merely
// replacing a certificate or CA closes nothing, since that would fail calls in progress.
type openConns struct {
	revoked *Reloading[revocations]
	logger  hclog.Logger

	mu    sync.Mutex
	conns map[*verifiedConn]struct{}
	// checking is set while a check is scheduled. Checks stop when no connections are left.
	checking bool
}

type verifiedConn struct {
	raw    net.Conn
	expiry time.Time
	chain  []chainLink
}

// add watches a connection, and returns a function to call when it closes. A nil openConns watches nothing.
func (o *openConns) add(raw net.Conn, state tls.ConnectionState) (remove func()) {
	if o == nil || len(state.VerifiedChains) == 0 {
		return func() {}
	}
	conn := &verifiedConn{raw: raw, expiry: lastExpiry(state.VerifiedChains), chain: linksOf(state.VerifiedChains)}
	o.mu.Lock()
	defer o.mu.Unlock()
	o.conns[conn] = struct{}{}
	if !o.checking {
		o.checking = true
		time.AfterFunc(recheckInterval, o.check)
	}
	return func() { o.remove(conn) }
}

func (o *openConns) remove(conn *verifiedConn) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.conns, conn)
}

// lastExpiry returns when the last valid chain expires. A chain expires with its earliest certificate.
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
	o.mu.Lock()
	conns := slices.Collect(maps.Keys(o.conns))
	o.checking = len(conns) > 0
	o.mu.Unlock()
	if len(conns) == 0 { // do not read files for a port that has been closed
		return
	}
	revoked, now := o.revoked.Get(), time.Now()
	closed := map[string]int{} // log once for each cause: a certificate may have thousands of connections
	for _, conn := range conns {
		err := revoked.check(conn.chain)
		if now.After(conn.expiry) {
			err = fmt.Errorf("the certificate of %q, or its CA's, has expired", conn.chain[0].name)
		}
		if err != nil {
			o.remove(conn)
			_ = conn.raw.Close() // it may already be closed
			closed[err.Error()]++
		}
	}
	for cause, count := range closed {
		o.logger.Warn("closed connections", "cause", cause, "connections", count)
	}
	time.AfterFunc(recheckInterval, o.check)
}
