package rendezvous

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestRanksFollowHostNamesNotArrival(t *testing.T) {
	w := newWorld(t, 3, 3, 0)
	ten := w.agent("gpu10").join()
	w.agent("gpu9", func(j *pb.JoinRun) { j.Offer.Ranks = 5 }).join()
	assert.Equal(t, forming, ten.view().GetState())
	two := w.agent("gpu2").join()

	assert.Equal(t, []string{"gpu2", "gpu9", "gpu10"}, w.members())
	got := ten.view().GetAssignment()
	assert.Equal(t, []uint32{2, 3, 7, 9},
		[]uint32{got.GetNodeRank(), got.GetNodes(), got.GetFirstRank(), got.GetWorldSize()})
	assert.Equal(t, two.Offer.GetPort(), got.GetMasterPort())
	assert.Nil(t, w.CheckFence(got.GetFence()))
	assert.False(t, w.HasDeadlines())
}

func TestNaturalOrder(t *testing.T) {
	want := strings.Fields("7 gpu gpu-1 gpu0 gpu2 gpu2-9 gpu2-10 gpu2a gpu02 gpu10 gpu99999999999999999999 gpua")
	w := newWorld(t, uint32(len(want)), uint32(len(want)), 0)
	for _, host := range slices.Backward(want) {
		w.joined(host)
	}
	assert.Equal(t, want, w.members())
}

func TestNodeRanksOverrideHostNames(t *testing.T) {
	for want, ranks := range map[string]map[string]uint32{
		"c b a": {"a": 2, "b": 1, "c": 0},
		"b c a": {"a": 3, "b": 1, "c": 2},
		"b a c": {"a": 1},
	} {
		w := newWorld(t, 3, 3, 0)
		for _, host := range []string{"a", "b", "c"} {
			a := w.agent(host)
			if rank, ok := ranks[host]; ok {
				ranked(rank)(a.JoinRun)
			}
			a.join()
		}
		assert.Equal(t, strings.Fields(want), w.members())
	}
}

func TestLastCallAndMultiples(t *testing.T) {
	w := newWorld(t, 1, 9, 0)
	w.settings.NodeMultiple = 2
	w.joined("a")
	w.pass(5 * lastCall)
	agents := w.joined("b", "c")
	w.pass(lastCall - 1)
	assert.Empty(t, w.members())
	w.pass(1)
	assert.Equal(t, []string{"a", "b"}, w.members())
	assert.Equal(t, waiting, agents[1].view().GetRole())
	assert.False(t, w.HasDeadlines(), "one spare cannot make the job grow")
}

func TestDeadJoinerDropsOut(t *testing.T) {
	w := newWorld(t, 2, 3, 0)
	agents := w.joined("a", "b")
	w.endLease(agents[0].Lease, true)
	w.pass(lastCall)
	assert.Empty(t, w.members())
	w.joined("c", "d")
	assert.Equal(t, []string{"b", "c", "d"}, w.members())
}

func TestJoinTimeoutNamesTheAbsent(t *testing.T) {
	w := newWorld(t, 6, 6, 0)
	first := w.agent("a", ranked(0)).join()
	w.agent("d", ranked(4)).join()
	w.agent("sick", ranked(5), func(j *pb.JoinRun) { j.Unfit = "no GPU" }).join()
	w.pass(joinTimeout)
	assert.Equal(t, failed, first.view().GetState())
	assert.Equal(t, "no round formed within 600s: 2 of at least 6 nodes joined (a and d); "+
		"absent: node ranks 1-3 and 5; sitting out: sick (no GPU)",
		first.view().GetOutcome())
	assert.False(t, w.HasDeadlines())
}

func TestConflictsNameBothSides(t *testing.T) {
	w := newWorld(t, 2, 3, 0)
	holder := w.agent("a", ranked(1)).join()
	before := w.Freeze()

	requireError(t, w.agent("b", ranked(1)).tryJoin(), pb.Code_CODE_CONFLICT, "b at 10.0.0.1 claims node rank 1",
		"a at 10.0.0.1 holds")
	w.settings = &pb.RunSettings{MinNodes: 2, MaxNodes: 4, JoinTimeoutMs: 1}
	requireError(t, w.agent("c").tryJoin(), pb.Code_CODE_CONFLICT, "c at 10.0.0.1 has --nnodes 2:4",
		"a at 10.0.0.1 started", "--nnodes 2:3")
	w.settings = &pb.RunSettings{MinNodes: 2, MaxNodes: 3, JoinTimeoutMs: 1, Loopback: true}
	requireError(t, w.agent("d").tryJoin(), pb.Code_CODE_CONFLICT, "loopback")
	requireError(t, w.agent("e", func(j *pb.JoinRun) { j.Id, j.Lease = "other", holder.Lease }).tryJoin(),
		pb.Code_CODE_CONFLICT, "lease")
	requireSameRecords(t, before, w.Freeze())
}

func TestInvalidJoins(t *testing.T) {
	for want, spoil := range map[string]func(*pb.JoinRun){
		"run id is empty":    func(j *pb.JoinRun) { j.Id = "" },
		"not valid UTF-8":    func(j *pb.JoinRun) { j.Offer.Host = "\xff" },
		"over the limit":     func(j *pb.JoinRun) { j.Unfit = strings.Repeat("x", 2000) },
		"ranks on the node":  func(j *pb.JoinRun) { j.Offer.Ranks = 0 },
		"host is empty":      func(j *pb.JoinRun) { j.Offer = nil },
		"least number":       func(j *pb.JoinRun) { j.Settings = nil },
		"greatest number":    func(j *pb.JoinRun) { j.Settings.MaxNodes = 1 },
		"no multiple of 4":   func(j *pb.JoinRun) { j.Settings.NodeMultiple = 4 },
		"last call":          func(j *pb.JoinRun) { j.Settings.LastCallMs = -1 },
		"lease 99 has ended": func(j *pb.JoinRun) { j.Lease = 99 },
		"no longer knows":    func(j *pb.JoinRun) { j.Ref = &pb.NodeRef{} },
	} {
		w := newWorld(t, 2, 3, 0)
		assert.Contains(t, w.agent("a", spoil).tryJoin().GetMessage(), want)
		assert.Empty(t, w.Freeze())
	}
}

func TestRestartFencesTheRoundAndBlamesTheEarliest(t *testing.T) {
	w := newWorld(t, 2, 2, 1)
	agents := w.joined("a", "b")
	old := agents[0].view().GetAssignment()
	agents[0].fail(pb.RankFailure_KIND_EXITED, 200)
	assert.Equal(t, []string{"team/" + old.GetNamespace()}, w.deleted)
	assert.Contains(t, w.woken, FenceTopic(old.GetFence()))
	agents[1].fail(pb.RankFailure_KIND_EXITED, 100)
	requireError(t, w.CheckFence(old.GetFence()), pb.Code_CODE_FENCED, `round 1 of run "job" has ended: rank 2 on b broke`)

	regroup(agents...)
	fresh := agents[0].view().GetAssignment()
	assert.NotEqual(t, old.GetNamespace(), fresh.GetNamespace())
	assert.EqualValues(t, 1, fresh.GetRestarts())
	assert.NotNil(t, w.CheckFence(old.GetFence()))

	agents[0].crash()
	agents[1].report(false)
	assert.Equal(t, failed, agents[1].view().GetState())
	assert.Equal(t, "rank 0 on a broke, and no restarts are left of 1", agents[1].view().GetOutcome())
	assert.Equal(t, "oh no", agents[1].view().GetEnding().GetFailures()[0].GetLastLines())
}

func TestFrozenRankIsBlamedBeforeThoseWaitingForIt(t *testing.T) {
	w := newWorld(t, 2, 2, 1)
	agents := w.joined("a", "b")
	agents[0].fail(pb.RankFailure_KIND_STALLED, 100)
	agents[1].fail(pb.RankFailure_KIND_FROZEN, 200)
	assert.Equal(t, "rank 2 on b broke", agents[0].view().GetEnding().GetSummary())
}

func TestSurvivorsDoNotWaitForADeadNodesLease(t *testing.T) {
	w := newWorld(t, 2, 3, 1)
	agents := w.joined("a", "b", "c")
	agents[1].crash() // it lost its peer
	agents[2].report(false)
	w.pass(reportMillis)
	assert.Equal(t, "a (ranks 0-1) stopped answering, and rank 2 on b broke", agents[1].view().GetEnding().GetSummary())
	regroup(agents[1:]...)
	assert.Equal(t, []string{"b", "c"}, w.members(), "nor for a last call")

	w.endLease(agents[0].Lease, true)
	assert.Equal(t, running, w.run().GetState())
}

func TestRestartWaitsOnlyForTheNodesThatItKnowsOf(t *testing.T) {
	start := func() (*world, []*agent) {
		w := newWorld(t, 2, 5, 1)
		agents := w.joined("a", "b", "c")
		w.pass(lastCall)
		agents[0].crash()
		return w, agents
	}
	t.Run("one that came while the round was ending", func(t *testing.T) {
		w, agents := start()
		late := w.agent("d").join()
		regroup(agents...)
		assert.Empty(t, w.members())
		late.join()
		assert.Equal(t, []string{"a", "b", "c", "d"}, w.members())
	})
	t.Run("until they leave", func(t *testing.T) {
		w, agents := start()
		agents[2].report(false)
		regroup(agents[:2]...)
		assert.Empty(t, w.members())
		w.endLease(agents[2].Lease, false)
		assert.Equal(t, []string{"a", "b"}, w.members())
	})
	t.Run("or turn out to have died just after their ranks", func(t *testing.T) {
		w, agents := start()
		regroup(agents[1:]...)
		w.pass(reportMillis - 1)
		assert.Empty(t, w.members())
		w.pass(1)
		assert.Equal(t, []string{"b", "c"}, w.members())
	})
	t.Run("however late they answer", func(t *testing.T) {
		w, agents := start()
		w.pass(reportMillis)
		regroup(agents[:2]...)
		assert.Equal(t, []string{"a", "b"}, w.members())
	})
	t.Run("unless they are too few", func(t *testing.T) {
		w, agents := start()
		w.endLease(agents[1].Lease, true)
		w.endLease(agents[2].Lease, true)
		agents[0].join()
		w.joined("d", "e")
		w.pass(lastCall - 1)
		assert.Empty(t, w.members())
		w.pass(1)
		assert.Equal(t, []string{"a", "d", "e"}, w.members())
	})
}

func TestReplacementTakesADeadNodesClaim(t *testing.T) {
	w := newWorld(t, 2, 2, 1)
	w.agent("a", ranked(0)).join()
	survivor := w.agent("b", ranked(1)).join()
	survivor.crash()
	w.pass(reportMillis)
	survivor.join()
	w.agent("new", ranked(0)).join()
	assert.Equal(t, []string{"new", "b"}, w.members())
}

func TestSpareTakesTheLostRank(t *testing.T) {
	w := newWorld(t, 3, 3, 1)
	agents := w.joined("b", "c", "d", "a")
	w.endLease(agents[1].Lease, true)
	requireError(t, w.CheckFence(agents[0].view().GetAssignment().GetFence()), pb.Code_CODE_FENCED,
		"contact was lost with c (ranks 2-3)")
	regroup(agents[0], agents[2], agents[3])
	assert.Equal(t, []string{"b", "a", "d"}, w.members())
}

func TestHundredShuffledRoundsKeepOneSpare(t *testing.T) {
	w := newWorld(t, 4, 4, 100)
	agents := w.joined("n1", "n2", "n3", "n4", "n5")
	members := slices.Clone(agents[:4])
	random := rand.New(rand.NewPCG(1, 2))
	for round := range 100 {
		members[round%4].crash()
		random.Shuffle(len(agents), func(i, j int) { agents[i], agents[j] = agents[j], agents[i] })
		regroup(agents...)
		require.Equal(t, []string{"n1", "n2", "n3", "n4"}, w.members())
		require.EqualValues(t, round+2, w.run().GetRound())
		require.EqualValues(t, 1, w.run().GetWaitingNodes())
		for rank, a := range members {
			require.EqualValues(t, rank, a.view().GetAssignment().GetNodeRank())
		}
	}
	assert.Len(t, w.run().GetHistory(), keptEndings)
	assert.Len(t, w.rounds, keptEndings+1)
}

func TestGrowthSpendsNoRestart(t *testing.T) {
	w := newWorld(t, 1, 3, 0)
	agents := w.joined("c")
	w.pass(lastCall)
	agents = append(agents, w.joined("b")...)
	assert.Equal(t, running, w.run().GetState(), "the round trains on through the last call")
	w.pass(lastCall)
	regroup(agents...)
	assert.Equal(t, []string{"b", "c"}, w.members())

	agents = append(agents, w.joined("a")...)
	regroup(agents...)
	assert.Equal(t, []string{"a", "b", "c"}, w.members())
	assert.Zero(t, w.run().GetRestarts())
}

func TestGrowthWaitsForASlowNewcomer(t *testing.T) {
	w := newWorld(t, 1, 2, 0)
	w.settings.LastCallMs = 0
	agents := w.joined("a", "b")
	regroup(agents[0])
	agents[1].askToWait()
	w.pass(2 * regroupMillis)
	assert.Empty(t, w.members())
	agents[1].join()
	assert.Equal(t, []string{"a", "b"}, w.members())
}

func TestRestartWaitsAWhileForAMemberThatIsSlowToStop(t *testing.T) {
	w := newWorld(t, 2, 2, 1)
	agents := w.joined("a", "slow", "spare")
	agents[0].crash()
	agents[1].report(false)
	regroup(agents[0], agents[2])
	agents[1].askToWait()
	w.pass(regroupMillis - 1)
	assert.Empty(t, w.members())
	w.pass(1)
	assert.Equal(t, []string{"a", "spare"}, w.members())
}

func TestCleanExitLeavesTheOthersRunning(t *testing.T) {
	w := newWorld(t, 2, 3, 1)
	agents := w.joined("a", "b")
	w.pass(lastCall)
	agents[0].report(true)
	w.endLease(agents[0].Lease, false)
	late := w.agent("c").join()
	assert.Equal(t, running, w.run().GetState())
	agents[1].report(true)
	assert.Equal(t, succeeded, late.view().GetState())
	assert.Len(t, w.deleted, 1)

	// The id serves again, while the old run's nodes still learn their own result.
	w.joined("x", "y", "z")
	assert.Equal(t, []string{"x", "y", "z"}, w.members())
	assert.Equal(t, succeeded, late.join().view().GetState())
}

func TestNodeThatKeepsFailingSitsOutUntilNeeded(t *testing.T) {
	w := newWorld(t, 2, 2, 9)
	agents := w.joined("a", "bad", "spare")
	for range 2 {
		assert.Equal(t, []string{"a", "bad"}, w.members())
		agents[1].crash()
		regroup(agents...)
	}
	assert.Equal(t, []string{"a", "spare"}, w.members())
	assert.Equal(t, "it was first to fail in rounds 1 and 2", agents[1].view().GetReason())

	w.endLease(agents[2].Lease, true)
	regroup(agents[:2]...)
	assert.Empty(t, w.members())
	w.pass(lastCall)
	assert.Equal(t, []string{"a", "bad"}, w.members())
}

func TestSpareWithASlowHealthCheckStillReplacesAFailingNode(t *testing.T) {
	w := newWorld(t, 2, 2, 9)
	agents := w.joined("a", "bad", "spare")
	for range 2 {
		agents[1].crash()
		regroup(agents[:2]...)
	}
	agents[2].join()
	assert.Equal(t, []string{"a", "spare"}, w.members())
}

func TestFixedRoundOutlastsALease(t *testing.T) {
	start := func() (*world, []*agent, *pb.Token) {
		w := newWorld(t, 2, 2, 0)
		agents := []*agent{w.agent("a", ranked(0)).join(), w.agent("b", ranked(1)).join()}
		w.endLease(agents[1].Lease, true)
		fence := agents[0].view().GetAssignment().GetFence()
		require.Nil(t, w.CheckFence(fence))
		require.Equal(t, []string{"b (ranks 2-3)"}, agents[0].view().GetLost())
		return w, agents, fence
	}
	t.Run("and takes the node back", func(t *testing.T) {
		w, agents, fence := start()
		agents[1].Lease, agents[1].LeaseOnly = w.grant(), true
		agents[1].join()
		w.endLease(agents[0].Lease, true)
		assert.Nil(t, w.CheckFence(fence))
		agents[0].report(true)
		agents[1].report(true)
		assert.Equal(t, succeeded, w.run().GetState())
	})
	t.Run("but not all of them", func(t *testing.T) {
		w, agents, fence := start()
		w.endLease(agents[0].Lease, true)
		assert.NotNil(t, w.CheckFence(fence))
		agents[0].Lease = w.grant()
		assert.Equal(t, abandoned, agents[0].join().view().GetState())
	})
	t.Run("nor for ever", func(t *testing.T) {
		w, agents, _ := start()
		agents[0].report(true)
		w.pass(joinTimeout)
		assert.Equal(t, "nothing more was heard from b (ranks 2-3)", agents[0].view().GetOutcome())
	})
	t.Run("nor a claim on the lost rank", func(t *testing.T) {
		w, agents, fence := start()
		w.agent("spare", ranked(2)).join()
		assert.Nil(t, w.CheckFence(fence))
		newcomer := w.agent("b2", ranked(1)).join()
		assert.NotNil(t, w.CheckFence(fence))
		agents[0].report(false)
		assert.Equal(t, failed, agents[0].view().GetState())
		assert.Equal(t, waiting, newcomer.view().GetRole())
	})
	t.Run("nor a node that leaves", func(t *testing.T) {
		w, agents, _ := start()
		w.endLease(agents[0].Lease, false)
		assert.Equal(t, "a (ranks 0-1) left", w.run().GetOutcome())
	})
}

func TestCutOffNodeRevivesItsRun(t *testing.T) {
	w := newWorld(t, 1, 1, 1)
	a := w.agent("a").join()
	w.endLease(a.Lease, true)
	assert.Equal(t, abandoned, w.run().GetState())
	assert.False(t, w.HasDeadlines())
	a.Lease = w.grant()
	assert.EqualValues(t, 2, a.join().view().GetAssignment().GetRound())
}

func TestEndedRunsAreKeptByCountAndListedByPrefix(t *testing.T) {
	w := newWorld(t, 1, 1, 0)
	for i := range keptRuns + 10 {
		a := w.agent("a", func(j *pb.JoinRun) { j.Id = fmt.Sprintf("job/%03d", i) }).join()
		a.report(true)
		w.endLease(a.Lease, false)
	}
	list := func(prefix string) *pb.RunList {
		result, _, _ := w.Query(prefix,
			&pb.RendezvousQuery{Query: &pb.RendezvousQuery_ListRuns{ListRuns: &pb.ListRuns{Limit: 1}}})
		return result.GetRuns()
	}
	assert.EqualValues(t, keptRuns, list("").GetTotal())
	assert.Equal(t, "team", string(list("").GetRuns()[0].GetPrefix()))
	assert.Equal(t, "job/010", list("team").GetRuns()[0].GetId())
	assert.Empty(t, list("team").GetRuns()[0].GetPrefix())
	assert.Zero(t, list("tea").GetTotal())
	assert.Zero(t, list("team/job").GetTotal())
	assert.Len(t, w.rounds, keptRuns)
}

// Every wake makes each node ask again, so their number must not grow with the run.
func TestLargeRunWakesItsNodesAFewTimes(t *testing.T) {
	const size = 12_288
	w := newWorld(t, size, size, 0)
	var last *agent
	for i := range size {
		last = w.agent(fmt.Sprint("gpu", i)).join()
	}
	assert.EqualValues(t, size-1, last.view().GetAssignment().GetNodeRank())
	for lease := range int64(size) {
		w.endLease(lease+1, true)
	}
	assert.Less(t, len(w.woken), 20)
	assert.Less(t, last.view().SizeVT(), 1000)
}

func BenchmarkJoinRound(b *testing.B) {
	for _, size := range []uint32{1229, 12_288} {
		b.Run(fmt.Sprint(size), func(b *testing.B) {
			for b.Loop() {
				w := newWorld(b, size, size, 0)
				for i := range size {
					w.agent(fmt.Sprint("gpu", i)).join()
				}
			}
		})
	}
}
