package clientport

import (
	"cmp"
	"errors"
	"io"
	"net"
	"net/http"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/api/metering"
)

// Limits bound what a Port's callers can make it hold. Zero stands for the default.
type Limits struct {
	// Connections is lowered to what the open-file limit allows.
	Connections int
	// Streams bounds the gRPC calls under way on one connection. Its client holds back the rest.
	Streams int
	// BodyBytes bounds the HTTP bodies of all requests under way, beyond freeBodyBytes of each.
	BodyBytes int64
	// CallBytes bounds the open gRPC calls. An eighth as much is for requests as they arrive.
	CallBytes int64
	// ReplyBytes bounds each of three: the large replies that are being sent, those that wait to be, and all others.
	ReplyBytes int64
	// Idle ends a gRPC connection that has no call, and an HTTP one that takes none of its answer.
	Idle time.Duration
}

// DefaultLimits lets each of 100,000 ranks have a connection, or all of them share one, and five calls.
var DefaultLimits = Limits{Connections: 1 << 17, Streams: 1 << 17, BodyBytes: 256 << 20, CallBytes: 8 << 30, ReplyBytes: 1 << 30, Idle: 10 * time.Minute}

func (l Limits) withDefaults() Limits {
	d := DefaultLimits
	return Limits{
		Connections: cmp.Or(l.Connections, d.Connections), Streams: cmp.Or(l.Streams, d.Streams), CallBytes: cmp.Or(l.CallBytes, d.CallBytes),
		BodyBytes: cmp.Or(l.BodyBytes, d.BodyBytes), ReplyBytes: cmp.Or(l.ReplyBytes, d.ReplyBytes), Idle: cmp.Or(l.Idle, d.Idle),
	}
}

// freeBodyBytes keeps large uploads from shutting out renewals and other small calls.
const freeBodyBytes = 16 << 10

var errBodies = errors.New("muster: too many large HTTP requests are under way; try again later")

// boundBodies charges for a body as it arrives, since a length that is only
// announced would let a few idle callers take the whole budget.
func boundBodies(next http.Handler, mostBytes int64) http.Handler {
	budget := metering.NewBudget(mostBytes)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch used := budget.Used(); {
		case r.ContentLength >= 0 && r.ContentLength <= freeBodyBytes:
		case used > 0 && used+r.ContentLength-freeBodyBytes > mostBytes && r.ContentLength > 0:
			tooManyRequests(w, errBodies.Error())
			return
		default:
			body := &chargedBody{ReadCloser: r.Body, budget: budget}
			defer func() { budget.Return(body.taken.Load()) }()
			r = r.WithContext(r.Context()) // a copy, since the server goes on using its own
			r.Body = body
		}
		next.ServeHTTP(w, r)
	})
}

type chargedBody struct {
	io.ReadCloser
	budget *metering.Budget
	read   int64
	taken  atomic.Int64
}

func (b *chargedBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	b.read += int64(n)
	if owed := b.read - freeBodyBytes - b.taken.Load(); owed > 0 {
		if !b.budget.Take(owed) {
			return 0, errBodies
		}
		b.taken.Add(owed)
	}
	return n, err
}

// impatientListener's connections fail a write that makes no progress. The HTTP
// server's own timeout covers a whole answer, which would end every watch.
type impatientListener struct {
	net.Listener
	patience time.Duration
}

func (l impatientListener) Accept() (net.Conn, error) {
	conn, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return impatientConn{conn, l.patience}, nil
}

type impatientConn struct {
	net.Conn
	patience time.Duration
}

func (c impatientConn) Write(p []byte) (written int, err error) {
	const stepBytes = 256 << 10
	for written < len(p) && err == nil {
		_ = c.SetWriteDeadline(time.Now().Add(c.patience)) // a closed connection fails the write too
		var n int
		n, err = c.Conn.Write(p[written:min(written+stepBytes, len(p))])
		written += n
	}
	return written, err
}
