package clientport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"syscall"
)

// Listen opens a TCP socket at each host:port, or at none. who names the callers
// to come, for the error.
func Listen(ctx context.Context, who string, addresses ...string) ([]net.Listener, error) {
	var listeners []net.Listener
	for _, address := range addresses {
		listener, err := new(net.ListenConfig).Listen(ctx, "tcp", strings.TrimPrefix(address, HTTPS))
		if err != nil {
			CloseAll(listeners)
			if errors.Is(err, syscall.EADDRINUSE) {
				err = fmt.Errorf("%w; stop the program that has that port, or choose another", syscall.EADDRINUSE)
			}
			return nil, fmt.Errorf("cannot listen for %s on %s: %w", who, address, err)
		}
		listeners = append(listeners, listener)
	}
	return listeners, nil
}

// CloseAll closes listeners, which may be closed already.
func CloseAll(listeners []net.Listener) {
	for _, listener := range listeners {
		_ = listener.Close()
	}
}

// boundListener closes the connections it has accepted when a context ends.
// Neither the mux nor gRPC can end one that has yet to finish its greeting, and
// both wait for it when they stop.
type boundListener struct {
	net.Listener
	open context.Context
}

func (l boundListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	unbind := context.AfterFunc(l.open, func() { _ = conn.Close() })
	return &hookedConn{conn, func() { unbind() }}, nil
}

type hookedConn struct {
	net.Conn
	onClose func()
}

func (c *hookedConn) Close() error {
	c.onClose()
	return c.Conn.Close()
}
