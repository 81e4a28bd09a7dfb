package client

import (
	"context"
	"sync"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// RegisterNode is for agents. With a new lease, the caller vouches that no
// process of an earlier task is left on the node.
func (c *Client) RegisterNode(ctx context.Context, spec *pb.NodeSpec, lease LeaseID) (*pb.TaskAssignments, error) {
	result, err := c.schedule(ctx, ops.RegisterNode(spec, int64(lease)))
	return result.GetAssignments(), err
}

// AwaitAssignments is for agents. It returns a node's tasks once their version is
// above afterVersion, or ErrFenced once the node is no longer under the lease.
func (c *Client) AwaitAssignments(ctx context.Context, node string, lease LeaseID, afterVersion uint64) (*pb.TaskAssignments, error) {
	result, err := c.schedule(ctx, ops.AwaitAssignments(node, int64(lease), afterVersion))
	return result.GetAssignments(), err
}

// ReportTask is for agents, and is safe to repeat.
func (c *Client) ReportTask(ctx context.Context, report *pb.ReportTask) error {
	_, err := c.schedule(ctx, ops.ReportTask(report))
	return err
}

// maxAnswers bounds the queries that ServeFiles works on at once.
const maxAnswers = 32

// ServeFiles is for agents. It answers the queries about a node's files, through
// whichever member is in use, until ctx ends or the cluster refuses it.
func (c *Client) ServeFiles(ctx context.Context, node string, answer func(*pb.FileQuery) (*pb.FileAnswer, error)) error {
	// Answers are not waited for: one may be stuck on a disk.
	answering := make(chan struct{}, maxAnswers)
	return c.link.Transfer(c.withIdentity(ctx), func(ctx context.Context, files musterrpc.FileServiceClient) error {
		stream, err := files.ServeFiles(ctx)
		if err != nil {
			return err
		}
		var sending sync.Mutex
		send := func(relayed *pb.RelayedAnswer) {
			sending.Lock()
			defer sending.Unlock()
			_ = stream.Send(relayed) // a failure shows in Recv
		}
		send(&pb.RelayedAnswer{Node: node})
		for {
			relayed, err := stream.Recv()
			if err != nil {
				return err
			}
			select {
			case answering <- struct{}{}:
				go func() {
					result, err := answer(relayed.GetQuery())
					send(&pb.RelayedAnswer{Id: relayed.GetId(), Answer: result, Error: backend.Sendable(err)})
					<-answering
				}()
			default:
				busy := pb.Errorf(pb.Code_CODE_BUSY, "node %s is answering %d queries about its files already", node, maxAnswers)
				send(&pb.RelayedAnswer{Id: relayed.GetId(), Error: busy})
			}
		}
	})
}
