package clientport

import (
	"context"
	"net"
	"net/http"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/muster/muster/internal/util/memlimit"
)

const (
	// largeBytes is the size from which a request or a reply is large. gRPC lets every call queue as much.
	largeBytes = 64 << 10
	// framingBytes is more than the headers and frames that usually come with a request.
	framingBytes = 256
	// callBytes is about what gRPC keeps for a call, and the stacks of those that serve it.
	callBytes = 16 << 10
	// connHeader tells the gRPC server which HTTP connection a call through Port.Self serves.
	connHeader = "muster-connection"
)

// conn is a client's connection, with an estimate of the memory that is held for it.
type conn struct {
	net.Conn
	memory *backpressure
	id     string
	isHTTP bool
	// open ends when the connection is closed.
	open  context.Context
	close context.CancelFunc
	// userChecked says that checkUser has passed this connection.
	userChecked atomic.Bool

	// arriving is the bytes that have been read and not yet decoded, and leaving the small replies that are not yet
	// written. other is the calls that began while memory was short, and those that wait to send.
	arriving, leaving, other atomic.Int64
	// endTurn is set while the connection has a turn to send a large request.
	endTurn atomic.Pointer[func()]

	// share is this connection's part of the room for large replies, and waiting counts those that wait for room.
	share            *semaphore.Weighted
	waiting, written atomic.Int64
	mu               sync.Mutex
	reserved         map[*reservation]struct{}
	// idleChecks counts the checks for stalls since written was writtenBefore. Both are guarded by mu.
	idleChecks, writtenBefore int64
}

// Read applies backpressure: while memory is short or much is arriving, connections take turns at sending large
// requests. Small ones, such as renewals, never wait. The heap alone would tell too late, since a request takes
// three times its size while it is decoded.
func (c *conn) Read(p []byte) (int, error) {
	const streamingBytes = 4 << 10
	n, err := c.Conn.Read(p)
	if c.open.Err() != nil {
		return n, err
	}
	b := c.memory
	own := c.arriving.Add(int64(n))
	all := b.arriving.Add(int64(n))
	if n < streamingBytes || own <= largeBytes || b.limit == nil {
		return n, err
	}
	b.limit.Allocated(int64(n))
	switch {
	case own > max(b.limit.Bytes()/4, 2*maxMessageBytes):
		b.drop(c, "it sends too many large requests at once")
	case all > b.limit.Bytes()/16 || b.limit.At(memlimit.High):
		c.awaitTurn()
	}
	return n, err
}

func (c *conn) awaitTurn() {
	if c.endTurn.Load() != nil || c.memory.senders.Acquire(c.open, 1) != nil {
		return
	}
	end := sync.OnceFunc(func() {
		c.endTurn.Store(nil)
		c.memory.senders.Release(1)
	})
	c.endTurn.Store(&end)
	time.AfterFunc(turnTime, end)
}

// decoded notes that a request is no longer arriving. It takes off too much, so that the estimate cannot drift upwards.
func (c *conn) decoded(size int64) {
	c.memory.arriving.Add(-reduce(&c.arriving, size+framingBytes))
	if end := c.endTurn.Load(); end != nil && c.arriving.Load() <= largeBytes {
		(*end)()
	}
}

// reduce subtracts from an estimate, which stays at zero or above, and returns how much it took.
func reduce(estimate *atomic.Int64, bytes int64) (taken int64) {
	for {
		old := estimate.Load()
		if taken = min(old, bytes); taken == 0 || estimate.CompareAndSwap(old, old-taken) {
			return taken
		}
	}
}

// Write fails if it makes no progress. The HTTP server's own timeout covers a whole answer,
// which would end every watch.
func (c *conn) Write(p []byte) (written int, err error) {
	const stepBytes = 256 << 10
	for written < len(p) && err == nil {
		_ = c.SetWriteDeadline(time.Now().Add(c.memory.writeTimeout)) // a closed connection fails the write too
		var n int
		n, err = c.Conn.Write(p[written:min(written+stepBytes, len(p))])
		written += n
		c.written.Add(int64(n))
		reduce(&c.leaving, int64(n))
	}
	if c.isHTTP {
		c.decoded(c.arriving.Load())
		if len(p) >= largeBytes/2 { // net/http's buffer keeps some of a large reply back
			c.releaseAll()
		}
	}
	return written, err
}

// Close releases all, since gRPC drops a closed connection's buffers without freeing them.
func (c *conn) Close() error {
	c.close()
	c.memory.conns.Delete(c.id)
	c.releaseAll()
	c.decoded(c.arriving.Load())
	return c.Conn.Close()
}

// RemoteAddr leads from a gRPC handler back to the conn.
func (c *conn) RemoteAddr() net.Addr { return connAddr{c.Conn.RemoteAddr(), c} }

type connAddr struct {
	net.Addr
	conn *conn
}

type connKey struct{}

// connOf takes the context of a gRPC or HTTP handler. It is nil for a call that came by no socket of a Port.
func connOf(ctx context.Context) *conn {
	if caller, ok := peer.FromContext(ctx); ok {
		addr, _ := caller.Addr.(connAddr)
		return addr.conn
	}
	c, _ := ctx.Value(connKey{}).(*conn)
	return c
}

// recipient is the connection that a gRPC call's replies will leave by, or nil.
func (b *backpressure) recipient(ctx context.Context) *conn {
	if c := connOf(ctx); c != nil {
		return c
	}
	// The call came through Port.Self, which sets the header.
	for _, id := range metadata.ValueFromIncomingContext(ctx, connHeader) {
		if c, ok := b.conns.Load(id); ok {
			return c.(*conn)
		}
	}
	return nil
}

// releaseAfter ends an HTTP request's reservations with it, in case its replies were never written.
func releaseAfter(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if c := connOf(r.Context()); c != nil {
			defer c.releaseAll()
		}
		next.ServeHTTP(w, r)
	})
}

// connListener makes a conn of each connection.
type connListener struct {
	net.Listener
	open   context.Context
	memory *backpressure
	isHTTP bool
}

func (l connListener) Accept() (net.Conn, error) {
	accepted, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	c := &conn{
		Conn: accepted, memory: l.memory, id: strconv.FormatInt(l.memory.lastID.Add(1), 10), isHTTP: l.isHTTP,
		share: semaphore.NewWeighted(l.memory.shareBytes), reserved: map[*reservation]struct{}{},
	}
	c.open, c.close = context.WithCancel(l.open)
	l.memory.conns.Store(c.id, c)
	return c, nil
}
