package link

import (
	"errors"
	"net"
	"slices"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/security/certs"
	pb "github.com/muster/muster/proto/muster/v1"
)

// secure runs the TLS handshake, if the endpoint uses TLS. Doing it here, not in gRPC, preserves the cause of a
// failure.
func (c *connection) secure(conn net.Conn) (net.Conn, error) {
	if !c.endpoint.secure {
		return conn, nil
	}
	secured, err := c.link.tls.Handshake(c.ctx, conn, c.endpoint.addr, "h2")
	return securedConn{secured, c}, err
}

type securedConn struct {
	net.Conn
	owner *connection
}

// Read detects the member's rejection of this client's certificate, which TLS 1.3 reports after the handshake.
func (c securedConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if err != nil {
		if refusal, ok := errors.AsType[certs.Refusal](certs.Explain(err)); ok {
			c.owner.end(refusal)
		}
	}
	return n, err
}

func isRefusal(cause error) bool {
	_, refused := errors.AsType[certs.Refusal](cause)
	return refused || status.Convert(cause).Message() == certs.UseTLS || status.Code(cause) == codes.PermissionDenied
}

// misconfigured reports whether every endpoint rejects this client and none has ever served it. After one has, a
// rejection is more likely a faulty certificate rotation, and calls wait for the fix as they do in any outage.
func (l *Link) misconfigured() bool {
	return l.health == nil && !slices.ContainsFunc(l.endpoints, func(e *endpoint) bool { return !e.refused })
}

func (l *Link) refusal() *pb.Error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.misconfigured() {
		return nil
	}
	return l.unreachable()
}

// giveUpIfRefused returns the calls that must fail, and wakes the goroutines that are waiting for a connection. It runs
// after each failed dial, which rate-limits callers that retry.
func (l *Link) giveUpIfRefused() (orphanedCalls, *pb.Error) {
	if !l.misconfigured() {
		return nil, nil
	}
	close(l.switched)
	l.switched = make(chan struct{})
	return l.calls.drain(), l.unreachable()
}

func (orphans orphanedCalls) failWith(failure *pb.Error) {
	for _, c := range orphans {
		c.unwatch()
		c.reply(&pb.Reply{Error: failure})
	}
}
