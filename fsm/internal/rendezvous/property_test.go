package rendezvous

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

func encode(t require.TestingT, records []*logpb.RendezvousRecord) (encoded []string) {
	var failure error
	for _, record := range records {
		bytes, err := record.MarshalVT()
		encoded, failure = append(encoded, string(bytes)), cmp.Or(failure, err)
	}
	require.NoError(t, failure)
	return encoded
}

func requireSameRecords(t require.TestingT, want, got []*logpb.RendezvousRecord) {
	require.Equal(t, encode(t, want), encode(t, got))
}

// restored returns a replica that has caught up by snapshot.
func (w *world) restored() *world {
	h := w.clone()
	twin := &world{Table: New(h), host: h, t: w.t, lastLease: w.lastLease}
	for _, encoded := range encode(w.t, w.Freeze()) {
		record := &logpb.RendezvousRecord{}
		require.NoError(w.t, record.UnmarshalVT([]byte(encoded)))
		require.NoError(w.t, twin.Load(record))
	}
	return twin
}

// chaos draws steps, sensible and not, for a few runs and barriers.
type chaos struct {
	*rand.Rand
	settings []*pb.RunSettings
	joins    []*pb.JoinRun
}

func newChaos(seed uint64) *chaos {
	c := &chaos{Rand: rand.New(rand.NewPCG(seed, 0))}
	for range 2 {
		least := 1 + c.Uint32N(3)
		c.settings = append(c.settings, &pb.RunSettings{
			MinNodes: least, MaxNodes: least + c.Uint32N(2)*c.Uint32N(4), NodeMultiple: c.Uint32N(5) / 2,
			MaxRestarts: c.Uint32N(2) * c.Uint32N(20), LastCallMs: c.Int64N(5000), JoinTimeoutMs: 60_000,
		})
	}
	return c
}

func (c *chaos) oneIn(n int) bool { return c.IntN(n) == 0 }

// next returns a step that can be taken in several worlds alike.
func (c *chaos) next(w *world) func(*world) (*pb.RendezvousResult, *pb.Error) {
	var cmd pb.RendezvousCommand
	if len(c.joins) == 0 || c.oneIn(12) {
		id := c.IntN(len(c.settings))
		join := &pb.JoinRun{Id: fmt.Sprint(id), Settings: c.settings[id],
			Offer: &pb.NodeOffer{Host: fmt.Sprint("h", c.IntN(12)), Ranks: 1 + c.Uint32N(3)}}
		join.KeepStore = c.oneIn(2)
		if c.oneIn(2) {
			join.Offer.NodeRank = new(c.Uint32N(5))
		}
		c.joins = append(c.joins[max(len(c.joins)-7, 0):], join)
	}
	join := c.joins[c.IntN(len(c.joins))]
	view, _, _ := w.awaitView("team", &pb.AwaitView{Ref: join.GetRef()})
	place := view.GetView().GetAssignment()

	switch _, alive := w.renewed[join.GetLease()]; {
	case !alive && !c.oneIn(3):
		join.Lease = w.lastLease + 1
		return func(w *world) (*pb.RendezvousResult, *pb.Error) { w.grant(); return nil, nil }
	case c.oneIn(200):
		return func(w *world) (*pb.RendezvousResult, *pb.Error) { w.AbandonAll(); return nil, nil }
	case c.oneIn(8):
		millis := c.Int64N(4000)
		return func(w *world) (*pb.RendezvousResult, *pb.Error) { w.pass(millis); return nil, nil }
	case alive && c.oneIn(15):
		lease, expired := join.GetLease(), !c.oneIn(3)
		return func(w *world) (*pb.RendezvousResult, *pb.Error) { w.endLease(lease, expired); return nil, nil }
	case c.oneIn(5):
		size := max(place.GetWorldSize(), 3)
		cmd.Command = &pb.RendezvousCommand_Arrive{Arrive: &pb.ArriveAtBarrier{
			Name: fmt.Sprint(place.GetRound(), c.IntN(6)), Size: size, Ranks: []uint32{c.Uint32N(size)},
			Lease: join.GetLease(), Round: place.GetFence(),
		}}
	case place != nil && !c.oneIn(4):
		report := &pb.ReportRound{Ref: join.GetRef(), Round: place.GetRound(), Succeeded: c.oneIn(5), Leaving: c.oneIn(10)}
		if c.oneIn(5) {
			report.Failures = []*pb.RankFailure{{Kind: pb.RankFailure_Kind(c.IntN(3)),
				Rank: place.GetFirstRank() + c.Uint32N(2), AtUnixMicros: c.Int64()}}
		}
		cmd.Command = &pb.RendezvousCommand_Report{Report: report}
	default:
		sent := proto.CloneOf(join)
		if sent.LeaseOnly = c.oneIn(10); c.oneIn(10) {
			sent.Unfit = "sick"
		}
		cmd.Command = &pb.RendezvousCommand_Join{Join: sent}
	}
	return func(w *world) (*pb.RendezvousResult, *pb.Error) {
		result, err := w.Apply("team", &cmd)
		if cmd.GetJoin() != nil && err == nil {
			join.Ref = result.GetView().GetRef()
		}
		return result, err
	}
}

func (w *world) checkInvariants() {
	for _, r := range w.runs {
		claimed, kept := map[uint32]bool{}, false
		for _, n := range r.nodes {
			require.True(w.t, n.alive() || n.inRound())
			if n.Stopping {
				kept = true
				require.True(w.t, n.alive() && n.inLastRound() && r.State != running)
				require.True(w.t, r == w.keptStores[r.path()])
			}
			if n.Offer.NodeRank != nil && n.Role != away && n.Unfit == "" {
				require.False(w.t, claimed[n.Offer.GetNodeRank()], "two nodes claim one rank")
				claimed[n.Offer.GetNodeRank()] = true
			}
		}
		if r.State == forming || r.State == ending {
			require.NotNil(w.t, r.timer, "a run could wait for ever")
		}
		require.LessOrEqual(w.t, r.Restarts, r.Settings.GetMaxRestarts())
		require.Equal(w.t, r.State == running || kept, w.CheckFence(r.Round.GetFence()) == nil)
		if r.State != running {
			continue
		}
		require.False(w.t, r.Superseded)
		require.Nil(w.t, w.keptStores[r.path()], "a run id has two valid fences")
		size, next := uint32(len(r.members)), uint32(0)
		require.True(w.t, r.Settings.GetMinNodes() <= size && size <= r.Settings.GetMaxNodes() &&
			size%multiple(r.Settings) == 0)
		for rank, n := range r.members {
			require.True(w.t, n.inRound() && n.Unfit == "" && int(n.NodeRank) == rank && n.FirstRank == next)
			next += n.Offer.GetRanks()
		}
		require.Equal(w.t, next, r.Round.GetWorldSize())
	}
}

func (w *world) epochs() map[string]uint64 {
	epochs := map[string]uint64{}
	for _, r := range w.runs {
		epochs[runTopic(r)] = r.Epoch
	}
	return epochs
}

func TestRandomHistories(t *testing.T) {
	causes := map[pb.RoundEnding_Cause]bool{}
	for seed := range uint64(40) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			c, w := newChaos(seed), newWorld(t, 0, 0, 0)
			twin := w.restored()
			handedOut := map[proto.Message]proto.Message{}
			before := w.Freeze()
			encodedBefore := encode(t, before)
			for range 400 {
				epochs := w.epochs()
				if c.oneIn(20) {
					twin = w.restored()
					for _, record := range before {
						handedOut[record] = proto.Clone(record)
					}
				}
				w.woken, twin.woken = nil, nil
				step := c.next(w)
				result, err := step(w)
				twinResult, twinErr := step(twin)
				handedOut[result] = proto.Clone(result)

				require.True(t, proto.Equal(result, twinResult) && proto.Equal(err, twinErr), "replicas answered differently")
				require.Equal(t, w.host, twin.host)
				after := w.Freeze()
				encodedAfter := encode(t, after)
				require.Equal(t, encodedAfter, encode(t, twin.Freeze()))
				if err != nil {
					require.Equal(t, encodedBefore, encodedAfter)
				}
				before, encodedBefore = after, encodedAfter
				for topic, epoch := range w.epochs() {
					require.Equal(t, epoch != epochs[topic], slices.Contains(w.woken, topic))
				}
				w.checkInvariants()
			}
			for message, original := range handedOut {
				require.True(t, proto.Equal(original, message), "a result or record changed after it was returned")
			}

			for _, lease := range slices.Sorted(maps.Keys(w.renewed)) {
				w.endLease(lease, true)
			}
			w.pass(joinTimeout)
			require.False(t, w.HasDeadlines(), "an idle cluster would go on writing")
			require.Empty(t, w.leases)
			require.Empty(t, w.keptStores)
			require.Empty(t, w.barriers.byLease)
			require.Len(t, w.runs, w.retired.Len())
			for _, r := range w.runs {
				require.Zero(t, r.count)
				for _, e := range r.History {
					causes[e.GetCause()] = true
				}
			}
		})
	}
	require.Len(t, causes, len(pb.RoundEnding_Cause_name), "the histories miss a way for a round to end")
}

func TestLoadRefusesMisplacedRecords(t *testing.T) {
	w := newWorld(t, 1, 1, 0)
	fence := w.agent("a").join().view().GetAssignment().GetFence()
	w.arriveOK(&pb.ArriveAtBarrier{Size: 2, Ranks: []uint32{0}, Round: fence})
	for _, record := range append(w.Freeze()[1:], &logpb.RendezvousRecord{}) {
		require.Error(t, New(w.host).Load(record))
	}
}
