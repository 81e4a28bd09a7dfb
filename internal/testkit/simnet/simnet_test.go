package simnet

import (
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/bubble"
)

// pair is one connection from host a to host b.
type pair struct {
	*Network
	a, b              *Process
	dialled, accepted net.Conn
}

func withPair(t *testing.T, test func(*testing.T, pair)) {
	bubble.Test(t, func(t *testing.T) {
		n := New(time.Millisecond)
		p := pair{Network: n, a: n.NewProcess("a"), b: n.NewProcess("b")}
		listener, err := p.b.Listen(n.Address("b", 1))
		require.NoError(t, err)
		p.dialled, err = p.a.Dial(t.Context(), "tcp", n.Address("b", 1))
		require.NoError(t, err)
		p.accepted, err = listener.Accept()
		require.NoError(t, err)
		test(t, p)
	})
}

func send(t *testing.T, conn net.Conn, texts ...string) {
	for _, text := range texts {
		_, err := io.WriteString(conn, text)
		require.NoError(t, err)
	}
}

// requireReceived reads for a second, or until the connection ends.
func requireReceived(t *testing.T, conn net.Conn, want string, end error) {
	t.Helper()
	require.NoError(t, conn.SetReadDeadline(time.Now().Add(time.Second)))
	got, err := io.ReadAll(conn)
	require.ErrorIs(t, err, end)
	require.Equal(t, want, string(got))
}

func TestAKilledProcessDeliversWhatItSentAndNothingMore(t *testing.T) {
	withPair(t, func(t *testing.T, p pair) {
		send(t, p.accepted, "a", "b", "c", "d")
		p.b.Kill()
		_, err := p.accepted.Write([]byte("e"))
		require.ErrorIs(t, err, net.ErrClosed)
		requireReceived(t, p.dialled, "abcd", nil)
		_, err = p.a.Dial(t.Context(), "tcp", p.Address("b", 1))
		require.ErrorIs(t, err, syscall.ECONNREFUSED)
	})
}

func TestOverlappingHoldsEndWithTheLastAndAffectOneDirection(t *testing.T) {
	withPair(t, func(t *testing.T, p pair) {
		first, second := p.Break(Fault{From: "a", HoldRequests: true}), p.Break(Fault{To: "b", HoldRequests: true})
		send(t, p.dialled, "request")
		send(t, p.accepted, "reply")
		requireReceived(t, p.dialled, "reply", os.ErrDeadlineExceeded)
		require.NoError(t, p.dialled.Close())
		first()
		requireReceived(t, p.accepted, "", os.ErrDeadlineExceeded)
		second()
		requireReceived(t, p.accepted, "request", nil)
	})
}

func TestAConnectionThatLostRepliesIsReset(t *testing.T) {
	withPair(t, func(t *testing.T, p pair) {
		repair := p.Break(Fault{DropReplies: true})
		send(t, p.dialled, "request")
		send(t, p.accepted, "lost")
		requireReceived(t, p.accepted, "request", os.ErrDeadlineExceeded)
		repair()
		send(t, p.accepted, "garbage")
		requireReceived(t, p.dialled, "", syscall.ECONNRESET)
	})
}
