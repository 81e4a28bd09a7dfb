package origin_test

import (
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/muster/muster/internal/testkit/otheruser"
	"github.com/muster/muster/internal/util/origin"
)

func listen(t *testing.T, address string) net.Listener {
	listener, err := net.Listen("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func accept(t *testing.T, listener net.Listener) net.Conn {
	conn, err := listener.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func TestEachLookupNamesTheUserOfAnOpenSocketAndOfNoOther(t *testing.T) {
	addresses := []string{"127.0.0.1:0"}
	if probe, err := net.Listen("tcp", "[::1]:0"); err == nil {
		addresses = append(addresses, "[::1]:0")
		require.NoError(t, probe.Close())
	}
	for _, address := range addresses {
		listener := listen(t, address)
		for i, find := range origin.Lookups {
			other := otheruser.Dial(t, listener.Addr().String())
			accepted := accept(t, listener)
			ends := origin.OfConn(accepted)
			uid, err := find(ends)
			require.NoError(t, err, "lookup %d at %s", i, address)
			assert.EqualValues(t, otheruser.UID, uid)

			// The kernel calls a closed socket root's.
			require.NoError(t, other.Close())
			_, err = accepted.Read(make([]byte, 1))
			require.ErrorIs(t, err, io.EOF)
			_, err = find(ends)
			require.Error(t, err)

			// A port at which this user listens is not the caller's socket.
			ends.Remote = listener.Addr().(*net.TCPAddr).AddrPort()
			_, err = find(ends)
			require.Error(t, err)
		}
	}
}

func TestAListenerLetsInItsOwnUserAlone(t *testing.T) {
	var causes []error
	listener := origin.WithoutOtherUsers(listen(t, "127.0.0.1:0"), func(conn net.Conn, cause error) {
		causes = append(causes, cause)
		_ = conn.Close()
	})
	other := otheruser.Dial(t, listener.Addr().String())
	own, err := net.Dial("tcp", listener.Addr().String())
	require.NoError(t, err)
	defer own.Close()

	assert.Equal(t, own.LocalAddr().String(), accept(t, listener).RemoteAddr().String())
	require.Len(t, causes, 1)
	require.ErrorContains(t, causes[0], "uid 65534")
	_, err = other.Read(make([]byte, 1))
	assert.ErrorIs(t, err, io.EOF)
}

func TestOtherHostsAndTheProcessItselfHaveNoUserToCheck(t *testing.T) {
	require.NoError(t, origin.CanCheckUsers())
	require.NoError(t, origin.Of(t.Context()).CheckUser())
	ends := origin.Ends{Local: netip.MustParseAddrPort("198.51.100.1:1"), Remote: netip.MustParseAddrPort("198.51.100.2:1")}
	require.NoError(t, ends.CheckUser())
	ends.Local = netip.MustParseAddrPort("127.0.0.1:1")
	assert.Error(t, ends.CheckUser(), "whoever reaches loopback is on this machine")
}

func TestACallerCannotClaimAnOrigin(t *testing.T) {
	headers := metadata.Pairs("muster-origin", "10.0.0.1:1 10.0.0.2:2")
	socket := &net.TCPAddr{IP: net.ParseIP("127.0.0.1"), Port: 7}
	ctx := peer.NewContext(metadata.NewIncomingContext(t.Context(), headers), &peer.Peer{Addr: socket, LocalAddr: socket})
	assert.Equal(t, "127.0.0.1:7", origin.Of(ctx).Remote.String())

	server := httptest.NewServer(origin.Handler(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		origin.Forward(r.Context(), headers)
		pipe := &net.UnixAddr{Net: "pipe"}
		ctx := peer.NewContext(metadata.NewIncomingContext(t.Context(), headers), &peer.Peer{Addr: pipe, LocalAddr: pipe})
		assert.Equal(t, r.RemoteAddr, origin.Of(ctx).Remote.String())
	})))
	defer server.Close()
	response, err := server.Client().Get(server.URL)
	require.NoError(t, err)
	require.NoError(t, response.Body.Close())
}

func TestOnlyASuccessOfTheSelfTestIsKept(t *testing.T) {
	withoutDescriptors := func(do func() error) error {
		var limit syscall.Rlimit
		require.NoError(t, syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit))
		require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Max: limit.Max}))
		defer func() { require.NoError(t, syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)) }()
		return do()
	}
	ends := origin.Ends{Local: netip.MustParseAddrPort("127.0.0.1:1"), Remote: netip.MustParseAddrPort("127.0.0.1:2")}
	listen(t, "127.0.0.1:0") // Go's poller needs descriptors of its own
	origin.Forget()
	require.ErrorContains(t, withoutDescriptors(origin.CanCheckUsers), "too many open files")
	require.NoError(t, origin.CanCheckUsers())
	require.NoError(t, withoutDescriptors(origin.CanCheckUsers))
	require.Error(t, withoutDescriptors(ends.CheckUser))
}
