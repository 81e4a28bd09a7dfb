// Package session is the sender's half of exactly-once writes: it numbers writes and resends them until each has a
// final reply. The client uses it for its own writes, and a member uses it for callers that have no session.
package session

import (
	"context"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const maxPause = 100 * time.Millisecond

// Link carries calls to the cluster.
type Link interface {
	// Send queues a call behind earlier ones, except that renewals may overtake. It neither blocks nor calls reply
	// synchronously. Each call gets one final reply. If the link fails, that reply is CODE_RETRY, with OutcomeUnknown
	// if the call may have reached the cluster. Once ctx has ended, the link may reject the call in the same way.
	Send(ctx context.Context, call *pb.Call, reply func(*pb.Reply))
	// Trouble is why calls are not being answered, or nil.
	Trouble() *pb.Error
}

// Retry is the reply of a link that could not get a call answered.
func Retry(outcomeUnknown bool, reason string) *pb.Reply {
	return &pb.Reply{Error: &pb.Error{Code: pb.Code_CODE_RETRY, Message: reason, OutcomeUnknown: outcomeUnknown}}
}

// IsRenewal reports whether a call is a lease renewal without a sequence number, which may be reordered.
func IsRenewal(call *pb.Call) bool {
	return call.GetSequence() == 0 && call.GetRequest().GetLeaseRenew() != nil
}

func retryable(reply *pb.Reply) bool {
	code := reply.GetError().GetCode()
	return code == pb.Code_CODE_RETRY || code == pb.Code_CODE_BUSY
}

// Repeat sends an idempotent request until it is answered or ctx ends. A wait resumes from the revision at which it
// first parked.
func Repeat(ctx context.Context, link Link, req *pb.Request) (*pb.Response, error) {
	for failures := 0; ctx.Err() == nil; {
		// Use a new channel for each attempt, since a failed link can deliver an interim reply after the final one.
		replies := make(chan *pb.Reply, 2)
		link.Send(ctx, &pb.Call{Request: req}, func(reply *pb.Reply) { replies <- reply })
		reply := receive(ctx, replies)
		if revision := reply.GetParkedRevision(); revision > 0 {
			req = resumed(req, revision)
			failures = 0
			reply = receive(ctx, replies)
		}
		if reply != nil && !retryable(reply) {
			return backend.Result(reply)
		}
		failures++
		wake.After(ctx, wake.Backoff(failures, maxPause))
	}
	return nil, backend.Interrupted(ctx, link.Trouble(), false)
}

func receive(ctx context.Context, replies <-chan *pb.Reply) *pb.Reply {
	select {
	case reply := <-replies:
		return reply
	case <-ctx.Done():
		return nil
	}
}

func resumed(req *pb.Request, revision int64) *pb.Request {
	wait := req.GetWait()
	req = backend.Envelope(req)
	req.Body = &pb.Request_Wait{Wait: &pb.Wait{
		Keys: wait.GetKeys(), ReturnValues: wait.GetReturnValues(), Queues: wait.GetQueues(),
		AtLeast: wait.AtLeast, Waiter: wait.GetWaiter(), SinceRevision: revision,
	}}
	return req
}
