package testbed

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/muster/muster/internal/api/backend"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// Probe sends reads to one member, bypassing its relay. Unlike a client it never
// retries or moves on, so an answer is that member's own.
type Probe struct {
	conn   *grpc.ClientConn
	stream grpc.BidiStreamingClient[pb.CallBatch, pb.ReplyBatch]
	lastID uint64
}

func (m *Member) channel() (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+m.ListenAddr,
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) { return m.dial(ctx) }))
}

// Probe connects to the member. ctx covers all that the probe does.
func (m *Member) Probe(ctx context.Context) (*Probe, error) {
	conn, err := m.channel()
	if err != nil {
		return nil, err
	}
	stream, err := musterrpc.NewStreamServiceClient(conn).Calls(ctx)
	if err != nil {
		_ = conn.Close()
		return nil, err
	}
	return &Probe{conn: conn, stream: stream}, nil
}

// Send sends a read, even to a paused member, without waiting for the answer.
func (p *Probe) Send(read *pb.Request) error {
	p.lastID++
	return p.stream.Send(&pb.CallBatch{Calls: []*pb.Call{{Id: p.lastID, Request: read}}})
}

// Recv waits for the answer to the latest Send.
func (p *Probe) Recv() (*pb.Response, error) {
	for {
		batch, err := p.stream.Recv()
		if err != nil {
			return nil, err
		}
		for _, reply := range batch.GetReplies() {
			if reply.GetId() == p.lastID && reply.GetParkedRevision() == 0 {
				return backend.Result(reply)
			}
		}
	}
}

// Close closes the connection.
func (p *Probe) Close() { _ = p.conn.Close() }

// Ask sends one read to the member through a new Probe.
func (m *Member) Ask(ctx context.Context, read *pb.Request) (*pb.Response, error) {
	probe, err := m.Probe(ctx)
	if err != nil {
		return nil, err
	}
	defer probe.Close()
	if err := probe.Send(read); err != nil {
		return nil, err
	}
	return probe.Recv()
}
