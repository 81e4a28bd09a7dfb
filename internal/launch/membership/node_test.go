package membership_test

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// drive takes so many nodes through a job, and returns their results. Each calls
// play in place of running ranks.
func drive(t *testing.T, c *client.Client, nodes int, cfg membership.Config, runRanks func(*membership.Round)) []error {
	ctx, cancel := context.WithTimeout(t.Context(), 2*membertest.Timeout)
	defer cancel()
	cfg.Client, cfg.RunID, cfg.Ranks, cfg.Notify = c.WithPrefix("team"), "job", 2, func(string) {}
	cfg.TTL, cfg.JoinTimeout, cfg.ClusterTimeout = membertest.Timeout, time.Hour, time.Hour
	cfg.Proxy = tcpstore.RoundProxy{}
	results := make([]error, nodes)
	var driving sync.WaitGroup
	for i := range nodes {
		cfg.Host = fmt.Sprint("gpu", i)
		node := membership.New(cfg)
		driving.Go(func() {
			defer node.Close()
			for {
				var round *membership.Round
				if round, results[i] = node.Next(ctx); round == nil {
					return
				}
				runRanks(round)
			}
		})
	}
	driving.Wait()
	return results
}

func broken(localRank int) ranks.Failure {
	return ranks.Failure{Exit: ranks.Exit{What: "broke"}, Index: localRank}
}

func TestEveryNodeTakesPartInEveryRound(t *testing.T) {
	t.Parallel()
	const nodes, restarts = 12, 10
	var mu sync.Mutex
	nodeRanks := map[uint64][]uint32{}
	c := membertest.Start(t, 1).Client()
	results := drive(t, c, nodes, membership.Config{MinNodes: nodes, MaxNodes: nodes, MaxRestarts: restarts},
		func(r *membership.Round) {
			mu.Lock()
			nodeRanks[r.GetRound()] = append(nodeRanks[r.GetRound()], r.GetNodeRank())
			mu.Unlock()
			switch {
			case r.GetRestarts() == restarts, r.GetNodeRank() == nodes-1:
				r.Succeed()
			case r.GetNodeRank() == r.GetRestarts():
				r.Fail(broken(1))
			default:
				<-r.Ended()
			}
		})
	assert.Equal(t, make([]error, nodes), results)
	assert.Len(t, nodeRanks, restarts+1)
	last := nodeRanks[restarts+1]
	slices.Sort(last)
	assert.Len(t, slices.Compact(last), nodes)

	leases, err := c.Do(t.Context(), &pb.Request{Body: &pb.Request_ListLeases{ListLeases: &pb.ListLeases{}}})
	require.NoError(t, err)
	assert.Empty(t, leases.GetLeases().GetLeases())
}

func TestAnyOutputFitsInAReport(t *testing.T) {
	t.Parallel()
	results := drive(t, membertest.Start(t, 1).Client(), 1, membership.Config{MinNodes: 1, MaxNodes: 1},
		func(r *membership.Round) {
			r.Fail(ranks.Failure{Exit: ranks.Exit{What: strings.Repeat("語", 1000)},
				LastLines: strings.Repeat("\xff語", 5000) + "the end"})
		})
	var failure *membership.JobError
	require.ErrorAs(t, results[0], &failure)
	assert.True(t, strings.HasSuffix(failure.Error(), "the end"))
}

func TestFrozenRankIsNamedWhenAnotherNodeNoticesTheStall(t *testing.T) {
	t.Parallel()
	cfg := membership.Config{MinNodes: 2, MaxNodes: 2, ProgressTimeout: 200 * time.Millisecond}
	watching := make(chan struct{})
	c := membertest.Start(t, 1).Client()
	results := drive(t, c, 2, cfg, func(r *membership.Round) {
		if r.GetNodeRank() == 0 {
			<-watching
			env := r.Env(0)
			setting := env[slices.IndexFunc(env, func(s string) bool { return strings.HasPrefix(s, "MUSTER_PROGRESS_FILE=") })]
			assert.NoError(t, os.Chtimes(strings.TrimPrefix(setting, "MUSTER_PROGRESS_FILE="), time.Now(), time.Now()))
			r.WatchProgress(func(int) (bool, bool, string) { return false, false, "" })
		} else {
			// This node's ranks are still starting, and one of them shows as frozen
			// only between the other node's report and the supervisor's hearing of it.
			r.WatchProgress(func(localRank int) (bool, bool, string) {
				resp, err := c.WithPrefix("team").Do(t.Context(),
					ops.RendezvousQuery(&pb.RendezvousQuery{Query: &pb.RendezvousQuery_GetRun{GetRun: &pb.GetRun{Id: "job"}}}))
				over := err == nil && resp.GetRendezvous().GetRun().GetState() != pb.RunState_RUN_STATE_RUNNING
				return false, localRank == 1 && over && !ended(r), ""
			})
			close(watching)
		}
		<-r.Ended()
		r.Fail()
	})
	for _, result := range results {
		assert.ErrorContains(t, result, "failed: rank 3 on gpu1 was stopped by a signal")
	}
}

func ended(r *membership.Round) bool {
	select {
	case <-r.Ended():
		return true
	default:
		return false
	}
}

func TestEachJoinOffersANewPort(t *testing.T) {
	t.Parallel()
	ctx, cancel := context.WithTimeout(t.Context(), membertest.Timeout)
	defer cancel()
	c := membertest.Start(t, 1).Client()
	offered := func() uint32 {
		resp, _ := c.Do(ctx,
			ops.RendezvousQuery(&pb.RendezvousQuery{Query: &pb.RendezvousQuery_GetRun{GetRun: &pb.GetRun{Id: "job"}}}))
		for _, n := range resp.GetRendezvous().GetRun().GetNodes() {
			if n.GetRole() == pb.NodeRole_NODE_ROLE_WAITING && n.GetOffer().GetHost() == "spare" {
				return n.GetOffer().GetPort()
			}
		}
		return 0
	}
	start := func(host string) *membership.Node {
		return membership.New(membership.Config{
			Client: c, RunID: "job", MinNodes: 1, MaxNodes: 1, MaxRestarts: 1, Host: host, Ranks: 1, Notify: func(string) {},
			TTL: membertest.Timeout, JoinTimeout: time.Hour, ClusterTimeout: time.Hour,
			Proxy: tcpstore.RoundProxy{},
		})
	}
	member, spare := start("member"), start("spare")
	defer member.Close()
	round, err := member.Next(ctx)
	require.NoError(t, err)
	var waiting sync.WaitGroup
	waiting.Go(func() {
		defer spare.Close()
		_, _ = spare.Next(ctx)
	})
	defer waiting.Wait()
	defer cancel()

	var first uint32
	require.Eventually(t, func() bool { first = offered(); return first != 0 }, membertest.Timeout, 10*time.Millisecond)
	round.Fail(broken(0))
	_, err = member.Next(ctx)
	require.NoError(t, err)
	require.Eventually(t, func() bool { port := offered(); return port != 0 && port != first }, membertest.Timeout,
		10*time.Millisecond)
}
