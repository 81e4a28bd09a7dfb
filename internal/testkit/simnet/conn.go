package simnet

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"
)

// conn is one end of a connection. One goroutine at a time may read it.
type conn struct {
	process *Process
	path    path
	addr    netip.AddrPort
	dialled bool
	peer    *conn

	// incoming is on its way to this end, and the three fields after it are the faults on that way.
	incoming      []segment
	held, dropped bool
	delay         time.Duration
	// damaged says that bytes were dropped, so what follows them would be garbage.
	damaged bool

	// failure ends reads and writes at once.
	failure                     error
	readDeadline, writeDeadline time.Time
	// alarm is all that a reader waits for. Writers set it, which spares the reader a second wake-up.
	alarm   *time.Timer
	reading bool
}

// segment is one write, or the end of the stream if it has no data.
type segment struct {
	data []byte
	due  time.Time
}

func (p *Process) newConn(path path, addr netip.AddrPort) *conn {
	c := &conn{process: p, path: path, addr: addr, alarm: time.NewTimer(time.Hour)}
	c.alarm.Stop()
	p.network.ends[c] = struct{}{}
	return c
}

func (c *conn) lock() (unlock func()) {
	c.process.network.mu.Lock()
	return c.process.network.mu.Unlock
}

func (c *conn) apply(state Fault) {
	c.held, c.dropped, c.delay = state.HoldRequests, false, state.Delay
	if c.dialled {
		c.held, c.dropped = state.HoldReplies, state.DropReplies
	}
	if c.failure == nil && (state.Refuse || c.damaged && !c.dropped) {
		c.failure = &net.OpError{Op: "read", Net: "tcp", Err: syscall.ECONNRESET}
	}
	c.setAlarm()
}

// setAlarm wakes the reader, if there is one, when it next has something to do.
func (c *conn) setAlarm() {
	if !c.reading {
		return
	}
	at := c.readDeadline
	if c.failure != nil {
		at = time.Now()
	} else if len(c.incoming) > 0 && !c.held && (at.IsZero() || c.incoming[0].due.Before(at)) {
		at = c.incoming[0].due
	}
	if at.IsZero() {
		c.alarm.Stop()
	} else {
		c.alarm.Reset(time.Until(at))
	}
}

func passed(deadline time.Time) bool { return !deadline.IsZero() && !time.Now().Before(deadline) }

func (c *conn) Read(into []byte) (int, error) {
	defer c.lock()()
	for {
		switch {
		case c.failure != nil:
			return 0, c.failure
		case passed(c.readDeadline):
			return 0, os.ErrDeadlineExceeded
		case c.hasArrived():
			return c.take(into)
		}
		c.reading = true
		c.setAlarm()
		c.process.network.mu.Unlock()
		<-c.alarm.C
		c.process.network.mu.Lock()
		c.reading = false
	}
}

func (c *conn) hasArrived() bool { return !c.held && len(c.incoming) > 0 && passed(c.incoming[0].due) }

func (c *conn) take(into []byte) (n int, err error) {
	if c.incoming[0].data == nil {
		return 0, io.EOF
	}
	for n < len(into) && c.hasArrived() && c.incoming[0].data != nil {
		first := &c.incoming[0]
		copied := copy(into[n:], first.data)
		n += copied
		if first.data = first.data[copied:]; len(first.data) == 0 {
			c.incoming = c.incoming[1:]
		}
	}
	return n, nil
}

func (c *conn) Write(data []byte) (int, error) {
	defer c.lock()()
	switch {
	case c.failure != nil:
		return 0, c.failure
	case passed(c.writeDeadline):
		return 0, os.ErrDeadlineExceeded
	case len(data) > 0:
		c.peer.expect(bytes.Clone(data))
	}
	return len(data), nil
}

// expect puts a segment on its way to this end.
func (c *conn) expect(data []byte) {
	if c.damaged = c.damaged || c.dropped; c.damaged || c.failure != nil {
		return
	}
	c.incoming = append(c.incoming, segment{data, time.Now().Add(c.process.network.drawLatency() + c.delay)})
	if len(c.incoming) == 1 {
		c.setAlarm()
	}
}

func (c *conn) Close() error {
	defer c.lock()()
	c.close()
	return nil
}

func (c *conn) close() {
	if _, open := c.process.network.ends[c]; open {
		delete(c.process.network.ends, c)
		c.failure, c.incoming = net.ErrClosed, nil
		c.setAlarm()
		c.peer.expect(nil)
	}
}

func (c *conn) LocalAddr() net.Addr  { return net.TCPAddrFromAddrPort(c.addr) }
func (c *conn) RemoteAddr() net.Addr { return c.peer.LocalAddr() }

func (c *conn) SetDeadline(t time.Time) error {
	_ = c.SetWriteDeadline(t)
	return c.SetReadDeadline(t)
}

func (c *conn) SetReadDeadline(t time.Time) error {
	defer c.lock()()
	c.readDeadline = t
	c.setAlarm()
	return nil
}

func (c *conn) SetWriteDeadline(t time.Time) error {
	defer c.lock()()
	c.writeDeadline = t
	return nil
}
