package link

import (
	"context"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

const (
	// stagger is the head start that each endpoint has on the next.
	stagger = 50 * time.Millisecond
	// firstStagger holds until a first member has answered or failed. The hosts of
	// a job start together, and must not each connect to every member.
	firstStagger   = 500 * time.Millisecond
	maxRedialPause = 250 * time.Millisecond
	// firstStay is twice what a member allows a write before it reports trouble.
	firstStay = 2 * time.Second
)

type endpoint struct {
	addr   string
	secure bool
	// learned endpoints came from a directory. retired ones were given, and are not in it.
	learned, retired bool
	// stop ends the search at this endpoint, and its connection. It is nil if there is none.
	stop context.CancelFunc
	// conn is set from a connection's first answer until its end.
	conn    *connection
	failure string
	// refused says that the failure is one of TLS, which waiting does not cure.
	refused bool
}

// supervise keeps just one connection while that is healthy, and otherwise one
// to every endpoint. A member in trouble is left only for one that is not, so a
// cluster that is slow everywhere is not also flooded with retries.
func (l *Link) supervise() {
	for {
		l.mu.Lock()
		orphans := l.switchTo(l.choose())
		l.learn()
		l.search()
		doomed, refusal := l.giveUpIfRefused()
		l.mu.Unlock()
		orphans.fail(false)
		doomed.failWith(refusal)
		if !l.changed.Wait(l.ctx) {
			break
		}
	}
	l.mu.Lock()
	orphans := l.calls.drain()
	l.current, l.calls.closed = nil, true
	l.mu.Unlock()
	orphans.fail(true)
}

func (c *connection) healthy() bool { return c != nil && c.health.GetTrouble() == "" }

// choose returns the index of the endpoint to use, or of any if none is connected.
func (l *Link) choose() int {
	// A write that is merely slow puts each member it is sent to in trouble. To
	// get its answer the client has to stay, longer each time.
	if l.current != nil && l.endpoints[l.preferred].conn == l.current && l.desertions > 0 && time.Now().Before(l.stayUntil) {
		return l.preferred
	}
	// A member in trouble still answers for its status, and will hold calls.
	for _, usable := range []func(*connection) bool{(*connection).healthy, func(c *connection) bool { return c != nil }} {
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

// switchTo returns the calls that were on the connection it leaves.
func (l *Link) switchTo(index int) (orphans orphanedCalls) {
	next := l.endpoints[index].conn
	l.preferred = index
	if next == l.current {
		return nil
	}
	l.stayUntil = time.Time{}
	if l.current != nil {
		if l.current.ctx.Err() == nil && len(l.calls.byID) > 0 {
			l.stayUntil = time.Now().Add(firstStay << min(l.desertions, maxDoublings))
			l.desertions++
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
		e, place := l.endpoints[(l.preferred+offset)%len(l.endpoints)], offset
		// A member that has been replaced keeps none that is there waiting.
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
