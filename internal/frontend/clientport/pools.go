package clientport

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/time/rate"

	"github.com/muster/muster/internal/api/metering"
)

// kind is a sort of memory that is held for gRPC connections.
type kind int

const (
	// forCalls is the open calls, each with its headers and the request that it is serving.
	forCalls kind = iota
	// forArrivals is what has been received, and not yet decoded.
	forArrivals
	// forReplies is what awaits sending, apart from the ledger's large replies.
	forReplies
	kinds
)

const (
	// leewayBytes lets the largest request through, however low the limits are.
	leewayBytes         = maxMessageBytes + streamWindowBytes
	leastAllowanceBytes = 4 << 10
	// longestTurn keeps a trickle from holding the turn.
	longestTurn = 20 * time.Second
)

// pool is one kind of memory, over all connections. Past its limit it pushes
// back, and past its ceiling the connection that holds the most is closed.
type pool struct {
	limit, ceiling int64
	used           atomic.Int64
	excess         string
	logDrop        rate.Sometimes
}

func (p *pool) crowded() bool { return p.used.Load() > p.limit }
func (p *pool) overrun() bool { return p.used.Load() > p.ceiling }

// pools bounds in sum what gRPC bounds only for each call.
type pools struct {
	of [kinds]pool
	// turn is held by the one connection that receives more while arrivals are
	// crowded. If all had to wait, parts of requests could fill the pool for good.
	turn     chan struct{}
	paused   atomic.Int64
	lookDue  atomic.Bool
	conns    atomic.Int64
	refusal  string
	refused  prometheus.Counter
	dropped  prometheus.Counter
	logger   hclog.Logger
	logPause rate.Sometimes
	logCalls rate.Sometimes
	logReads rate.Sometimes
	// replyLookDue is lookDue for dropHoarders.
	replyLookDue atomic.Bool

	// mu comes before a connection's lock.
	mu   sync.Mutex
	open map[*meteredConn]struct{}
}

func newPools(cfg Config, dropped prometheus.Counter) *pools {
	calls, arrivals, replies := cfg.Limits.CallBytes, cfg.Limits.CallBytes/8, cfg.Limits.ReplyBytes
	p := &pools{
		of: [kinds]pool{
			forCalls:    {limit: calls, ceiling: calls + max(calls/8, leewayBytes), excess: "its calls take the most memory, and there are too many (--max-call-bytes)"},
			forArrivals: {limit: arrivals, ceiling: arrivals + max(arrivals, leewayBytes), excess: "it has sent the most that is not yet read, and there is too much (--max-call-bytes)"},
			forReplies:  {limit: replies / 2, ceiling: replies, excess: "it has the most replies queued, and there are too many (--max-reply-bytes)"},
		},
		turn: make(chan struct{}, 1), open: map[*meteredConn]struct{}{}, dropped: dropped, logger: cfg.Logger,
		refusal: fmt.Sprintf("muster: too many calls are open: they have reached the limit of %s (--max-call-bytes); try again later", humanize.IBytes(uint64(calls))),
		refused: prometheus.NewCounter(prometheus.CounterOpts{
			Name: "muster_calls_refused_total", Help: "gRPC calls that came over --max-call-bytes, and reads that were put off by --max-reply-bytes.",
		}),
	}
	for _, log := range []*rate.Sometimes{&p.logPause, &p.logCalls, &p.logReads, &p.of[forCalls].logDrop, &p.of[forArrivals].logDrop, &p.of[forReplies].logDrop} {
		log.Interval = metering.LogPeriod
	}
	cfg.Metrics.MustRegister(p.refused,
		metering.Gauge("muster_call_bytes", "Memory of the open gRPC calls.", p.of[forCalls].used.Load),
		metering.Gauge("muster_call_bytes_limit", "The value of --max-call-bytes.", func() int64 { return calls }),
		metering.Gauge("muster_arriving_bytes", "Requests that have been received, in part or whole, and not yet read.", p.of[forArrivals].used.Load),
		metering.Gauge("muster_connections_paused", "Connections that wait for their turn to send more.", p.paused.Load),
		metering.Gauge("muster_queued_reply_bytes", "Small replies, and those of Go clients, that await sending.", p.of[forReplies].used.Load))
	return p
}

// shed keeps each pool under its ceiling. The caller holds no connection's lock.
func (p *pools) shed() {
	for k := range kinds {
		if p.of[k].overrun() {
			p.dropLargest(k)
		}
	}
}

func (p *pools) dropLargest(k kind) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.of[k].overrun() && len(p.open) > 0 {
		var worst *meteredConn
		for c := range p.open {
			if worst == nil || c.held[k].Load() > worst.held[k].Load() {
				worst = c
			}
		}
		p.drop(worst, k, p.of[k].excess)
	}
}

// drop needs the lock. No connection below blocks in Close.
func (p *pools) drop(c *meteredConn, k kind, why string) {
	p.dropped.Inc()
	p.of[k].logDrop.Do(func() {
		p.logger.Warn("closing a connection: "+why, "remote", c.RemoteAddr(), "bytes", c.held[k].Load())
	})
	_ = c.Conn.Close()
	p.forget(c)
}

// forget needs the lock.
func (p *pools) forget(c *meteredConn) {
	delete(p.open, c)
	p.conns.Store(int64(len(p.open)))
	c.settle()
}

// admits spares the connections that hold less than an even share, so that a flood
// of calls shuts out only those who make it.
func (p *pools) admits(c *meteredConn) bool {
	if !p.of[forCalls].crowded() || c.held[forCalls].Load() <= max(p.evenShare(forCalls), 2*callBytes) {
		return true
	}
	p.refused.Inc()
	p.logCalls.Do(func() { p.logger.Warn("refusing calls", "reason", p.refusal, "remote", c.RemoteAddr()) })
	return false
}

// allowance is what a connection may have arriving without a turn.
func (p *pools) allowance() int64 { return max(p.evenShare(forArrivals)/2, leastAllowanceBytes) }

func (p *pools) evenShare(k kind) int64 { return p.of[k].limit / max(p.conns.Load(), 1) }

// awaitTurn reports whether it took the turn before c had reason to look again.
func (p *pools) awaitTurn(c *meteredConn) bool {
	p.paused.Add(1)
	defer p.paused.Add(-1)
	p.logPause.Do(func() {
		p.logger.Warn("large requests must take turns, since too many are arriving (--max-call-bytes)")
	})
	p.lookSoon()
	select {
	case p.turn <- struct{}{}:
		return true
	case <-c.eased:
		return false
	}
}

func (p *pools) lookSoon() {
	if p.lookDue.CompareAndSwap(false, true) {
		time.AfterFunc(stallTime, p.dropStalled)
	}
}

// dropStalled spares a connection for as long as no other waits for its room.
func (p *pools) dropStalled() {
	p.mu.Lock()
	defer p.mu.Unlock()
	contended := p.paused.Load() > 0
	for c := range p.open {
		if c.stalled(contended) {
			p.drop(c, forArrivals, "its requests do not get on, and others wait for the room (--max-call-bytes)")
		}
	}
	p.lookDue.Store(false)
	if contended || p.paused.Load() > 0 {
		p.lookSoon()
	}
}

// putOff notes a read of c's that found replies crowded.
func (p *pools) putOff(c *meteredConn) {
	p.refused.Inc()
	p.logReads.Do(func() {
		p.logger.Warn("putting off reads, since clients have yet to take many replies (--max-reply-bytes)", "remote", c.RemoteAddr())
	})
	if !c.hoards() && p.replyLookDue.CompareAndSwap(false, true) {
		time.AfterFunc(stallTime, p.dropHoarders)
	}
}

// dropHoarders keeps one connection that stays under the ceiling from having everyone's reads put off for good.
func (p *pools) dropHoarders() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for c := range p.open {
		if c.sitsOnReplies() {
			p.drop(c, forReplies, "it does not take its replies, and others' reads are put off (--max-reply-bytes)")
		}
	}
	p.replyLookDue.Store(false)
}
