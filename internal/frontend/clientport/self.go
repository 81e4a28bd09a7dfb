package clientport

import (
	"context"
	"math"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/test/bufconn"
)

const (
	pipeBytes = 256 << 10
	// pipeNetwork is what the addresses of the pipe, and of no socket, call their network.
	pipeNetwork = "bufconn"
)

// newPipe returns a listener in memory, and a client that connects to it when first used.
func newPipe() (net.Listener, *grpc.ClientConn) {
	pipe := bufconn.Listen(pipeBytes)
	conn, err := grpc.NewClient("passthrough:///self",
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return pipe.DialContext(ctx) }),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithUnaryInterceptor(nameCall), grpc.WithStreamInterceptor(nameStream),
		// Left to itself, gRPC would let 16 MiB gather for each HTTP client that reads slowly.
		grpc.WithStaticStreamWindowSize(largeBytes), grpc.WithStaticConnWindowSize(connectionWindowBytes),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
	)
	if err != nil {
		panic(err) // only the options above could be at fault
	}
	return pipe, conn
}
