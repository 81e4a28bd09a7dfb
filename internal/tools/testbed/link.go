package testbed

import (
	"bytes"
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"
)

const (
	chunkBytes = 32 << 10
	// maxChunks bounds what one direction of a connection has in flight. Beyond
	// it, the sender feels back pressure.
	maxChunks = 256
)

// Link is every connection, present and future, that one party dials to a
// member. Its faults add up and last until Heal.
type Link struct {
	mu      sync.Mutex
	faults  faults
	changed chan struct{} // closed, and replaced, when faults change
	conns   map[*connection]struct{}
	// waiting counts, by direction, the connections with something held or delayed.
	waiting [2]atomic.Int32
}

type direction int

const (
	requests direction = iota // from the party that dialled
	replies
)

type faults struct {
	refused bool
	flows   [2]flow // by direction
}

type flow struct {
	held, dropped bool
	delay         time.Duration
}

type connection struct {
	close context.CancelFunc
	// damaged is set once bytes were dropped: what follows them would be garbage.
	damaged bool
}

func newLink() *Link {
	return &Link{changed: make(chan struct{}), conns: map[*connection]struct{}{}}
}

// Refuse closes the link's connections, and each new one as it arrives.
func (l *Link) Refuse() { l.change(func(f *faults) { f.refused = true }) }

// BlackHole lets nothing through in either direction, not even a close. As with
// TCP over a dead cable, what was sent arrives after Heal if both ends still wait.
func (l *Link) BlackHole() {
	l.change(func(f *faults) { f.flows[requests].held, f.flows[replies].held = true, true })
}

// HoldRequests is BlackHole for what the dialling party sends.
func (l *Link) HoldRequests() { l.change(func(f *faults) { f.flows[requests].held = true }) }

// HoldReplies lets requests through and keeps their replies back.
func (l *Link) HoldReplies() { l.change(func(f *faults) { f.flows[replies].held = true }) }

// HasReplies reports whether some reply is being held or delayed right now.
func (l *Link) HasReplies() bool { return l.waiting[replies].Load() > 0 }

// ReleaseReplies delivers the replies held, and lifts no other fault.
func (l *Link) ReleaseReplies() { l.change(func(f *faults) { f.flows[replies].held = false }) }

// DropReplies lets requests through and discards their replies. Heal closes the
// connections that lost any.
func (l *Link) DropReplies() { l.change(func(f *faults) { f.flows[replies].dropped = true }) }

// Delay makes bytes take this long in each direction.
func (l *Link) Delay(d time.Duration) {
	l.change(func(f *faults) { f.flows[requests].delay, f.flows[replies].delay = d, d })
}

// Heal lifts every fault.
func (l *Link) Heal() { l.change(func(f *faults) { *f = faults{} }) }

func (l *Link) change(edit func(*faults)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	edit(&l.faults)
	close(l.changed)
	l.changed = make(chan struct{})
	for conn := range l.conns {
		if l.faults.refused || conn.damaged && !l.faults.flows[replies].dropped {
			conn.close()
		}
	}
}

// admit puts conn under the link's faults, unless the link refuses it.
func (l *Link) admit(conn *connection) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if !l.faults.refused {
		l.conns[conn] = struct{}{}
	}
	return !l.faults.refused
}

func (l *Link) forget(conn *connection) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.conns, conn)
}

// await blocks until what was sent at the given time is due, and reports
// whether to deliver it.
func (l *Link) await(ctx context.Context, conn *connection, dir direction, sent time.Time) bool {
	for {
		l.mu.Lock()
		flow := l.faults.flows[dir]
		changed := l.changed
		closed := ctx.Err() != nil
		conn.damaged = conn.damaged || flow.dropped
		l.mu.Unlock()

		var due <-chan time.Time
		switch left := time.Until(sent.Add(flow.delay)); {
		case closed || flow.dropped:
			return false
		case flow.held:
		case left <= 0:
			return true
		default:
			due = time.After(left)
		}
		l.waiting[dir].Add(1)
		select {
		case <-due:
		case <-changed:
		case <-ctx.Done():
		}
		l.waiting[dir].Add(-1)
	}
}

// pump carries one direction of a connection until src ends, and reports
// whether the other side may learn of that end.
func (l *Link) pump(ctx context.Context, conn *connection, dir direction, dst io.Writer, src io.Reader) bool {
	type chunk struct {
		data []byte
		sent time.Time
	}
	// Reading runs ahead of delivery, so that a delay does not limit throughput.
	chunks := make(chan chunk, maxChunks)
	go func() {
		defer close(chunks)
		buffer := make([]byte, chunkBytes)
		for {
			n, err := src.Read(buffer)
			if n > 0 {
				chunks <- chunk{bytes.Clone(buffer[:n]), time.Now()}
			}
			if err != nil {
				return
			}
		}
	}()
	for c := range chunks {
		if l.await(ctx, conn, dir, c.sent) {
			// If dst is gone, the opposite pump reports it when its faults allow.
			_, _ = dst.Write(c.data)
		}
	}
	return l.await(ctx, conn, dir, time.Now())
}
