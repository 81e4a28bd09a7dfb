package transport

import (
	"context"
	"errors"
	"sync"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport/greeting"
)

// ErrTimeout is the error of a dial or a call that got no answer.
var ErrTimeout = errors.New("no answer in time")

// remoteError is an error that the other member sent as its reply.
type remoteError string

func (r remoteError) Error() string { return string(r) }

// Conn is one dialled connection, on which replies find their calls by id.
type Conn struct {
	// ready is closed once framed is set.
	ready  chan struct{}
	framed *framedConn
	// ctx ends, with the cause, when the dial or the connection fails.
	ctx    context.Context
	cancel context.CancelCauseFunc

	mu      sync.Mutex
	lastID  uint64
	pending map[uint64]chan *peerpb.Message
}

func newConn(ctx context.Context) *Conn {
	c := &Conn{ready: make(chan struct{}), pending: map[uint64]chan *peerpb.Message{}}
	c.ctx, c.cancel = context.WithCancelCause(ctx)
	return c
}

// Close fails the connection's calls with cause.
func (c *Conn) Close(cause error) { c.cancel(cause) }

// run dials, and then delivers replies until the connection fails.
func (c *Conn) run(config *Config, addr string, hello greeting.Hello) {
	dialling, cancel := context.WithTimeoutCause(c.ctx, config.ControlTimeout, ErrTimeout)
	framed, err := config.dial(dialling, addr, hello)
	cancel()
	if err != nil {
		c.Close(err)
		return
	}
	context.AfterFunc(c.ctx, func() { _ = framed.Close() })
	c.framed = framed
	close(c.ready)
	for {
		reply, err := framed.receive()
		if err != nil {
			c.Close(err)
			return
		}
		if waiting := c.forget(reply.GetId()); waiting != nil {
			waiting <- reply
		}
	}
}

// dial returns once the peer has accepted the greeting: the kernel accepts connections even for a frozen process.
func (c *Config) dial(ctx context.Context, addr string, hello greeting.Hello) (*framedConn, error) {
	raw, err := c.Dial(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	keep := context.AfterFunc(ctx, func() { _ = raw.Close() })
	conn, err := c.Guard.greet(ctx, raw, addr, hello)
	if !keep() {
		err = context.Cause(ctx)
	}
	if err != nil {
		_ = raw.Close()
		return nil, err
	}
	return conn, nil
}

// Start gives a request its id and sends it. Requests that are started one after another arrive in that order.
func (c *Conn) Start(request *peerpb.Message) (wait func(context.Context) (*peerpb.Message, error)) {
	replies := make(chan *peerpb.Message, 1)
	c.mu.Lock()
	c.lastID++
	id := c.lastID
	c.pending[id] = replies
	c.mu.Unlock()
	request.Id = id
	c.Send(request)
	return func(ctx context.Context) (*peerpb.Message, error) {
		defer c.forget(id)
		select {
		case reply := <-replies:
			if reply.GetError() != "" {
				return nil, remoteError(reply.GetError())
			}
			return reply, nil
		case <-c.ctx.Done():
			return nil, context.Cause(c.ctx)
		case <-ctx.Done():
			// A connection that lost packets for long can take minutes to recover; a new one does not.
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				c.Close(ErrTimeout)
			}
			return nil, context.Cause(ctx)
		}
	}
}

// Send sends a message and expects no reply.
func (c *Conn) Send(message *peerpb.Message) {
	if err := c.framed.send(message); err != nil {
		c.Close(err)
	}
}

// Write sends unframed bytes, which the other end takes with [Inbound.Read].
func (c *Conn) Write(data []byte) (int, error) { return c.framed.Write(data) }

func (c *Conn) forget(id uint64) chan *peerpb.Message {
	c.mu.Lock()
	defer c.mu.Unlock()
	waiting := c.pending[id]
	delete(c.pending, id)
	return waiting
}
