package clientport

import (
	"bufio"
	"encoding/binary"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/net/http2"

	"github.com/muster/muster/internal/util/wake"
)

const (
	frameHeadBytes = 9
	// maxFrameBytes is HTTP/2's default. gRPC ends a connection that sends more.
	maxFrameBytes = 16 << 10
	// frameOverhead is what gRPC spends on keeping a frame, however short.
	frameOverhead = 64
)

type frameHead [frameHeadBytes]byte

func (h *frameHead) length() int               { return int(binary.BigEndian.Uint32(h[:]) >> 8) }
func (h *frameHead) is(t http2.FrameType) bool { return http2.FrameType(h[3]) == t }
func (h *frameHead) has(f http2.Flags) bool    { return http2.Flags(h[4]).Has(f) }
func (h *frameHead) stream() uint32            { return binary.BigEndian.Uint32(h[5:]) &^ (1 << 31) }

// meteredConn charges the pools for a gRPC connection. gRPC tells nobody what it
// has buffered, or when a stream is gone, so this follows the heads of the HTTP/2
// frames that pass, and changes none.
type meteredConn struct {
	net.Conn
	pools *pools
	eased wake.Signal
	// held changes only under the lock.
	held [kinds]atomic.Int64

	// These are the reader's. opening is the stream of the latest headers.
	in      *bufio.Reader
	unread  int
	opening uint32
	// These are the writer's.
	head              frameHead
	headed, unwritten int

	mu      sync.Mutex
	calls   map[uint32]*Call
	closed  bool
	writing bool
	// reset has the calls whose buffers gRPC cannot free until the write is over.
	reset  []*Call
	paused bool
	// The turn, if it has begun, ends when arrivals are back at turnMark.
	turnBegan time.Time
	turnMark  int64
	// target is what received must reach by the next look. It is zero until a look.
	received, target int64
	// taken is the bytes of replies that have gone out, and takenTarget is their target.
	taken, takenTarget int64
}

func (p *pools) meter(conn net.Conn) *meteredConn {
	c := &meteredConn{
		Conn: conn, pools: p, eased: wake.NewSignal(), calls: map[uint32]*Call{},
		in: bufio.NewReaderSize(conn, readBufferBytes), unread: len(http2.ClientPreface),
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.open[c] = struct{}{}
	p.conns.Store(int64(len(p.open)))
	return c
}

// Read never passes the end of a frame, so gRPC has dealt with each before the next is seen.
func (c *meteredConn) Read(p []byte) (int, error) {
	if c.unread == 0 {
		if err := c.beginFrame(); err != nil {
			return 0, err
		}
	}
	n, err := c.in.Read(p[:min(len(p), c.unread)])
	c.unread -= n
	return n, err
}

func (c *meteredConn) beginFrame() error {
	peeked, err := c.in.Peek(frameHeadBytes)
	if err != nil {
		return err
	}
	head := frameHead(peeked)
	c.unread = frameHeadBytes + head.length()
	switch {
	case head.is(http2.FrameHeaders):
		c.opening = head.stream()
	case head.is(http2.FrameRSTStream):
		c.noteReset(head.stream())
	case head.is(http2.FrameData) && head.length() > 0:
		length, padding := min(head.length(), maxFrameBytes), 0
		if head.has(http2.FlagDataPadded) {
			if peeked, err = c.in.Peek(frameHeadBytes + 1); err != nil {
				return err
			}
			padding = min(1+int(peeked[frameHeadBytes]), length)
		}
		return c.receive(head.stream(), int64(length-padding), int64(length+frameOverhead))
	}
	return nil
}

func (c *meteredConn) noteReset(stream uint32) {
	c.mu.Lock()
	defer c.mu.Unlock()
	call := c.calls[stream]
	if call == nil {
		return
	}
	delete(c.calls, stream)
	if c.writing {
		c.reset = append(c.reset, call)
	} else {
		call.endStream()
	}
}

// receive returns once there is room for a frame, which until then stays in the socket.
func (c *meteredConn) receive(stream uint32, payload, cost int64) error {
	c.mu.Lock()
	defer c.unlockAndShed()
	for !c.closed && c.turnBegan.IsZero() && c.pools.of[forArrivals].crowded() && c.held[forArrivals].Load()+cost > c.pools.allowance() {
		c.paused, c.target = true, 0
		c.mu.Unlock()
		taken := c.pools.awaitTurn(c)
		c.mu.Lock()
		c.paused = false
		if taken {
			c.turnBegan, c.turnMark = time.Now(), max(c.held[forArrivals].Load(), c.pools.allowance())
		}
	}
	if c.closed {
		c.endTurn()
		return net.ErrClosed
	}
	call := c.calls[stream]
	if call == nil || !c.pools.of[forArrivals].crowded() {
		c.endTurn()
	}
	if call != nil && payload > 0 {
		c.received += payload
		call.undecoded += payload
		call.charge(forArrivals, cost)
	}
	return nil
}

// ease needs the lock. It follows every fall in arrivals.
func (c *meteredConn) ease() {
	held := c.held[forArrivals].Load()
	if (c.paused || c.target > 0) && held <= c.pools.allowance() {
		c.target = 0
		c.eased.Raise()
	}
	// One that always has the next request under way must let others in too.
	if !c.turnBegan.IsZero() && (held <= c.turnMark || time.Since(c.turnBegan) > stallTime) {
		c.endTurn()
	}
}

// endTurn needs the lock.
func (c *meteredConn) endTurn() {
	if !c.turnBegan.IsZero() {
		c.turnBegan = time.Time{}
		<-c.pools.turn
	}
}

// stalled reports whether the connection holds room that others want, and has done too little since the last look.
func (c *meteredConn) stalled(contended bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	small := c.held[forArrivals].Load() <= c.pools.allowance()
	if small || !c.pools.of[forArrivals].crowded() {
		contended = false
		c.endTurn()
	}
	if !contended || c.paused {
		c.target = 0
		return false
	}
	behind := c.received < c.target
	c.target = c.received + largeBytes
	return behind || (!c.turnBegan.IsZero() && time.Since(c.turnBegan) > longestTurn)
}

// hoards reports whether the connection has enough replies queued to be the reason that reads are put off.
func (c *meteredConn) hoards() bool {
	return c.held[forReplies].Load() > c.pools.of[forReplies].limit/shares
}

// sitsOnReplies is stalled for the room of replies.
func (c *meteredConn) sitsOnReplies() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.hoards() || !c.pools.of[forReplies].crowded() {
		c.takenTarget = 0
		return false
	}
	behind := c.taken < c.takenTarget
	c.takenTarget = c.taken + largeBytes
	return behind
}

func (c *meteredConn) Write(p []byte) (int, error) {
	c.beginWrite(p)
	defer c.endWrite()
	return c.Conn.Write(p)
}

// beginWrite follows frames, which gRPC's buffer cuts anywhere.
func (c *meteredConn) beginWrite(p []byte) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.writing = true
	for len(p) > 0 {
		skipped := min(len(p), c.unwritten)
		copied := copy(c.head[c.headed:], p[skipped:])
		p, c.unwritten, c.headed = p[skipped+copied:], c.unwritten-skipped, c.headed+copied
		if c.headed == frameHeadBytes {
			c.headed, c.unwritten = 0, c.head.length()
			c.noteSent(&c.head)
		}
	}
}

func (c *meteredConn) noteSent(head *frameHead) {
	switch call := c.calls[head.stream()]; {
	case call == nil:
	case head.is(http2.FrameData):
		c.taken += int64(head.length())
		call.sent(int64(head.length()))
	case head.is(http2.FrameRSTStream), head.is(http2.FrameHeaders) && head.has(http2.FlagHeadersEndStream):
		delete(c.calls, head.stream())
		call.endStream()
	}
}

func (c *meteredConn) endWrite() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, call := range c.reset {
		call.endStream()
	}
	c.writing, c.reset = false, nil
}

func (c *meteredConn) unlockAndShed() {
	c.mu.Unlock()
	c.pools.shed()
}

func (c *meteredConn) Close() error {
	c.pools.mu.Lock()
	c.pools.forget(c)
	c.pools.mu.Unlock()
	return c.Conn.Close()
}

// settle gives back everything, since gRPC ends a closed connection's calls without a word.
func (c *meteredConn) settle() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.closed = true
	for k := range kinds {
		c.pools.of[k].used.Add(-c.held[k].Swap(0))
	}
	c.endTurn()
	c.eased.Raise()
}

type meteredListener struct {
	net.Listener
	pools *pools
}

func (l meteredListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return l.pools.meter(conn), nil
}
