package clustertest

import (
	"context"
	"sync/atomic"
	"testing"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/tools/chaos/check"
	pb "github.com/muster/muster/proto/muster/v1"
)

// unfailing fails the test if a call goes unanswered. Workloads give up on some
// calls on purpose, so all but waits get the test's own testTimeout instead.
type unfailing struct {
	*client.Client
	t     *testing.T
	calls *atomic.Int64
}

func (u unfailing) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	waits := req.GetWait() != nil || req.GetRendezvousQuery() != nil || req.GetRendezvousCommand().GetArrive() != nil
	if !waits {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(u.t.Context(), testTimeout)
		defer cancel()
	}
	response, err := u.Client.Do(ctx, req)
	gaveUp := waits && ctx.Err() != nil
	if o := (check.Operation{Request: req, Response: response, Err: err}); o.Outcome() != check.Answered && !gaveUp {
		u.t.Errorf("a call failed: %v", err)
	}
	u.calls.Add(1)
	return response, err
}
