package clientport

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"
	"google.golang.org/grpc/peer"

	"github.com/muster/muster/internal/api/metering"
)

const (
	// largeBytes is the size from which a reply is counted. gRPC lets every call queue as much.
	largeBytes = 64 << 10
	// One connection gets, and one reply counts as, at most one of so many shares.
	shares = 4
	// A connection has stalled if it takes less than largeBytes in stallTime.
	stallTime = 2 * time.Second
)

// ledger bounds the large replies that a port's clients have yet to take. A few
// bytes ask for one, and gRPC bounds its buffers only for each call.
//
// A reply waits for room before it is encoded, since until then it shares its
// values with the store. None is refused, for its call may have been a write:
// what gives is a connection, whose loss every client knows to be ambiguous.
type ledger struct {
	// most bounds the encoded replies, and apart from them the backlog.
	most    int64
	room    *semaphore.Weighted
	dropped prometheus.Counter
	logger  hclog.Logger
	logDrop rate.Sometimes

	mu               sync.Mutex
	debtors          map[*account]struct{}
	encoded, backlog int64
	lookDue          bool
}

func newLedger(cfg Config) *ledger {
	most := max(cfg.Limits.ReplyBytes, shares)
	l := &ledger{most: most, room: semaphore.NewWeighted(most), logger: cfg.Logger, debtors: map[*account]struct{}{}}
	l.logDrop.Interval = metering.LogPeriod
	l.dropped = prometheus.NewCounter(prometheus.CounterOpts{
		Name: "muster_connections_dropped_total", Help: "Connections that were closed for what they made the server hold.",
	})
	cfg.Metrics.MustRegister(l.dropped, metering.Gauge("muster_unsent_reply_bytes", "Large replies that clients have yet to take.", func() int64 {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.encoded + l.backlog
	}))
	return l
}

// account is a connection, and what is held for it.
type account struct {
	net.Conn
	ledger  *ledger
	share   *semaphore.Weighted
	written atomic.Int64
	// userChecked says that checkUser has passed this connection.
	userChecked atomic.Bool

	// The ledger's lock guards the rest.
	encoded, backlog int64
	waiting          int
	closed           bool
	// target is what written must reach by the next look. It is zero until a look, and once a reply has gone.
	target int64
}

func (a *account) Write(p []byte) (int, error) {
	n, err := a.Conn.Write(p)
	a.written.Add(int64(n))
	return n, err
}

// Close settles the account, since gRPC drops a closed connection's buffers without a word.
func (a *account) Close() error {
	a.ledger.mu.Lock()
	a.settle()
	a.ledger.mu.Unlock()
	return a.Conn.Close()
}

// RemoteAddr leads from a gRPC handler back to the account.
func (a *account) RemoteAddr() net.Addr { return accountAddr{a.Conn.RemoteAddr(), a} }

type accountAddr struct {
	net.Addr
	account *account
}

// accountOf is nil for a call that came by no socket of a Port.
func accountOf(ctx context.Context) *account {
	if caller, ok := peer.FromContext(ctx); ok {
		addr, _ := caller.Addr.(accountAddr)
		return addr.account
	}
	return nil
}

// AwaitRoom returns once the replies that are now waiting for room on the port
// of a gRPC call have it, or ctx has ended. It is for work that makes a large reply.
func AwaitRoom(ctx context.Context) {
	if a := accountOf(ctx); a != nil {
		_ = a.ledger.room.Acquire(ctx, 0) // the caller sees for itself that ctx has ended
	}
}

// book needs the ledger's lock.
func (a *account) book(encoded, backlog int64) {
	if a.closed {
		return
	}
	l := a.ledger
	a.encoded, l.encoded = a.encoded+encoded, l.encoded+encoded
	a.backlog, l.backlog = a.backlog+backlog, l.backlog+backlog
	if encoded < 0 {
		a.share.Release(-encoded)
		l.room.Release(-encoded)
		a.target = 0
	}
	if a.encoded+a.backlog > 0 {
		l.debtors[a] = struct{}{}
	} else {
		delete(l.debtors, a)
	}
}

// settle needs the ledger's lock.
func (a *account) settle() {
	a.book(-a.encoded, -a.backlog)
	a.closed = true
}

func (a *account) unbook(encoded, backlog int64) {
	a.ledger.mu.Lock()
	defer a.ledger.mu.Unlock()
	a.book(-encoded, -backlog)
}

func (l *ledger) weight(size int) int64 { return min(int64(size), l.most/shares) }

// admit waits for room to encode a reply. release may be called more than once.
func (a *account) admit(ctx context.Context, size int) (release func(), err error) {
	l := a.ledger
	weight := l.weight(size)
	if err := a.acquire(ctx, a.share, weight); err != nil {
		return nil, err
	}
	if err := a.acquire(ctx, l.room, weight); err != nil {
		a.share.Release(weight)
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if a.closed {
		a.share.Release(weight)
		l.room.Release(weight)
		return nil, net.ErrClosed
	}
	a.book(weight, 0)
	return sync.OnceFunc(func() { a.unbook(weight, 0) }), nil
}

func (a *account) acquire(ctx context.Context, from *semaphore.Weighted, weight int64) error {
	if from.TryAcquire(weight) {
		return nil
	}
	l, owed := a.ledger, weight
	l.mu.Lock()
	// A connection's first is free, or one value for ten thousand clients would pass for ten thousand values.
	if a.waiting++; a.waiting == 1 {
		owed = 0
	}
	a.owe(owed)
	l.lookSoon()
	l.mu.Unlock()

	err := from.Acquire(ctx, weight)
	l.mu.Lock()
	defer l.mu.Unlock()
	a.waiting--
	a.book(0, -owed)
	return err
}

// owe adds to the backlog, and keeps that in bounds. It needs the ledger's lock.
func (a *account) owe(weight int64) {
	l := a.ledger
	for a.book(0, weight); l.backlog > l.most; {
		worst := a
		for other := range l.debtors {
			if other.backlog > worst.backlog {
				worst = other
			}
		}
		worst.drop("it has the most replies waiting, and there are too many")
	}
}

// drop needs the ledger's lock. No connection below blocks in Close.
func (a *account) drop(why string) {
	l, held := a.ledger, a.encoded+a.backlog
	l.dropped.Inc()
	l.logDrop.Do(func() {
		l.logger.Warn("closing a connection: "+why+" (--max-reply-bytes)", "remote", a.Conn.RemoteAddr(), "bytes", held)
	})
	a.settle()
	_ = a.Conn.Close()
}

// lookSoon needs the lock.
func (l *ledger) lookSoon() {
	if !l.lookDue {
		l.lookDue = true
		time.AfterFunc(stallTime, l.dropStalled)
	}
}

// dropStalled spares a connection for as long as no reply waits for its room.
func (l *ledger) dropStalled() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lookDue = false
	contended := !l.room.TryAcquire(0)
	for a := range l.debtors {
		switch written := a.written.Load(); {
		case a.encoded == 0 || (!contended && a.waiting == 0):
			a.target = 0
		case written < a.target:
			a.drop("it does not take its replies, and others wait for the room")
		default:
			a.target = written + largeBytes
			l.lookSoon()
		}
	}
	if contended {
		l.lookSoon()
	}
}

// accountedListener gives each connection an account.
type accountedListener struct {
	net.Listener
	ledger *ledger
	// eager is for HTTP, whose answers are encoded by the time that they are seen.
	eager bool
}

func (l accountedListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	a := &account{Conn: conn, ledger: l.ledger, share: semaphore.NewWeighted(l.ledger.most / shares)}
	if l.eager {
		return eagerAccount{a}, nil
	}
	return a, nil
}

// eagerAccount counts a large write as backlog for as long as it takes.
type eagerAccount struct{ *account }

func (a eagerAccount) Write(p []byte) (int, error) {
	if len(p) >= largeBytes {
		weight := a.ledger.weight(len(p))
		a.ledger.mu.Lock()
		a.owe(weight)
		a.ledger.mu.Unlock()
		defer a.unbook(0, weight)
	}
	return a.Conn.Write(p)
}
