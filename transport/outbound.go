package transport

import (
	"context"
	"errors"
	"net"
	"sync"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport/greeting"
)

// outbound is one dialled connection, on which replies find their calls by id.
type outbound struct {
	// ready is closed once conn is set.
	ready chan struct{}
	conn  *framedConn
	// ctx ends, with the reason, when the dial or the connection fails.
	ctx  context.Context
	fail context.CancelCauseFunc

	mu      sync.Mutex
	lastID  uint64
	pending map[uint64]chan *peerpb.Message
}

func newOutbound(ctx context.Context) *outbound {
	o := &outbound{ready: make(chan struct{}), pending: map[uint64]chan *peerpb.Message{}}
	o.ctx, o.fail = context.WithCancelCause(ctx)
	return o
}

// run dials and then delivers replies until the connection fails.
func (o *outbound) run(config *Config, addr string, hello greeting.Hello) {
	dialling, cancel := context.WithTimeoutCause(o.ctx, config.controlTimeout(), errSilent)
	conn, err := config.dial(dialling, addr, hello)
	cancel()
	if err != nil {
		o.fail(err)
		return
	}
	context.AfterFunc(o.ctx, func() { _ = conn.Close() })
	o.conn = conn
	close(o.ready)
	for {
		reply, err := conn.receive()
		if err != nil {
			o.fail(err)
			return
		}
		if waiting := o.forget(reply.GetId()); waiting != nil {
			waiting <- reply
		}
	}
}

// dial returns once the peer has accepted the greeting: the kernel accepts
// connections even for a frozen process.
func (c *Config) dial(ctx context.Context, addr string, hello greeting.Hello) (*framedConn, error) {
	dial := c.Dial
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	raw, err := dial(ctx, "tcp", addr)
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

var errSilent = errors.New("no answer in time")

func (o *outbound) awaitReady(ctx context.Context) error {
	select {
	case <-o.ready:
		return nil
	case <-o.ctx.Done():
		return context.Cause(o.ctx)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// start sends a request. Requests started one after another arrive in that order.
func (o *outbound) start(request *peerpb.Message) (wait func(context.Context) (*peerpb.Message, error)) {
	replies := make(chan *peerpb.Message, 1)
	o.mu.Lock()
	o.lastID++
	id := o.lastID
	o.pending[id] = replies
	o.mu.Unlock()
	o.send(&peerpb.Message{Id: id, ReachedIndex: request.GetReachedIndex(), Body: request.GetBody()})
	return func(ctx context.Context) (*peerpb.Message, error) {
		defer o.forget(id)
		select {
		case reply := <-replies:
			if reply.GetError() != "" {
				return nil, refusal(reply.GetError())
			}
			return reply, nil
		case <-o.ctx.Done():
			return nil, context.Cause(o.ctx)
		case <-ctx.Done():
			// A connection that lost packets for long can take minutes to recover; a new one does not.
			if errors.Is(ctx.Err(), context.DeadlineExceeded) {
				o.fail(errSilent)
			}
			return nil, context.Cause(ctx)
		}
	}
}

// refusal is an error that the peer itself sent.
type refusal string

func (r refusal) Error() string { return string(r) }

func (o *outbound) send(message *peerpb.Message) {
	if err := o.conn.send(message); err != nil {
		o.fail(err)
	}
}

func (o *outbound) forget(id uint64) chan *peerpb.Message {
	o.mu.Lock()
	defer o.mu.Unlock()
	waiting := o.pending[id]
	delete(o.pending, id)
	return waiting
}
