package certs

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
)

const (
	// HandshakeByte is the first byte of every TLS connection.
	HandshakeByte = 0x16
	// These limit how long, and how much, Linger reads from a rejected caller.
	lingerTime  = time.Second
	lingerBytes = 64 << 10
	// refusalLogInterval keeps a flood of rejected connections from filling the log.
	refusalLogInterval = time.Second
)

var errPlaintext = errors.New("the caller does not speak TLS")

// Listen returns a listener whose connections run the TLS handshake on first use, within whatever deadline has been set
// on them. A plaintext connection is passed to rejectPlaintext, which sends an error in the caller's protocol.
func (s *Server) Listen(plain net.Listener, rejectPlaintext func(net.Conn), protocols ...string) net.Listener {
	config := &tls.Config{GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		return s.config(protocols), nil
	}}
	return &listener{plain, config, rejectPlaintext, s.refusals, s.open}
}

type listener struct {
	net.Listener
	config          *tls.Config
	rejectPlaintext func(net.Conn)
	refusals        *RefusalLog
	open            *openConns
}

func (l *listener) Accept() (net.Conn, error) {
	raw, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &serverConn{Conn: raw, listener: l}
	c.handshake = sync.OnceValue(c.shakeHands)
	return c, nil
}

// serverConn closes without sending close_notify, which can block for seconds if the caller has stopped reading. The
// protocols on top detect truncation themselves.
type serverConn struct {
	net.Conn
	listener  *listener
	handshake func() error
	// tls and caller are set by a handshake that succeeds.
	tls    *tls.Conn
	caller atomic.Pointer[Caller]

	mu      sync.Mutex
	closed  bool
	unwatch func()
}

func (c *serverConn) shakeHands() error {
	first := make([]byte, 1)
	if _, err := io.ReadFull(c.Conn, first); err != nil {
		return err
	}
	whole := Replay(first, c.Conn)
	if first[0] != HandshakeByte {
		c.listener.refusals.Note(c.RemoteAddr(), errPlaintext)
		c.listener.rejectPlaintext(whole)
		Linger(c.Conn)
		return errPlaintext
	}
	secured := tls.Server(whole, c.listener.config)
	if err := secured.Handshake(); err != nil {
		if failure, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			err = fmt.Errorf("the certificate of %q %s",
				failure.UnverifiedCertificates[0].Subject.CommonName, describeFailure(failure))
		}
		if !errors.Is(err, io.EOF) && !errors.Is(err, net.ErrClosed) {
			c.listener.refusals.Note(c.RemoteAddr(), err)
		}
		Linger(c.Conn)
		return err
	}
	caller := &Caller{State: secured.ConnectionState()}
	if chains := caller.State.VerifiedChains; len(chains) > 0 {
		caller.Certificate = chains[0][0]
	}
	c.tls = secured
	c.caller.Store(caller)
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.closed {
		c.unwatch = c.listener.open.add(c.Conn, caller.State)
	}
	return nil
}

func (c *serverConn) Close() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed = true; c.unwatch != nil {
		c.unwatch()
	}
	return c.Conn.Close()
}

func (c *serverConn) Read(p []byte) (int, error) {
	if err := c.handshake(); err != nil {
		return 0, err
	}
	return c.tls.Read(p)
}

func (c *serverConn) Write(p []byte) (int, error) {
	if err := c.handshake(); err != nil {
		return 0, err
	}
	return c.tls.Write(p)
}

// LocalAddr returns an address that points back to the connection, for CallerAt. The address is the only value that
// every wrapper passes through, and that both gRPC and HTTP expose to a handler.
func (c *serverConn) LocalAddr() net.Addr { return localAddr{c.Conn.LocalAddr(), c} }

type localAddr struct {
	net.Addr
	conn *serverConn
}

// Caller is the result of a server-side handshake.
type Caller struct {
	State tls.ConnectionState
	// Certificate is nil unless one was verified.
	Certificate *x509.Certificate
}

// CallerAt returns the caller of the accepted connection whose LocalAddr is local, or nil without TLS.
func CallerAt(local net.Addr) *Caller {
	if addr, ok := local.(localAddr); ok {
		return addr.conn.caller.Load()
	}
	return nil
}

// Replay returns conn with bytes that were read from it put back.
func Replay(read []byte, conn net.Conn) net.Conn {
	return replayed{conn, io.MultiReader(bytes.NewReader(read), conn)}
}

type replayed struct {
	net.Conn
	all io.Reader
}

func (c replayed) Read(p []byte) (int, error) { return c.all.Read(p) }

// Linger drains a rejected connection briefly, so that the caller can read the error. Closing with unread data would
// send a TCP reset, and the caller might see only that.
func Linger(conn net.Conn) {
	_ = conn.SetReadDeadline(time.Now().Add(lingerTime))
	_, _ = io.CopyN(io.Discard, conn, lingerBytes)
}

// RefusalLog logs refused callers, at most one a second.
type RefusalLog struct {
	logger hclog.Logger

	mu      sync.Mutex
	last    time.Time
	skipped int
}

func NewRefusalLog(logger hclog.Logger) *RefusalLog { return &RefusalLog{logger: logger} }

// Note logs a refusal or, if one was logged recently, counts it for the next log line.
func (r *RefusalLog) Note(remote net.Addr, cause error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.last) < refusalLogInterval {
		r.skipped++
		return
	}
	r.logger.Warn("refused a connection", "remote", remote, "cause", cause, "others_not_logged", r.skipped)
	r.last = time.Now()
	r.skipped = 0
}
