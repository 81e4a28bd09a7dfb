package server

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/bubble"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
)

func enqueue(t *testing.T, q *proposalQueue, req *pb.Request) <-chan *pb.Reply {
	replies := make(chan *pb.Reply, 1)
	q.add(t.Context(), &logpb.Command{Body: &logpb.Command_Call{Call: &pb.Call{Request: req}}}, 0,
		func(reply *pb.Reply) { replies <- reply })
	return replies
}

func TestARenewalPassesAFullQueueOfWrites(t *testing.T) {
	q := newProposalQueue(nil, nil)
	large := put("k", make([]byte, request.MaxValueBytes))
	for range 32 {
		enqueue(t, q, large)
	}
	enqueue(t, q, ops.Renew(7))
	require.EqualValues(t, 7, q.take(func() {}).GetCommands()[0].GetCall().GetRequest().GetLeaseRenew().GetId())
}

func TestFailuresCountAsLackOfProgressOnlyWhileCallersKeepTrying(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		q := newProposalQueue(nil, nil)
		began := time.Now()
		for range 30 {
			enqueue(t, q, add("n"))
			q.take(func() {})
			q.failInFlight("refused")
			time.Sleep(consensus.StallTimeout / 10) // of the test's own clock
		}
		enqueue(t, q, add("n"))
		_, since := q.backlog()
		require.Equal(t, began, since)

		q.take(func() {})
		q.failInFlight("refused")
		time.Sleep(time.Hour)
		enqueue(t, q, add("n"))
		_, since = q.backlog()
		require.Zero(t, since)
	})
}
