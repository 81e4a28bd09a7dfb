package tcpstore

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/internal/util/memlimit"
)

const (
	// readBufferBytes is small because every rank has one. Values bypass it.
	readBufferBytes = 1 << 10
	// greetingTimeout is how long a new connection has to send VALIDATE.
	greetingTimeout = 30 * time.Second
	// drainIdleTime is how long a socket must be idle before Shutdown closes it.
	drainIdleTime = 100 * time.Millisecond
	// holdTimeout limits how long a command may wait behind a parked wait. During that time the server can see neither
	// a cancel nor a disconnect.
	holdTimeout = time.Minute
)

// conn is one client. A single goroutine, the reader, reads its commands and runs them in order. So that it can always
// see a CANCEL_WAIT, it hands two things to other goroutines: writes that have no reply, and waits.
//
// The socket needs no lock. A parked wait may write to it, and the reader does so only after that wait has ended.
type conn struct {
	server *Server
	socket net.Conn
	waiter string

	// Only the reader uses these two.
	lastWrite writeTurn
	parked    *parkedWait
	// held is set by a parked wait. The reader may use it once that wait has ended.
	held *heldClaim

	// openBatch is the batch that further writes without a reply may join, if any.
	batchMu   sync.Mutex
	openBatch *batch

	writeBudget *semaphore.Weighted
	writeFailed atomic.Bool
}

type parkedWait struct {
	cancel context.CancelFunc
	ended  chan struct{}
}

func newConn(s *Server, socket net.Conn) *conn {
	c := &conn{
		server: s, socket: socket, waiter: s.Waiter, lastWrite: noWrite,
		writeBudget: semaphore.NewWeighted(writeBudgetBytes),
	}
	local, _ := socket.LocalAddr().(*net.TCPAddr)
	if peer, ok := socket.RemoteAddr().(*net.TCPAddr); ok && !peer.IP.IsLoopback() && !peer.IP.Equal(local.IP) {
		c.waiter = peer.IP.String()
	}
	return c
}

func (c *conn) serve() {
	c.end(c.runCommands())
	c.cancelWait()
	c.releaseClaim()
}

func (c *conn) runCommands() error {
	in := bufio.NewReaderSize(c, readBufferBytes)
	_ = c.socket.SetReadDeadline(time.Now().Add(greetingTimeout))
	if err := readGreeting(in); errors.Is(err, os.ErrDeadlineExceeded) {
		return fmt.Errorf("it sent no VALIDATE within %v: %w", greetingTimeout, err)
	} else if err != nil {
		return err
	}
	if err := c.passGate(in); err != nil {
		return err
	}
	_ = c.socket.SetReadDeadline(time.Time{})

	for {
		cmd, err := readCommand(in, c.awaitMemory)
		if err != nil {
			return err
		}
		c.server.Memory.Allocated(int64(cmd.size))
		if err := c.run(cmd); err != nil {
			return fmt.Errorf("%v: %w", cmd, err)
		}
	}
}

// awaitMemory is backpressure, since TCPStore has no way to refuse a command.
func (c *conn) awaitMemory() {
	for c.server.Memory.At(memlimit.High) && !c.server.stopping() {
		time.Sleep(memlimit.PollInterval)
	}
}

// Read reads the socket. During Shutdown it continues until the socket is idle, since a rank's last writes may still be
// buffered there after the rank has exited.
func (c *conn) Read(p []byte) (int, error) {
	if !c.server.stopping() {
		n, err := c.socket.Read(p)
		if !errors.Is(err, os.ErrDeadlineExceeded) || !c.server.stopping() {
			return n, err
		}
	}
	c.setDrainDeadline()
	return c.socket.Read(p)
}

func (c *conn) setDrainDeadline() { _ = c.socket.SetDeadline(time.Now().Add(drainIdleTime)) }

func (c *conn) close() { _ = c.socket.Close() }

// end closes the connection, and logs the reason unless the client or the server closed it deliberately.
func (c *conn) end(why error) {
	departed := errors.Is(why, io.EOF) || errors.Is(why, syscall.ECONNRESET) || errors.Is(why, syscall.EPIPE)
	if !departed && !errors.Is(why, net.ErrClosed) && !c.server.stopping() {
		c.server.Logger.Warn("closing a TCPStore connection", "client", c.socket.RemoteAddr(), "reason", why)
	}
	c.close()
}

func (c *conn) run(cmd *command) error {
	if cmd.op == opCancelWait {
		// Every other reply tells the client that its earlier writes have committed. The client reports this reply as a
		// timeout, which promises nothing, so it is sent even while writes are stalled.
		c.cancelWait()
		c.releaseClaim()
		return replyCancelled.writeTo(c.socket)
	}
	if err := c.awaitParked(); err != nil {
		return err
	}
	if cmd.op == opQueuePop && !c.server.stopping() {
		return c.pop(cmd)
	}
	c.releaseClaim()
	switch cmd.op {
	case opValidate:
		return nil
	case opSet, opMultiSet, opAppend, opQueuePush:
		return c.writeUnanswered(cmd)
	}
	if c.server.stopping() {
		return net.ErrClosed
	}
	if answer, ok := c.server.signals.answer(cmd); ok {
		return answer.writeTo(c.socket)
	}
	switch cmd.op {
	case opWait:
		c.wait(cmd)
		return nil
	case opBarrier:
		return c.barrier(cmd)
	}
	answer, err := c.answer(cmd)
	if err != nil {
		return err
	}
	return answer.writeTo(c.socket)
}

// park replies to cmd in the background, once earlier writes have committed and the until function has returned.
func (c *conn) park(cmd *command, until func(context.Context) error) {
	ctx, cancel := context.WithCancel(c.server.serving)
	parked := &parkedWait{cancel: cancel, ended: make(chan struct{})}
	earlier := c.lastWrite
	c.parked = parked
	go func() {
		defer close(parked.ended)
		defer cancel()
		err := c.flush(ctx, earlier)
		if err == nil {
			err = until(ctx)
		}
		if err == nil {
			err = replyReady.writeTo(c.socket)
		}
		if err != nil && ctx.Err() == nil {
			c.end(fmt.Errorf("%v: %w", cmd, err))
		}
	}()
}

// cancelWait returns once the parked wait, if any, can no longer reply.
func (c *conn) cancelWait() {
	if c.parked != nil {
		c.parked.cancel()
		<-c.parked.ended
		c.parked = nil
	}
}

// awaitParked keeps replies in order if a client sends a command before its wait is answered. PyTorch never does.
func (c *conn) awaitParked() error {
	if c.parked == nil {
		return nil
	}
	select {
	case <-c.parked.ended:
		c.parked = nil
		return nil
	case <-time.After(holdTimeout):
		return fmt.Errorf("it was sent behind a wait that has not ended in %v", holdTimeout)
	}
}
