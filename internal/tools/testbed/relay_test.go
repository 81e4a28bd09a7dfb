package testbed

import (
	"context"
	"io"
	"net"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/util/ports"
)

// bench is a relay whose dialers introduce themselves with one byte.
type bench struct {
	*relay
	t      *testing.T
	member net.Listener
}

func newBench(t *testing.T) *bench {
	member, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	t.Cleanup(func() { _ = member.Close() })
	r, err := startRelay(
		func(ctx context.Context) (net.Conn, error) { return dialTCP(ctx, member.Addr().String()) },
		func(conn io.Reader) (uint64, error) {
			var id [1]byte
			_, err := io.ReadFull(conn, id[:])
			return uint64(id[0]), err
		})
	require.NoError(t, err)
	t.Cleanup(r.close)
	return &bench{r, t, member}
}

func (b *bench) call(dialer string) end {
	conn, err := net.Dial("tcp", b.addr())
	require.NoError(b.t, err)
	caller := newEnd(b.t, conn)
	caller.send(dialer)
	return caller
}

func (b *bench) connect(dialer string) (caller, member end) {
	caller = b.call(dialer)
	conn, err := b.member.Accept()
	require.NoError(b.t, err)
	member = newEnd(b.t, conn)
	member.expect(dialer)
	return caller, member
}

// end is one end of a connection.
type end struct {
	net.Conn
	t *testing.T
}

func newEnd(t *testing.T, conn net.Conn) end {
	t.Cleanup(func() { _ = conn.Close() })
	return end{conn, t}
}

func (e end) send(text string) {
	_, err := io.WriteString(e, text)
	require.NoError(e.t, err)
}

func (e end) read(n int, limit time.Duration) (string, error) {
	require.NoError(e.t, e.SetReadDeadline(time.Now().Add(limit)))
	text := make([]byte, n)
	n, err := io.ReadFull(e, text)
	return string(text[:n]), err
}

func (e end) expect(want string) {
	e.t.Helper()
	got, err := e.read(len(want), time.Minute)
	require.NoError(e.t, err)
	require.Equal(e.t, want, got)
}

func (e end) expectSilence() {
	e.t.Helper()
	_, err := e.read(1, 100*time.Millisecond)
	require.ErrorIs(e.t, err, os.ErrDeadlineExceeded)
}

func (e end) expectClose() {
	e.t.Helper()
	_, err := e.read(1, time.Minute)
	require.Error(e.t, err)
	require.NotErrorIs(e.t, err, os.ErrDeadlineExceeded)
}

func TestRefuseAffectsOneDialerOnly(t *testing.T) {
	b := newBench(t)
	refused, refusedAtMember := b.connect("a")
	spared, sparedAtMember := b.connect("b")

	b.link('a').Refuse()
	refused.expectClose()
	refusedAtMember.expectClose()
	b.call("a").expectClose()
	spared.send("still here")
	sparedAtMember.expect("still here")

	b.heal()
	b.connect("a")
}

func TestBlackHoleHidesBytesAndClosesUntilHealed(t *testing.T) {
	b := newBench(t)
	caller, member := b.connect("a")
	b.link('a').BlackHole()
	caller.send("request")
	member.expectSilence()
	member.send("reply")
	require.NoError(t, member.Close())
	caller.expectSilence()

	b.heal()
	caller.expect("reply")
	caller.expectClose()
}

func TestHeldRepliesArriveInOrderOnRelease(t *testing.T) {
	b := newBench(t)
	caller, member := b.connect("a")
	b.link('a').HoldReplies()
	for _, text := range []string{"one", "two"} {
		caller.send(text)
		member.expect(text)
		member.send(text)
	}
	caller.expectSilence()
	require.Eventually(t, b.link('a').HasReplies, time.Minute, time.Millisecond)

	b.link('a').HoldRequests()
	b.link('a').ReleaseReplies()
	caller.expect("onetwo")
	caller.send("three")
	member.expectSilence()
}

func TestDroppedRepliesNeverArrive(t *testing.T) {
	b := newBench(t)
	caller, member := b.connect("a")
	link := b.link('a')
	link.DropReplies()
	caller.send("request")
	member.expect("request")
	member.send("reply")
	require.Eventually(t, func() bool {
		link.mu.Lock()
		defer link.mu.Unlock()
		for conn := range link.conns {
			return conn.damaged
		}
		return false
	}, time.Minute, time.Millisecond)
	caller.expectSilence()

	b.heal()
	caller.expectClose()
}

func TestDelayHoldsBytesForItsLength(t *testing.T) {
	b := newBench(t)
	caller, member := b.connect("a")
	b.link('a').Delay(time.Hour)
	caller.send("slow")
	member.expectSilence()
	b.link('a').Delay(time.Millisecond)
	member.expect("slow")
}

func TestReservedPortsAreDistinctAndFree(t *testing.T) {
	seen := map[string]bool{}
	for range 300 {
		port, err := ports.Reserve()
		require.NoError(t, err)
		t.Cleanup(port.Release)
		assert.False(t, seen[port.Addr], port.Addr)
		seen[port.Addr] = true
		listener, err := net.Listen("tcp", port.Addr)
		require.NoError(t, err)
		require.NoError(t, listener.Close())
	}
}
