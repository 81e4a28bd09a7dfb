package link

import (
	"context"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/security/certs"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// laggard takes a second over a call, and reports trouble meanwhile.
type laggard struct {
	musterrpc.UnimplementedStreamServiceServer
}

func (laggard) Calls(stream musterrpc.StreamService_CallsServer) error {
	var pending *pb.Call
	var due time.Time
	for {
		batch, err := stream.Recv()
		if err != nil {
			return err
		}
		for _, call := range batch.GetCalls() {
			pending, due = call, time.Now().Add(time.Second)
		}
		reply := &pb.ReplyBatch{Health: &pb.Health{}}
		if time.Now().Before(due) {
			reply.Health.Trouble = "no answers through the leader"
		} else if pending != nil {
			reply.Replies, pending = []*pb.Reply{{Id: pending.GetId(), Response: &pb.Response{}}}, nil
		}
		if err := stream.Send(reply); err != nil {
			return err
		}
	}
}

func TestCallThatIsSlowOnEveryMemberIsAnswered(t *testing.T) {
	t.Parallel()
	var endpoints []string
	for range 2 {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		server := grpc.NewServer()
		musterrpc.RegisterStreamServiceServer(server, laggard{})
		go func() { _ = server.Serve(listener) }()
		t.Cleanup(server.Stop)
		endpoints = append(endpoints, listener.Addr().String())
	}
	l, err := New(endpoints, true, certs.ClientOptions{}, nil)
	require.NoError(t, err)
	defer l.Close()

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	_, err = session.Repeat(ctx, l, ops.Batch(ops.Count()))
	require.NoError(t, err)
}
