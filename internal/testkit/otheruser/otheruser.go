// Package otheruser lets a test connect to its own servers as another user of the machine.
package otheruser

import (
	"context"
	"io"
	"net"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
)

// UID is nobody's.
const UID = 65534

// Dial returns a connection whose socket belongs to UID. It is closed when the test ends.
func Dial(t testing.TB, address string) net.Conn {
	t.Helper()
	needs.Root(t)
	conn, err := dial(t.Context(), address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// Relay returns an address through which any client reaches address as UID.
func Relay(t testing.TB, address string) string {
	t.Helper()
	needs.Root(t)
	listener, err := new(net.ListenConfig).Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	var relaying sync.WaitGroup
	t.Cleanup(func() {
		_ = listener.Close()
		relaying.Wait()
	})
	relaying.Go(func() {
		for {
			client, err := listener.Accept()
			if err != nil {
				return
			}
			relaying.Go(func() { relay(t.Context(), client, address) })
		}
	})
	return listener.Addr().String()
}

func relay(ctx context.Context, client net.Conn, address string) {
	defer client.Close()
	server, err := dial(ctx, address)
	if err != nil {
		return
	}
	defer server.Close()
	ctx, ended := context.WithCancel(ctx)
	defer ended()
	go func() { _, _ = io.Copy(server, client); ended() }()
	go func() { _, _ = io.Copy(client, server); ended() }()
	<-ctx.Done()
}
