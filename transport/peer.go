package transport

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/muster/muster/internal/security/certs"
	"github.com/muster/muster/internal/util/recent"
	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport/greeting"
)

// peer is another member, as this one calls it. Of its Member only the id and
// the addresses are sure to be current.
type peer struct {
	Member
	transport *Transport
	// ctx ends when the member leaves the roster, or its addresses change.
	ctx  context.Context
	stop context.CancelFunc

	mu    sync.Mutex
	lanes [laneCount]*outbound
	// addr indexes Addrs, and moves on when the peer cannot be reached.
	addr int
	// heard says that a control call has ended, and absence how.
	heard   bool
	absence error

	committed atomic.Pointer[peerpb.Committed]
	announce  wake.Signal

	// matched is the last entry that it acknowledged to this member as leader, and held
	// a committed index that its log is known to have reached. See witness.go.
	matched atomic.Pointer[position]
	held    atomic.Uint64

	// These are what probe has measured.
	roundTrips recent.Median
	syncTime   atomic.Int64
}

func (t *Transport) newPeer(member Member) *peer {
	p := &peer{Member: member, transport: t, announce: wake.NewSignal()}
	p.held.Store(max(t.config.Held[member.ID], t.heldBy(member.ID)))
	if p.ctx, p.stop = context.WithCancel(t.ctx); p.ctx.Err() == nil {
		t.goroutines.Go(p.sendNotices)
		t.goroutines.Go(p.probe)
		t.goroutines.Go(p.sendHeartbeats)
	}
	return p
}

// dismiss ends every call and connection.
func (p *peer) dismiss() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.stop()
}

func (p *peer) greeting(l lane) (addr string, hello greeting.Hello) {
	config := p.transport.config
	recorded, _ := p.transport.Roster().Find(p.ID)
	return p.Addrs[p.addr%len(p.Addrs)], greeting.Hello{
		Protocol: greeting.Protocol, Lane: uint16(l), Cluster: config.Cluster,
		From: config.Self.ID, FromDisk: config.Self.Disk, To: p.ID, ToDisk: recorded.Disk,
	}
}

// connect returns the lane's connection, dialling if there is none. Callers
// share one dial, which outlasts their contexts.
func (p *peer) connect(ctx context.Context, l lane) (*outbound, error) {
	t := p.transport
	p.mu.Lock()
	// Close takes p.mu after ending t.ctx, so no goroutine starts while it waits.
	if err := p.ctx.Err(); err != nil {
		p.mu.Unlock()
		return nil, err
	}
	o := p.lanes[l]
	if o == nil || o.ctx.Err() != nil {
		o = newOutbound(p.ctx)
		p.lanes[l] = o
		addr, hello := p.greeting(l)
		t.goroutines.Go(func() { o.run(&t.config, addr, hello) })
	}
	p.mu.Unlock()
	return o, o.awaitReady(ctx)
}

func (p *peer) isConnected(l lane) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	o := p.lanes[l]
	return o != nil && o.ctx.Err() == nil && wake.Closed(o.ready)
}

func (p *peer) call(ctx context.Context, l lane, request *peerpb.Message) (*peerpb.Message, error) {
	o, err := p.connect(ctx, l)
	if err != nil {
		if cause := finalRefusal(err); cause != nil {
			p.transport.disown(cause)
		}
		return nil, err
	}
	request.ReachedIndex = p.held.Load()
	reply, err := o.start(request)(ctx)
	return reply, cmp.Or(err, p.transport.checkHeld(p.ID, reply))
}

// control makes a call on the control lane, and learns from it whether the peer is there.
func (p *peer) control(ctx context.Context, request *peerpb.Message) (*peerpb.Message, error) {
	bounded, cancel := context.WithTimeoutCause(ctx, p.transport.config.controlTimeout(), errSilent)
	defer cancel()
	reply, err := p.call(bounded, laneControl, request)
	if _, refused := errors.AsType[refusal](err); err == nil || refused {
		p.setAbsence(nil)
	} else if ctx.Err() == nil && p.ctx.Err() == nil {
		p.setAbsence(err)
		p.hangUp(err)
	}
	return reply, err
}

func (p *peer) setAbsence(absence error) {
	p.mu.Lock()
	changed := !p.heard || (absence == nil) != (p.absence == nil)
	// A member that was down may come back with the wrong certificate or secret.
	if refused, ok := errors.AsType[certs.Refusal](absence); ok && !errors.Is(p.absence, refused) {
		changed = true
	}
	p.heard, p.absence = true, absence
	if absence != nil {
		p.addr++
	}
	p.mu.Unlock()
	switch logger := p.transport.config.Logger; {
	case changed && absence == nil:
		logger.Info("member is reachable", "member", p.String())
	case changed:
		logger.Warn("member is unreachable", "member", p.String(), "addresses", p.Addrs, "cause", absence)
	}
}

// hangUp ends the connections that carry data, which have no timeout as short
// as the control lane's.
func (p *peer) hangUp(cause error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, o := range p.lanes[laneLog:] {
		if o != nil {
			o.fail(cause)
		}
	}
}

func (p *peer) sendNotices() {
	ctx := p.ctx
	for p.announce.Wait(ctx) {
		// A notice that is lost only delays the follower until the next append.
		if o, err := p.connect(ctx, laneControl); err == nil {
			o.send(&peerpb.Message{Body: &peerpb.Message_Committed{Committed: p.committed.Load()}})
		} else {
			wake.After(ctx, redialPause)
		}
	}
}
