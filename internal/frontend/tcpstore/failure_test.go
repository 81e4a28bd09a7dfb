package tcpstore

import (
	"context"
	"net"
	"os"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestEverythingStallsThroughAnOutage(t *testing.T) {
	cluster := membertest.Start(t, 1)
	p := serve(t, cluster.Client().WithPrefix("job"))
	waiter, rank := p.raw().send(opWait, 1, "/last"), p.raw().send(opBarrier, "/b", 3)
	p.waitBlocked(2)
	cluster.Stop(0)

	adder, reader := p.raw().send(opAdd, "/n", 1), p.raw().send(opGet, "/none")
	canceller := p.raw().send(opSet, "/k", "v", opWait, 1, "/k", opCancelWait).expect(cancelled)
	canceller.send(opBarrier, "/b", 3, opCancelWait).expect(cancelled).send(opGet, "/k")
	require.NoError(t, p.raw().send(opAppend, "/log", "1", opAppend, "/log", "2", opSet, "/last", "").Close())

	cluster.Restart(0)
	adder.expect(1)
	reader.expect("")
	canceller.expect("v")
	waiter.expect(ready).send(opGet, "/log").expect("12")
	waiter.send(opBarrier, "/b", 3).expect(ready)
	rank.expect(ready).send(opGet, "/b").expect("3")
	assert.Empty(t, p.log.String())
}

func TestNoReplyOvertakesAnUncommittedWrite(t *testing.T) {
	p := start(t)
	p.raw().send(opSet, "/there", "").inStep()
	asks := []struct{ request, reply []byte }{
		{wire(opPing, []byte("ping")), []byte("ping")},
		{wire(opCheck, 0), ready},
		{wire(opWait, 1, "/there"), ready},
		{wire(opGet, "/k"), wire("v")},
		{wire(opCompareSet, "/k", "stale", ""), wire("v")},
		{wire(opAdd, "/n", 0), wire(0)},
	}
	release := p.store.hold()
	var clients []raw
	for _, ask := range asks {
		clients = append(clients, p.raw().send(opSet, "/k", "v", ask.request))
	}
	p.eventually("the writes are held", func() bool { return len(p.store.seen()) == 1+len(asks) })
	for _, r := range clients {
		require.NoError(t, r.SetReadDeadline(time.Now().Add(30*time.Millisecond)))
		_, err := r.Read(make([]byte, 1))
		require.ErrorIs(t, err, os.ErrDeadlineExceeded)
		require.NoError(t, r.SetReadDeadline(time.Now().Add(membertest.Timeout)))
	}
	p.raw().send(opSet, "/k", "v", opWait, 0, opCancelWait).expect(cancelled)
	release()
	for i, r := range clients {
		r.expect(asks[i].reply)
	}
}

func TestPendingWritesAreBoundedAndKeepTheirOrder(t *testing.T) {
	p := start(t)
	r, release := p.raw(), p.store.hold()
	var want []byte
	for i := range maxPendingWrites + 100 {
		want = append(want, byte(i))
		r.send(opAppend, "/k", 1, want[i:])
	}
	p.eventually("the budget is full", func() bool { return p.unfinishedWrites.Load() == maxPendingWrites })
	p.raw() // a round trip, in which more could have been read
	assert.EqualValues(t, maxPendingWrites, p.unfinishedWrites.Load())
	release()
	r.send(opGet, "/k").expect(string(want))
}

func TestAFailedWriteClosesItsConnectionAndIsLogged(t *testing.T) {
	store := membertest.Start(t, 1).Client().WithPrefix("job")
	fenced := serve(t, store.WithFence(&pb.Token{Incarnation: 1, Serial: 1}))
	fenced.raw().send(opSet, "/late", "v").expectClosed()
	fenced.waitLog(`because a write failed`)
	assert.Regexp(t, `client=127.0.0.1:\d+ write="SET \\"/late\\"" error=.*round`, fenced.log.String())

	fenced.raw().send(opSet, "/late", "v", opPing, []byte("ping")).expectClosed()
	fenced.raw().send(opWait, 1, "/k").expectClosed()
	fenced.waitLog(`WAIT \"/k\": `)
	serve(t, store).raw().send(opGetNumKeys).expect(0)
}

func TestBadInputClosesOnlyItsOwnConnection(t *testing.T) {
	p := start(t)
	rank := p.raw().send(opBarrier, "/b", 2)

	require.NoError(t, p.connect().Close())
	p.connect().send([]byte("GET / HTTP/1.1\r\n\r\n")).expectClosed()
	p.waitLog(`it began with \"GET /\", so it is not a TCPStore client of PyTorch 2.3 or later`)
	p.raw().send(opSet, "/kept", "v", opSet, "/k", 1<<60).expectClosed()
	p.waitLog("over the limit of 8388608")
	require.NoError(t, p.raw().send(opMultiSet, 2, "/half", "v", "/k").Close())
	p.waitLog("unexpected EOF")

	p.raw().send(opBarrier, "/b", 2).expect(ready)
	rank.expect(ready).send(opWait, 1, "/kept").expect(ready).send(opListKeys).expect(2, "/b", "/kept")
	assert.Equal(t, 3, strings.Count(p.log.String(), "\n"), "a bare connect is not worth a line")
}

// hurriedListener gives connections whose deadlines come a thousand times sooner.
type hurriedListener struct{ net.Listener }

type hurriedConn struct{ net.Conn }

func (l hurriedListener) Accept() (net.Conn, error) {
	socket, err := l.Listener.Accept()
	return hurriedConn{socket}, err
}

func (c hurriedConn) SetReadDeadline(at time.Time) error {
	return c.Conn.SetReadDeadline(time.Now().Add(time.Until(at) / 1000))
}

func TestASilentConnectionIsDropped(t *testing.T) {
	p := serveOn(t, hurriedListener{listen(t)}, nil)
	p.connect().expectClosed()
	p.waitLog("it sent no VALIDATE within 30s")
}

type starvedListener struct {
	net.Listener
	refusals atomic.Int32
}

func (l *starvedListener) Accept() (net.Conn, error) {
	if l.refusals.Add(1) <= 3 {
		return nil, &net.OpError{Op: "accept", Err: os.NewSyscallError("accept", syscall.EMFILE)}
	}
	return l.Listener.Accept()
}

func TestAcceptOutlastsAShortageOfFiles(t *testing.T) {
	p := serveOn(t, &starvedListener{Listener: listen(t)}, nil)
	p.raw()
	assert.Equal(t, 1, strings.Count(p.log.String(), "raise the open-file limit (ulimit -n"))
}

func TestShutdownFinishesWhatWasSent(t *testing.T) {
	p := start(t)
	idle, waiter := p.raw(), p.raw().send(opWait, 1, "/never")
	writer, release := p.raw(), p.store.hold()
	// Some of these are still in the socket when Shutdown begins.
	const writes = maxPendingWrites + 200
	for range writes {
		writer.send(opAppend, "/k", "x")
	}
	require.NoError(t, writer.Close())

	done := make(chan error, 1)
	go func() { done <- p.Shutdown(t.Context()) }()
	idle.expectClosed()
	waiter.expectClosed()
	require.Empty(t, done)
	release()
	require.NoError(t, <-done)
	assert.Len(t, p.value("/k"), writes)
	assert.Empty(t, p.log.String())
}

func TestShutdownReportsAbandonedWrites(t *testing.T) {
	cluster := membertest.Start(t, 1)
	p := serve(t, cluster.Client())
	cluster.Stop(0)
	p.raw().send(opSet, "/a", "", opSet, "/b", "")
	p.eventually("both writes are read", func() bool { return p.unfinishedWrites.Load() == 2 })
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	require.ErrorContains(t, p.Shutdown(ctx), "yet to confirm 2 of the TCPStore clients' writes")
}
