// Package oneconn gives a server, which takes only listeners, one connection.
package oneconn

import "net"

// Listener yields conn and then fails, so a Serve returns at once while it goes
// on serving conn. Closing the listener leaves conn open.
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
