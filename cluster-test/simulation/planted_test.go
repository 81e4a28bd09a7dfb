package simulation

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/chaos/workload"
	pb "github.com/muster/muster/proto/muster/v1"
)

// buggy is a real client with a bug planted between it and the workloads.
type buggy struct {
	backend.Backend
	bug bug
	// strikes counts how often the bug has had its way.
	strikes atomic.Int64
}

type bug struct {
	// do, if it answers, stands in for the client.
	do    func(context.Context, *buggy, *pb.Request) *pb.Response
	event func(*buggy, *pb.WatchResponse) *pb.WatchResponse
	// The run goes on until the bug has struck so often.
	strikes int64
	// caught has, by promise, what the finding must say.
	caught map[string]string
}

func (b *buggy) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if b.bug.do != nil {
		if response := b.bug.do(ctx, b, req); response != nil {
			return response, nil
		}
	}
	return b.Backend.Do(ctx, req)
}

func (b *buggy) OpenWatch(ctx context.Context, req *pb.WatchRequest) backend.WatchStream {
	return buggyWatch{b.Backend.OpenWatch(ctx, req), b}
}

type buggyWatch struct {
	backend.WatchStream
	*buggy
}

func (w buggyWatch) Recv() (*pb.WatchResponse, error) {
	response, err := w.WatchStream.Recv()
	if w.bug.event != nil && len(response.GetEvents()) > 0 {
		response = w.bug.event(w.buggy, response)
	}
	return response, err
}

// truth is the cluster's own answer, or nil, in a copy that may be changed.
func (b *buggy) truth(ctx context.Context, req *pb.Request) *pb.Response {
	response, err := b.Backend.Do(ctx, req)
	if err != nil {
		return nil
	}
	return proto.CloneOf(response)
}

// strike counts a lie that is told.
func (b *buggy) strike(lie *pb.Response) *pb.Response {
	if lie != nil {
		b.strikes.Add(1)
	}
	return lie
}

func loneStep(req *pb.Request) *pb.Op {
	if steps := req.GetTxn().GetSuccess(); len(steps) == 1 {
		return steps[0]
	}
	return nil
}

// isSighting tells the write by which a holder sees whether its lease is alive.
func isSighting(req *pb.Request) bool { return string(req.GetPrefix()) == driver.Root+"leases" }

// withTTL grants the short leases for another time than was asked.
func withTTL(millis int64) func(context.Context, *buggy, *pb.Request) *pb.Response {
	return func(ctx context.Context, b *buggy, req *pb.Request) *pb.Response {
		if req.GetLeaseGrant().GetTtlMs() != 2000 {
			return nil
		}
		return b.strike(b.truth(ctx, ops.Grant(&pb.LeaseGrant{TtlMs: millis})))
	}
}

var bugs = map[string]bug{
	"a stale read": {
		do: func(ctx context.Context, b *buggy, req *pb.Request) *pb.Response {
			read := loneStep(req).GetRange()
			if read == nil || len(read.GetEnd()) > 0 || request.KindOf(req) != request.Read {
				return nil
			}
			past := proto.CloneOf(req)
			loneStep(past).GetRange().Revision = max(b.truth(ctx, req).GetRevision()-50, 1)
			return b.strike(b.truth(ctx, past))
		},
		strikes: 60, caught: map[string]string{workload.Linearizable: "no order explains"},
	},
	"a double add": {
		do: func(ctx context.Context, b *buggy, req *pb.Request) *pb.Response {
			if loneStep(req).GetAdd() != nil {
				b.strike(b.truth(ctx, req))
			}
			return nil
		},
		strikes: 60,
		caught:  map[string]string{workload.AddsCount: "counted twice", workload.Linearizable: "no order explains"},
	},
	"a lost write": {
		do: func(_ context.Context, b *buggy, req *pb.Request) *pb.Response {
			if put := loneStep(req).GetPut(); put == nil || put.GetLease() != 0 || req.GetFence() != nil {
				return nil
			}
			return b.strike(&pb.Response{Txn: &pb.TxnResult{Succeeded: true, Results: []*pb.OpResult{{}}}})
		},
		strikes: 60, caught: map[string]string{workload.Linearizable: "no order explains"},
	},
	"a lost add": {
		do: func(ctx context.Context, b *buggy, req *pb.Request) *pb.Response {
			if string(loneStep(req).GetAdd().GetKey()) != "adds" {
				return nil
			}
			nothing := proto.CloneOf(req)
			loneStep(nothing).GetAdd().Delta = 0
			lie := b.truth(ctx, nothing)
			if lie == nil {
				return nil
			}
			ops.First(lie).Sum++
			return b.strike(lie)
		},
		strikes: 1, caught: map[string]string{workload.AddsCount: "lost"},
	},
	"a dropped event": {
		event: func(b *buggy, response *pb.WatchResponse) *pb.WatchResponse {
			if b.strikes.Add(1) != 5 {
				return response
			}
			return &pb.WatchResponse{Revision: response.GetRevision()}
		},
		strikes: 10, caught: map[string]string{workload.WatchesWhole: "reported progress"},
	},
	"an early expiry": {
		do:      withTTL(500),
		strikes: 6, caught: map[string]string{workload.LeasesLast: "after its last acknowledged renewal"},
	},
	"a lease that never ends": {
		do: func(ctx context.Context, b *buggy, req *pb.Request) *pb.Response {
			if isSighting(req) {
				b.strikes.Add(1)
				b.truth(ctx, ops.Renew(loneStep(req).GetPut().GetLease()))
			}
			return nil
		},
		// Two holders write every 250 ms, for longer than the TTL and the overstay.
		strikes: 2 * 45, caught: map[string]string{workload.LeasesEnd: "nobody renewed was alive"},
	},
	"an early barrier release": {
		do: func(_ context.Context, b *buggy, req *pb.Request) *pb.Response {
			await := req.GetRendezvousQuery().GetAwaitBarrier()
			if await == nil {
				return nil
			}
			open := &pb.Barrier{Size: 4, Arrived: 4}
			for _, rank := range []string{".0", ".1", ".2", ".3"} {
				open.Values = append(open.Values, []byte(await.GetName()+rank))
			}
			return b.strike(&pb.Response{Rendezvous: &pb.RendezvousResult{Barrier: open}})
		},
		strikes: 40, caught: map[string]string{workload.BarriersHold: "before the last rank came"},
	},
	"two holders of a rank": {
		do: func(ctx context.Context, b *buggy, req *pb.Request) *pb.Response {
			if req.GetRendezvousQuery().GetAwaitView() == nil {
				return nil
			}
			lie := b.truth(ctx, req)
			view := lie.GetRendezvous().GetView()
			if view.GetState() == pb.RunState_RUN_STATE_RUNNING && view.GetAssignment() != nil {
				view.Assignment.NodeRank = 0
				b.strike(lie)
			}
			return lie
		},
		strikes: 15, caught: map[string]string{workload.RanksUnique: "two nodes held one rank"},
	},
	"a lost wake-up": {
		// Only a wait that is woken is lost. One that finds its key there returns.
		do: func(ctx context.Context, b *buggy, req *pb.Request) *pb.Response {
			began := time.Now()
			if req.GetWait() == nil || string(req.GetPrefix()) != driver.Root+"waits" {
				return nil
			}
			if b.truth(ctx, req) != nil && time.Since(began) > 100*time.Millisecond {
				<-ctx.Done()
				b.strikes.Add(1)
			}
			return nil
		},
		strikes: 1, caught: map[string]string{workload.WaitsWake: "a wake-up was lost"},
	},
	"an early wake-up": {
		do: func(_ context.Context, b *buggy, req *pb.Request) *pb.Response {
			if req.GetWait() == nil || string(req.GetPrefix()) != driver.Root+"waits" {
				return nil
			}
			return b.strike(&pb.Response{})
		},
		strikes: 5, caught: map[string]string{workload.WaitsWake: "before its key was set"},
	},
	"a fence that stops nothing": {
		do: func(ctx context.Context, b *buggy, req *pb.Request) *pb.Response {
			if req.GetFence() == nil {
				return nil
			}
			unfenced := backend.Envelope(req)
			unfenced.Fence = nil
			return b.strike(b.truth(ctx, unfenced))
		},
		strikes: 15, caught: map[string]string{workload.RanksUnique: "after that had ended"},
	},
}

// Each bug must show through overlapping faults, which give a checker outcomes that it cannot know.
func TestPlantedBugsAreCaught(t *testing.T) {
	t.Parallel()
	s := baseSchedule(
		step{"kill-leader", 304 * time.Millisecond, time.Second},
		step{"cut-from", 603 * time.Millisecond, time.Second},
	)
	for name, planted := range bugs {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			findings := judge(t, s.cluster(), func(t *testing.T, c *simcluster.Cluster) *workload.Run {
				store := &buggy{Backend: c.Client(), bug: planted}
				load := s.run(t, c, native(store))
				c.Eventually("the bug has struck", func() bool { return store.strikes.Load() >= planted.strikes })
				return load
			})
			for promise, says := range planted.caught {
				assert.Equal(t, check.Fail, findings[promise].Verdict, "%s", findings[promise])
				assert.Contains(t, findings[promise].Detail, says)
			}
		})
	}
}
