// Package oneconn passes a single connection to a server that accepts only a listener.
package oneconn

import "net"

// Listener returns conn from the first Accept and fails after that, so Serve returns at once but keeps serving conn.
// Closing the listener leaves conn open.
func Listener(conn net.Conn) net.Listener { return &listener{conn, conn.LocalAddr()} }

type listener struct {
	conn net.Conn
	addr net.Addr
}

func (l *listener) Accept() (conn net.Conn, err error) {
	if conn, l.conn = l.conn, nil; conn == nil {
		return nil, net.ErrClosed
	}
	return conn, nil
}

func (l *listener) Close() error   { return nil }
func (l *listener) Addr() net.Addr { return l.addr }
