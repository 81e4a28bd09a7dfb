package jobs_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestBestFitKeepsWholeNodesFree(t *testing.T) {
	l := newLab(t, 8, 4, 8)
	l.submit("a", 1, 3)
	l.submit("b", 1, 2)
	l.submit("c", 1, 1)
	l.submit("d", 1, 8)
	l.expect("a starting n1:0,1,2", "b starting n0:0,1", "c starting n1:3", "d starting n2:0,1,2,3,4,5,6,7")
}

func TestAGangGetsAllOrNothing(t *testing.T) {
	l := newLab(t, 2, 2)
	l.submit("small", 1, 1)
	l.submit("gang", 2, 2)
	l.expect("gang queued")
	require.Equal(t, []string{"it asks for 2 nodes with 2 GPUs each, and is short of 1 GPU", "short 1 small"}, l.why("gang"))
	l.report(exited, "small")
	l.expect("small succeeded", "gang starting n0:0,1 n1:0,1")
}

func TestAWorldSizeNeedNotDivideEvenly(t *testing.T) {
	l := newLab(t, 2, 4, 4, 1)
	l.submit("egg", 0, 0, total(5))
	l.submit("more", 0, 0, total(7))
	l.expect("egg starting n1:0,1,2,3 n3:0", "more queued")
	require.Equal(t, []string{"it asks for 7 GPUs on any nodes, and is short of 1 GPU", "short 1 egg"}, l.why("more"))
}

func TestOrderIsTierThenPriorityThenSubmission(t *testing.T) {
	l := newLab(t, 1)
	l.submit("first", 1, 1)
	l.submit("spot-high", 1, 1, spot, high)
	l.submit("basic-high", 1, 1, basic, high)
	l.submit("low", 1, 1, low)
	l.submit("medium-1", 1, 1)
	l.submit("medium-2", 1, 1)
	l.submit("high", 1, 1, high)
	l.submit("premium-low", 1, 1, premium, low)
	for _, id := range []string{"first", "premium-low", "high", "medium-1", "medium-2", "low", "basic-high", "spot-high"} {
		l.expect(id + " starting n0:0")
		l.report(exited, id)
	}
}

func TestALargeJobIsNotStarvedBySmallOnes(t *testing.T) {
	for name, tier := range map[string]option{"standard": func(*pb.JobSpec) {}, "spot": spot} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, 2, 2)
			for i := range 4 {
				l.submit(fmt.Sprint("old", i), 1, 1, tier)
			}
			l.submit("large", 2, 2, tier)
			for i := range 4 {
				l.submit(fmt.Sprint("new", i), 1, 1, tier)
				l.expect("large queued")
				l.report(exited, fmt.Sprint("old", i))
				l.expect("new0 queued")
			}
			l.expect("large starting n0:0,1 n1:0,1")
		})
	}
}

func TestAHoldCoversOnlyTheNodesThatSuitTheBlockedJob(t *testing.T) {
	l := newLab(t)
	for name, in := range map[string]string{"a0": "a", "b0": "b"} {
		l.register(&pb.NodeSpec{Name: name, Gpus: 2, Labels: map[string]string{"pool": in}})
	}
	l.submit("busy", 1, 1, pool("a"))
	l.submit("blocked", 1, 2, pool("a"))
	l.submit("behind", 1, 1, pool("a"))
	l.submit("anywhere", 1, 1)
	l.submit("weightless", 2, 0)
	l.expect("blocked queued", "behind queued", "anywhere starting b0:0", "weightless starting a0: b0:")
	require.Equal(t, []string{"capacity on 1 of the 1 node that would suit it is held for blocked, ahead of it in the queue", "short 0 blocked"}, l.why("behind"))
}

func TestPremiumEvictsSpotAndGetsItsGPUs(t *testing.T) {
	l := newLab(t, 2, 2)
	l.submit("s1", 1, 2, spot)
	l.submit("s2", 1, 2, spot)
	l.submit("s3", 1, 1, spot)
	l.submit("vip", 2, 2, premium)
	l.expect("s1 stopping n0:0,1", "s2 stopping n1:0,1", "vip queued")
	require.Equal(t, "evicted for premium job vip", l.status("s1").GetReason())
	require.Equal(t, []string{
		"it asks for 2 nodes with 2 GPUs each, and is short of 4 GPUs", "room is reserved for it, and waits for s1 and s2 to stop", "short 4 s1 s2",
	}, l.why("vip"))

	l.report(exited, "s1")
	l.expect("s1 queued", "s3 queued", "vip queued")
	l.report(exited, "s2")
	l.expect("vip starting n0:0,1 n1:0,1")
	l.report(exited, "vip")
	l.expect("s1 starting n0:0,1", "s2 starting n1:0,1", "s3 queued")
	status := l.status("s1")
	require.Equal(t, []uint32{2, 1, 0}, []uint32{status.GetAttempt(), status.GetEvictions(), status.GetRestarts()})
}

func TestSpotPassesABlockedJobAndIsEvictedOnlyWhenThatHelps(t *testing.T) {
	l := newLab(t, 4)
	l.submit("firm", 1, 1, basic)
	l.submit("large", 1, 4, premium)
	l.submit("filler", 1, 3, spot)
	l.expect("firm starting n0:0", "large queued", "filler starting n0:1,2,3")
	l.report(exited, "firm")
	l.expect("filler stopping n0:1,2,3")
}

func TestNoMoreIsEvictedThanNeeded(t *testing.T) {
	l := newLab(t, 4)
	l.submit("old", 1, 1, spot)
	l.submit("cheap", 1, 1, spot, low)
	l.submit("middle", 1, 1, spot)
	l.submit("young", 1, 1, spot)
	l.submit("a", 1, 1)
	l.expect("cheap stopping n0:1", "young starting n0:3")
	l.submit("b", 1, 1)
	l.expect("young stopping n0:3", "old starting n0:0", "middle starting n0:2")
}

func TestVictimsAreChosenAcrossNodes(t *testing.T) {
	l := newLab(t, 2, 2, 2, 2, 2, 2)
	l.submit("dear", 1, 2, spot, high)
	l.submit("old", 1, 2, spot)
	l.submit("young", 1, 2, spot)
	l.submit("wide", 2, 2, spot)
	l.submit("cheap", 1, 2, spot, low)
	for i, victim := range []string{"cheap", "young", "old", "wide"} {
		l.submit(fmt.Sprint("vip", i), 1, 2)
		require.Equal(t, fmt.Sprint("evicted for standard job vip", i), l.status(victim).GetReason(), victim)
	}
	l.expect("dear starting n0:0,1")
}

func TestALargeJobIsNotStarvedThroughItsTeamsCap(t *testing.T) {
	l := newLab(t, 4, 2)
	l.setCap("t", 5)
	l.submit("busy", 1, 3)
	l.submit("large", 1, 4, team("t"))
	l.submit("within", 1, 1, team("t"))
	l.submit("beyond", 1, 1, team("t"))
	l.expect("large queued", "within starting n1:0", "beyond queued")
	require.Equal(t, []string{"jobs ahead of it are promised 4 GPUs of the cap of team t", "short 0 large"}, l.why("beyond"))

	l.submit("filler", 1, 1, team("t"), spot)
	l.expect("filler starting n0:3")
	l.report(exited, "busy")
	l.report(exited, "filler")
	l.expect("large starting n0:0,1,2,3", "filler queued")
}

func TestATeamStaysWithinItsCap(t *testing.T) {
	l := newLab(t, 8)
	l.setCap("t", 3)
	l.submit("a", 1, 2, team("t"))
	l.submit("b", 1, 3, team("t"))
	l.submit("c", 1, 1, team("t"))
	l.submit("other", 1, 1)
	l.submit("filler", 1, 1, team("t"), spot)
	l.expect("b queued", "c queued", "other starting n0:2", "filler starting n0:3")
	require.Equal(t, []string{"team t is using 3 of its cap of 3 GPUs, and it asks for 3", "short 0 a filler"}, l.why("b"))
	require.Contains(t, l.why("c"), "job b is ahead of it for the cap of team t")
	l.report(exited, "a")
	l.expect("filler stopping n0:3", "b queued", "c queued")
	l.report(exited, "filler")
	l.expect("b starting n0:0,1,3", "c queued")
	l.log.Must(ops.SetTeamCap(&pb.SetTeamCap{Team: "t"}))
	l.schedule()
	l.expect("c starting n0:4")
}

func TestMoreEvictionsThanOnePassAllowsAllHappenOnce(t *testing.T) {
	const nodes, gpus = 40, 8
	l := newLab(t, slices.Repeat([]uint32{gpus}, nodes)...)
	var spots, vips []string
	for i := range nodes * gpus {
		spots, vips = append(spots, fmt.Sprint("s", i)), append(vips, fmt.Sprint("v", i))
		l.log.Must(ops.SubmitJob(spec(spots[i], 1, 1, spot)))
	}
	l.schedule()
	for _, id := range vips {
		l.log.Must(ops.SubmitJob(spec(id, 1, 1, premium)))
	}
	l.schedule()
	for range 2 {
		l.report(exited, slices.DeleteFunc(slices.Clone(spots), func(id string) bool { return l.status(id).GetState() != pb.JobState_JOB_STATE_STOPPING })...)
	}
	for i := range vips {
		require.Equal(t, pb.JobState_JOB_STATE_STARTING, l.status(vips[i]).GetState())
		require.EqualValues(t, 1, l.status(spots[i]).GetAttempt())
	}
}

func TestWhenResourcesAreShort(t *testing.T) {
	l := newLab(t, 2)
	l.register(&pb.NodeSpec{Name: "open", Gpus: 2, AllowSharing: true, Labels: map[string]string{"pool": "open"}})
	l.submit("full", 2, 2, failFast)
	l.submit("now", 1, 1, failFast)
	l.expect("full starting n0:0,1 open:0,1", "now failed")
	require.Equal(t, "it would not wait: it asks for 1 node with 1 GPU, and is short of 1 GPU", l.status("now").GetReason())

	l.submit("g1", 1, 1, sharing)
	l.submit("g2", 1, 1, sharing)
	l.submit("g3", 2, 1, sharing)
	l.expect("g1 starting open:0", "g2 starting open:1", "g3 queued")
	require.True(t, l.status("g1").GetShared())

	l.submit("patient", 1, 1, func(s *pb.JobSpec) { s.QueueTimeoutMs = 5000 })
	l.advance(4999)
	l.expect("patient queued")
	l.advance(1)
	l.expect("patient failed")
	require.Contains(t, l.status("patient").GetReason(), "queue timeout of 5 s")
}

func TestCPUsAndMemoryAreCounted(t *testing.T) {
	l := newLab(t, 8)
	hungry := func(s *pb.JobSpec) { s.Resources.CpusPerInstance, s.Resources.MemoryBytesPerInstance = 10, 40<<30 }
	l.submit("a", 1, 0, hungry)
	l.submit("b", 1, 1, hungry)
	require.Equal(t, []string{"it asks for 1 node with 1 GPU, 10 CPUs and 40 GiB of memory, and is short of 4 CPUs and 16 GiB of memory", "short 0 a"}, l.why("b"))
}

func TestAJobThatLacksNodesHoldsNone(t *testing.T) {
	l := newLab(t, 1, 1, 1)
	l.lose("n1")
	l.log.Must(ops.DrainNode(&pb.DrainNode{Name: "n2"}))
	l.submit("wide", 3, 1)
	l.submit("small", 1, 1)
	l.expect("wide queued", "small starting n0:0")
	require.Equal(t, []string{
		"it asks for 3 nodes with 1 GPU each, and is short of 3 GPUs",
		"too few nodes are up to give it 3 nodes with 1 GPU each even when idle, so none is held for it",
		"1 lost node that would suit it: n1", "1 draining node that would suit it: n2", "short 3 small",
	}, l.why("wide"))
}

func TestAStalePlanCommitsNoPartOfAGang(t *testing.T) {
	for name, change := range map[string]func(*lab){
		"lost":    func(l *lab) { l.lose("n1") },
		"drained": func(l *lab) { l.log.Must(ops.DrainNode(&pb.DrainNode{Name: "n1"})) },
		"capped":  func(l *lab) { l.setCap("default", 3) },
		"shrunk":  func(l *lab) { l.register(&pb.NodeSpec{Name: "n1", Gpus: 1}) },
		"taken": func(l *lab) {
			serial := l.log.Must(ops.SubmitJob(spec("rival", 1, 1))).GetJobs().GetJob().GetSerial()
			l.log.Commit(&logpb.Plan{Starts: []*logpb.Plan_Start{{Job: serial, Seats: []*logpb.Plan_Seat{{Node: "n1", Gpus: []uint32{1}}}}}})
		},
	} {
		t.Run(name, func(t *testing.T) {
			l := newLab(t, 2, 2)
			l.log.Must(ops.SubmitJob(spec("gang", 2, 2)))
			plan := l.machine.Plan()
			change(l)
			l.log.Commit(plan)
			l.expect("gang queued")
			require.Empty(t, l.ask(ops.ListNodes()).GetNodes()[0].GetJobs())
		})
	}
}
