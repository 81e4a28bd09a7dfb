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

// secure shakes hands, if the endpoint has TLS. Doing so here, not in gRPC,
// keeps the cause of a failure.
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

// Read catches the member's verdict on this client's certificate.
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

// misconfigured holds if every endpoint refuses this client, and none has ever served it. Once
// one has, a refusal is more likely a rotation gone wrong, and calls wait for
// that to be put right as they do in any outage.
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

// giveUpIfRefused returns the calls that are to fail, and wakes whatever awaits
// a connection. It runs after each failed dial, which paces callers that retry.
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
