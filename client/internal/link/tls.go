package link

import (
	"errors"
	"net"

	"github.com/muster/muster/internal/certs"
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
