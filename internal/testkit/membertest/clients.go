package membertest

import (
	"context"
	"math"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/muster/muster/client"
)

// Context ends with the test, or once it has taken so long that it must be stuck.
func Context(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), 4*Timeout)
	t.Cleanup(cancel)
	return ctx
}

// Connect returns a client that is closed when the test ends.
func Connect(t testing.TB, config client.Config) *client.Client {
	t.Helper()
	connected, err := client.New(config)
	require.NoError(t, err)
	t.Cleanup(func() { _ = connected.Close() }) // the test may have closed it
	return connected
}

// Dial returns a plain gRPC connection that takes replies of any size, and is
// closed when the test ends.
func Dial(t testing.TB, address string, options ...grpc.DialOption) *grpc.ClientConn {
	t.Helper()
	conn, err := grpc.NewClient(address, append(options, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithNoProxy(), grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)))...)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}
