package clientport

import (
	"cmp"
	"context"
	"maps"
	"net"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/memlimit"
	"github.com/muster/muster/internal/util/wake"
)

const (
	// Under backpressure, maxSenders connections at a time may send large requests, each for turnTime.
	maxSenders = 4
	turnTime   = time.Second
	// A connection has stalled if it takes less than progressBytes, which is more than its pings,
	// during stallChecks checks in a row. A client on a busy machine can be silent for seconds.
	progressBytes = 16 << 10
	stallChecks   = 10
	checkInterval = time.Second
	// Connections are closed once refusing calls has not relieved critical memory for evictAfter.
	evictAfter = time.Second
)

// backpressure bounds the memory that a port's connections hold. A large reply waits for room before it is
// encoded, since until then it shares its values with the store.
//
// Never reject a reply: its write may have committed. Close the connection instead, which clients treat as
// "outcome unknown".
type backpressure struct {
	limit        *memlimit.Limit
	writeTimeout time.Duration
	// room is for the large replies that are being sent, and shareBytes is one connection's part of it.
	room                  *semaphore.Weighted
	roomBytes, shareBytes int64
	// senders has the turns for large requests, and arriving is the sum of the connections' own.
	senders  *semaphore.Weighted
	arriving atomic.Int64
	// conns has each *conn by its id.
	conns  sync.Map
	lastID atomic.Int64
	// checkDue says that a check for stalls has been scheduled.
	checkDue atomic.Bool
	evicting sync.Mutex

	dropped prometheus.Counter
	logger  hclog.Logger
	logDrop rate.Sometimes
}

func newBackpressure(cfg Config) *backpressure {
	limit := cfg.Limits.Memory
	largest := request.MaxReplyBytes(limit.Bytes())
	b := &backpressure{
		limit: limit, writeTimeout: cfg.Limits.Idle, roomBytes: largest / 2, shareBytes: largest / 8,
		senders: semaphore.NewWeighted(maxSenders), logger: cfg.Logger,
	}
	b.room = semaphore.NewWeighted(b.roomBytes)
	b.logDrop.Interval = metering.LogPeriod
	b.dropped = prometheus.NewCounter(prometheus.CounterOpts{
		Name: "muster_connections_dropped_total", Help: "Connections that were closed for the memory that they held.",
	})
	cfg.Metrics.MustRegister(b.dropped,
		metering.Gauge("muster_memory_limit_bytes", "The value of --memory-limit.", limit.Bytes),
		metering.Gauge("muster_memory_used_bytes", "The heap and the stacks, as last measured.", limit.Used),
		metering.Flag("muster_memory_shedding", "Whether load is being shed, since memory is near its limit.",
			func() bool { return limit.At(memlimit.High) }))
	return b
}

// reservation is the room of one large reply.
type reservation struct{ share, room int64 }

// reserve waits for room to encode a reply. release may be called more than once.
func (c *conn) reserve(ctx context.Context, size int64) (release func(), err error) {
	b := c.memory
	// Reads are refused at two thirds of this, so it is the reply of a write, or passes through a proxy.
	if size > 3*b.roomBytes {
		b.drop(c, "a reply to it is too large")
		return nil, net.ErrClosed
	}
	if c.isHTTP {
		size *= 4 // it is copied as it is turned into JSON
	}
	// The largest replies go one at a time, and leave some room for others.
	r := &reservation{share: min(size, b.shareBytes), room: min(size, b.roomBytes-b.shareBytes)}
	c.other.Add(size)
	defer c.other.Add(-size)
	if b.limit.Allocated(size); b.limit.At(memlimit.Exhausted) {
		b.evict() // a proxy's replies share nothing, and can arrive faster than the periodic check
	}
	if err := c.acquire(ctx, c.share, r.share); err != nil {
		return nil, err
	}
	if err := c.acquire(ctx, b.room, r.room); err != nil {
		c.share.Release(r.share)
		return nil, err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.reserved[r] = struct{}{}
	if c.open.Err() != nil || ctx.Err() != nil {
		c.releaseLocked(r)
		return nil, cmp.Or(ctx.Err(), net.ErrClosed)
	}
	return func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.releaseLocked(r)
	}, nil
}

func (c *conn) acquire(ctx context.Context, from *semaphore.Weighted, weight int64) error {
	if from.TryAcquire(weight) {
		return nil
	}
	c.waiting.Add(1)
	defer c.waiting.Add(-1)
	c.memory.scheduleStallCheck()
	return from.Acquire(ctx, weight)
}

func (c *conn) releaseLocked(r *reservation) {
	if _, held := c.reserved[r]; held {
		delete(c.reserved, r)
		c.share.Release(r.share)
		c.memory.room.Release(r.room)
	}
}

func (c *conn) releaseAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for r := range c.reserved {
		c.releaseLocked(r)
	}
}

func (c *conn) reservedLocked() (bytes int64) {
	for r := range c.reserved {
		bytes += r.room
	}
	return bytes
}

// held estimates the memory that closing the connection would free.
func (c *conn) held() int64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.arriving.Load() + c.leaving.Load() + c.other.Load() + c.reservedLocked()
}

// ReplyBacklog returns nil unless large replies to a gRPC call's connection are waiting for room.
// Then it returns a function that waits behind them, until ctx ends. It is for work that makes a large reply.
func ReplyBacklog(ctx context.Context) (await func()) {
	c := connOf(ctx)
	if c == nil || (c.share.TryAcquire(0) && c.memory.room.TryAcquire(0)) {
		return nil
	}
	return func() {
		// The caller sees for itself that ctx has ended.
		_ = c.share.Acquire(ctx, 0)
		_ = c.memory.room.Acquire(ctx, 0)
	}
}

func (b *backpressure) scheduleStallCheck() {
	if b.checkDue.CompareAndSwap(false, true) {
		time.AfterFunc(checkInterval, b.dropStalled)
	}
}

// dropStalled spares a connection for as long as no reply waits for its room, and memory does not stay short.
func (b *backpressure) dropStalled() {
	// A timer jumps the run queue, in which the goroutines that encode and write may wait for seconds.
	runtime.Gosched()
	b.checkDue.Store(false)
	contended := !b.room.TryAcquire(0) || b.limit.Lasting(memlimit.High)
	for _, value := range b.conns.Range {
		c := value.(*conn)
		wanted := contended || c.waiting.Load() > 0
		if wanted {
			b.scheduleStallCheck()
		}
		if c.hasStalled(wanted) {
			b.drop(c, "it does not take its replies, and others need the memory")
		}
	}
}

// hasStalled counts checks and not time, so that the server's own delays are not held against a client.
func (c *conn) hasStalled(wanted bool) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	unsent := c.reservedLocked()
	if c.memory.limit.Lasting(memlimit.High) {
		unsent += c.leaving.Load() // small replies take no room, but enough of them keep others' calls refused
	}
	c.idleChecks++
	if written := c.written.Load(); !wanted || unsent < largeBytes || written-c.writtenBefore >= progressBytes {
		c.idleChecks, c.writtenBefore = 0, written
	}
	return c.idleChecks >= stallChecks
}

// reclaim takes memory back that refusing calls does not, until ctx ends.
func (b *backpressure) reclaim(ctx context.Context) {
	for wake.After(ctx, 100*time.Millisecond) {
		if b.limit.At(memlimit.Exhausted) || b.limit.For(memlimit.Critical) >= evictAfter {
			b.evict()
		}
		if b.limit.Lasting(memlimit.High) {
			b.scheduleStallCheck()
		}
	}
}

// evict closes the connections that hold the most, until the rest hold a sixteenth of the limit.
// If it is the store that fills the memory, they hold less than that already.
//
// It spares those that hold little, however many they are. Such a client would only
// connect again and be closed again, until its leases had expired.
func (b *backpressure) evict() {
	if !b.evicting.TryLock() {
		return
	}
	defer b.evicting.Unlock()
	held, total := map[*conn]int64{}, int64(0)
	for _, value := range b.conns.Range {
		c := value.(*conn)
		if bytes := c.held(); bytes > largeBytes {
			held[c] = bytes
			total += bytes
		}
	}
	for _, c := range slices.SortedFunc(maps.Keys(held), func(x, y *conn) int { return cmp.Compare(held[y], held[x]) }) {
		if total <= b.limit.Bytes()/16 {
			return
		}
		b.drop(c, "it holds the most memory")
		total -= held[c]
	}
}

func (b *backpressure) drop(c *conn, why string) {
	b.dropped.Inc()
	b.logDrop.Do(func() {
		b.logger.Warn("closing a connection to stay within the "+b.limit.String(),
			"reason", why, "remote", c.Conn.RemoteAddr())
	})
	_ = c.Close()
}
