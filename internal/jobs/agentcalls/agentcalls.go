// Package agentcalls has the calls that only an agent makes. job_call.proto and file_service.proto have their contract.
package agentcalls

import (
	"context"
	"sync"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// RegisterNode offers a node. With a new lease, the caller guarantees that no process of an earlier task is left on it.
func RegisterNode(
	ctx context.Context, c *client.Client, spec *pb.NodeSpec, lease client.LeaseID,
) (*pb.TaskAssignments, error) {
	response, err := c.Do(ctx, ops.RegisterNode(spec, int64(lease)))
	return response.GetJobs().GetAssignments(), err
}

// AwaitAssignments returns a node's tasks once their version is above afterVersion,
// or client.ErrFenced once the node is no longer under the lease.
func AwaitAssignments(
	ctx context.Context, c *client.Client, node string, lease client.LeaseID, afterVersion uint64,
) (*pb.TaskAssignments, error) {
	response, err := c.Do(ctx, ops.AwaitAssignments(node, int64(lease), afterVersion))
	return response.GetJobs().GetAssignments(), err
}

// ReportTask reports a task's status. It is safe to repeat.
func ReportTask(ctx context.Context, c *client.Client, report *pb.ReportTask) error {
	_, err := c.Do(ctx, ops.ReportTask(report))
	return err
}

// maxAnswers bounds the queries that ServeFiles works on at once.
const maxAnswers = 32

// ServeFiles answers queries about a node's files until ctx ends or the cluster refuses the agent.
func ServeFiles(
	ctx context.Context, c *client.Client, node string, answer func(*pb.FileQuery) (*pb.FileAnswer, error),
) error {
	// Nothing waits for an answer to finish, because one may be blocked on a disk.
	answering := make(chan struct{}, maxAnswers)
	return c.CallFiles(ctx, func(ctx context.Context, files musterrpc.FileServiceClient) error {
		stream, err := files.ServeFiles(ctx)
		if err != nil {
			return err
		}
		var sending sync.Mutex
		send := func(relayed *pb.RelayedAnswer) {
			sending.Lock()
			defer sending.Unlock()
			_ = stream.Send(relayed) // Recv reports a failure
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
				busy := pb.Errorf(pb.Code_CODE_BUSY,
					"node %s is already answering %d queries about its files", node, maxAnswers)
				send(&pb.RelayedAnswer{Id: relayed.GetId(), Error: busy})
			}
		}
	})
}
