package link

import (
	"context"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

const (
	// stagger is the delay between dialling one endpoint and the next.
	stagger = 50 * time.Millisecond
	// firstStagger applies instead until the first member has answered or failed. The hosts of a job start together,
	// and must not each connect to every member.
	firstStagger   = 500 * time.Millisecond
	maxRedialPause = 250 * time.Millisecond
	// firstStay is how long the link stays with a member after a switch. It is twice as long as a member lets a write
	// stall before it reports trouble.
	firstStay = 2 * time.Second
)

type endpoint struct {
	addr   string
	secure bool
	// learned is set for an endpoint from a member's directory. retired is set for a configured endpoint that the
	// directory does not list.
	learned, retired bool
	// stop stops dialling this endpoint and closes its connection. It is nil while the endpoint is not being tried.
	stop context.CancelFunc
	// conn is set from a connection's first answer until its end.
	conn    *connection
	failure string
	// refused is set if the failure is permanent, such as a TLS error.
	refused bool
}

// supervise keeps a single connection while it is healthy, and otherwise connects to every endpoint. It leaves a member
// in trouble only for a healthy one, so that a cluster that is slow everywhere is not also flooded with retries.
func (l *Link) supervise() {
	for {
		l.mu.Lock()
		orphans := l.switchTo(l.choose())
		l.learn()
		l.search()
		rejected, refusal := l.giveUpIfRefused()
		l.mu.Unlock()
		orphans.retry()
		rejected.failWith(refusal)
		if !l.changed.Wait(l.ctx) {
			break
		}
	}
	l.mu.Lock()
	orphans := l.calls.drain()
	l.current = nil
	l.calls.closed = true
	l.mu.Unlock()
	orphans.failWith(errClosed)
}

func (c *connection) healthy() bool { return c != nil && c.health.GetTrouble() == "" }

// choose returns the index of the endpoint to use or, if none is connected, the one to try first.
func (l *Link) choose() int {
	// A slow write makes each member that it is sent to report trouble. To get its reply at all, the client has to stay
	// with one member, for longer after each switch.
	if l.current != nil && l.endpoints[l.preferred].conn == l.current && l.troubleSwitches > 0 &&
		time.Now().Before(l.stayUntil) {
		return l.preferred
	}
	// Prefer a healthy member. One in trouble is still useful: it reports its status and holds calls.
	connected := func(c *connection) bool { return c != nil }
	for _, usable := range []func(*connection) bool{(*connection).healthy, connected} {
		for offset := range l.endpoints {
			if i := (l.preferred + offset) % len(l.endpoints); usable(l.endpoints[i].conn) {
				return i
			}
		}
	}
	if l.current != nil {
		return (l.preferred + 1) % len(l.endpoints)
	}
	return l.preferred
}

// switchTo makes an endpoint's connection current, and returns the calls that were on the previous one.
func (l *Link) switchTo(index int) (orphans orphanedCalls) {
	next := l.endpoints[index].conn
	l.preferred = index
	if next == l.current {
		return nil
	}
	l.stayUntil = time.Time{}
	if l.current != nil {
		if l.current.ctx.Err() == nil && len(l.calls.byID) > 0 {
			l.stayUntil = time.Now().Add(firstStay << min(l.troubleSwitches, maxDoublings))
			l.troubleSwitches++
		}
		l.current.end(context.Canceled)
		for _, e := range l.endpoints {
			if e.conn == l.current {
				e.conn = nil
			}
		}
		orphans = l.calls.drain()
	}
	l.current = next
	close(l.switched)
	l.switched = make(chan struct{})
	if next != nil {
		l.noteTried()
		l.health = next.health
		next.outgoing.Raise()
	}
	return orphans
}

func (l *Link) search() {
	ahead := 0
	for offset := range l.endpoints {
		e := l.endpoints[(l.preferred+offset)%len(l.endpoints)]
		place := offset
		// A retired endpoint does not delay the dialling of the others.
		if !e.retired {
			place, ahead = ahead, ahead+1
		}
		switch wanted := offset == 0 || !l.current.healthy(); {
		case wanted && e.stop == nil:
			var ctx context.Context
			ctx, e.stop = context.WithCancel(l.ctx)
			l.goroutines.Go(func() {
				select {
				case <-l.tried:
				case <-time.After(time.Duration(place) * firstStagger):
				case <-ctx.Done():
				}
				l.keepConnected(ctx, e, time.Duration(place)*stagger)
			})
		case !wanted && e.stop != nil:
			e.stop()
			e.stop, e.conn = nil, nil
		}
	}
}

func (l *Link) keepConnected(ctx context.Context, e *endpoint, delay time.Duration) {
	for pause := 10 * time.Millisecond; wake.After(ctx, delay); delay, pause = pause, min(2*pause, maxRedialPause) {
		c := newConnection(ctx, l, e)
		failure, refused := c.run()
		l.mu.Lock()
		if e.conn == c {
			e.conn = nil
		}
		if ctx.Err() == nil {
			e.failure, e.refused = failure, refused
		}
		l.noteTried()
		l.mu.Unlock()
		l.changed.Raise()
	}
}
