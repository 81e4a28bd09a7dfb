package transport

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport/greeting"
)

// Link is the way to one other member. It dials each lane when that is needed.
type Link struct {
	// DataDirID is the data directory that greetings expect the member to have, or zero for any.
	DataDirID atomic.Uint64

	transport *Transport
	id        uint64
	name      string
	addrs     []string
	ctx       context.Context
	stop      context.CancelFunc

	mu    sync.Mutex
	lanes [laneCount]*Conn
	// failures chooses among addrs, so that the next one is tried when the member cannot be reached.
	failures int
	// unreachable is why the latest control call failed, or nil. It counts only once tried is set.
	unreachable error
	tried       bool
}

// Link returns a link to the member with the given id, name and host:port addresses.
func (t *Transport) Link(id uint64, name string, addrs []string) *Link {
	l := &Link{transport: t, id: id, name: name, addrs: addrs}
	l.ctx, l.stop = context.WithCancel(t.ctx)
	return l
}

// Close ends the link's calls and connections.
func (l *Link) Close() { l.stop() }

// Context ends when the link or its transport is closed.
func (l *Link) Context() context.Context { return l.ctx }

func (l *Link) greeting(lane Lane) (addr string, hello greeting.Hello) {
	self := &l.transport.config
	return l.addrs[l.failures%len(l.addrs)], greeting.Hello{
		Protocol: greeting.Protocol, Lane: uint16(lane), Cluster: self.Cluster,
		From: self.ID, FromDataDir: self.DataDirID, To: l.id, ToDataDir: l.DataDirID.Load(),
	}
}

// Connect returns the lane's connection, dialling if there is none. Callers share one dial, which outlasts ctx.
func (l *Link) Connect(ctx context.Context, lane Lane) (*Conn, error) {
	if err := l.ctx.Err(); err != nil {
		return nil, err
	}
	l.mu.Lock()
	c := l.lanes[lane]
	if c == nil || c.ctx.Err() != nil {
		c = newConn(l.ctx)
		l.lanes[lane] = c
		addr, hello := l.greeting(lane)
		l.transport.spawn(func() { c.run(&l.transport.config, addr, hello) })
	}
	l.mu.Unlock()
	select {
	case <-c.ready:
		return c, nil
	case <-c.ctx.Done():
		return nil, context.Cause(c.ctx)
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// Connected reports whether a call on the lane would need no dial.
func (l *Link) Connected(lane Lane) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	c := l.lanes[lane]
	return c != nil && c.ctx.Err() == nil && wake.Closed(c.ready)
}

// Call sends a request and waits for its reply. If ctx passes its deadline, the lane's connection is closed.
func (l *Link) Call(ctx context.Context, lane Lane, request *peerpb.Message) (*peerpb.Message, error) {
	c, err := l.Connect(ctx, lane)
	if err != nil {
		return nil, err
	}
	return c.Start(request)(ctx)
}

// Control makes a call on the control lane, and learns from it whether the member is reachable.
// If it is not, the other lanes are closed too, since they have no timeout that is as short.
func (l *Link) Control(ctx context.Context, request *peerpb.Message) (*peerpb.Message, error) {
	bounded, cancel := context.WithTimeoutCause(ctx, l.transport.config.ControlTimeout, ErrTimeout)
	defer cancel()
	reply, err := l.Call(bounded, LaneControl, request)
	if _, answered := errors.AsType[remoteError](err); err == nil || answered {
		l.setUnreachable(nil)
	} else if ctx.Err() == nil && l.ctx.Err() == nil {
		l.setUnreachable(err)
	}
	return reply, err
}

// Unreachable returns why the latest control call did not reach the member, or nil if it did.
func (l *Link) Unreachable() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.tried {
		return ErrTimeout
	}
	return l.unreachable
}

func (l *Link) setUnreachable(cause error) {
	l.mu.Lock()
	changed := !l.tried || (cause == nil) != (l.unreachable == nil)
	// A member that was down may come back with the wrong certificate or secret.
	if refused, ok := errors.AsType[certs.Refusal](cause); ok && !errors.Is(l.unreachable, refused) {
		changed = true
	}
	l.tried, l.unreachable = true, cause
	if cause != nil {
		l.failures++
		for _, c := range l.lanes[LaneLog:] {
			if c != nil {
				c.Close(cause)
			}
		}
	}
	l.mu.Unlock()
	switch logger := l.transport.config.Logger; {
	case changed && cause == nil:
		logger.Info("member is reachable", "member", l.name)
	case changed:
		logger.Warn("member is unreachable", "member", l.name, "addresses", l.addrs, "cause", cause)
	}
}
