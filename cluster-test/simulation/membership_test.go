package simulation

import (
	"context"
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/chaos/workload"
	"github.com/muster/muster/internal/tools/testbed/torchclient"
	pb "github.com/muster/muster/proto/muster/v1"
)

// unfailing fails the test if a call goes unanswered. Workloads give up on some
// calls on purpose, so all but waits get the test's own timeout instead.
type unfailing struct {
	*client.Client
	t *testing.T
}

func (u unfailing) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	waits := req.GetWait() != nil || req.GetRendezvousQuery() != nil || req.GetRendezvousCommand().GetArrive() != nil
	if !waits {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(u.t.Context(), simcluster.Timeout)
		defer cancel()
	}
	response, err := u.Client.Do(ctx, req)
	gaveUp := waits && ctx.Err() != nil
	if o := (check.Operation{Request: req, Response: response, Err: err}); o.Outcome() != check.Answered && !gaveUp {
		u.t.Errorf("a call failed: %v", err)
	}
	return response, err
}

// underLoad runs every workload through Go clients of the first three members, while
// operate does its work and calls progress between its steps.
func underLoad(t *testing.T, operate func(t *testing.T, c *simcluster.Cluster, progress func())) {
	t.Parallel()
	s := baseSchedule()
	s.snapshotCount = 100
	requireAllPass(t, judge(t, s.cluster(), func(t *testing.T, c *simcluster.Cluster) *workload.Run {
		var clients []driver.Client
		for range 3 {
			clients = append(clients, native(unfailing{c.Client(), t})...)
		}
		load := s.run(t, c, clients)
		progress := func() {
			enough := load.Writes() + 400
			require.NoError(t, load.AwaitService(c.Context()))
			c.Eventually("writes go on", func() bool { return load.Writes() >= enough })
		}
		progress()
		operate(t, c, progress)
		awaitEnough(c, load)
		return load
	}))
}

func TestEveryMemberIsReplacedUnderLoad(t *testing.T) {
	underLoad(t, func(t *testing.T, c *simcluster.Cluster, progress func()) {
		_, torch := c.StartProxy("job")
		socket, err := c.Clients.Dial(c.Context(), "tcp", torch)
		require.NoError(t, err)
		rank, err := torchclient.Greet(c.Context(), socket)
		require.NoError(t, err)
		defer rank.Close()

		for _, old := range slices.Clone(c.Members) {
			require.NoError(t, c.Join(c.Context(), c.NewMember()))
			_, err = c.Client().MoveLeader(c.Context(), old.ID()) // the hardest to remove
			require.NoError(t, err)
			progress()
			require.NoError(t, c.Remove(c.Context(), old))
			require.ErrorContains(t, old.AwaitExit(c.Context()), fmt.Sprintf("(%016x) was removed", old.ID()))
			c.Members = c.Others(old)
			progress()
		}
		// The proxy too was given none of the members that there are now.
		sum, err := rank.Add("n", 1)
		require.NoError(t, err)
		require.EqualValues(t, 1, sum)
	})
}

func TestRollingRestartUnderLoad(t *testing.T) {
	underLoad(t, func(t *testing.T, c *simcluster.Cluster, progress func()) {
		for _, m := range c.Members {
			_, err := c.Client().MoveLeader(c.Context(), m.ID())
			require.NoError(t, err)
			require.NoError(t, m.Terminate(c.Context()))
			progress()
			c.Restart()
			progress()
		}
	})
}
