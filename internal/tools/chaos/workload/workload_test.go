package workload_test

import (
	"context"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/testkit/membertest"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/tools/chaos/workload"
	pb "github.com/muster/muster/proto/muster/v1"
)

// judge runs the workloads until enough is true, and returns the findings by promise.
func judge(t *testing.T, clients []driver.Client, enough func(*workload.Run) bool) map[string]check.Finding {
	t.Helper()
	run, err := workload.Start(t.Context(), workload.Config{Clients: clients})
	require.NoError(t, err)
	require.Eventually(t, func() bool { return enough(run) }, 4*membertest.Patience, membertest.Poll)
	history, err := run.Finish(t.Context())
	require.NoError(t, err)
	findings := map[string]check.Finding{}
	for _, finding := range run.Judge(history, time.Minute) {
		findings[finding.Promise] = finding
	}
	return findings
}

func TestSoundStorePassesOverEveryProtocol(t *testing.T) {
	t.Parallel()
	member := membertest.Start(t, 1)
	etcd, err := driver.DialEtcd(member.Endpoints()...)
	require.NoError(t, err)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	proxy := tcpstore.Serve(listener, tcpstore.Config{Store: member.Client().WithPrefix(driver.Namespace)})
	torch := driver.DialTCPStore(listener.Addr().String())
	t.Cleanup(func() {
		assert.NoError(t, etcd.Close())
		assert.NoError(t, torch.Close())
		assert.NoError(t, proxy.Shutdown(context.Background()))
	})

	findings := judge(t, []driver.Client{
		{Store: member.Client(), Protocol: driver.Native},
		{Store: etcd, Protocol: driver.Etcd},
		{Store: torch, Protocol: driver.TCPStore},
	}, func(run *workload.Run) bool { return run.Writes() >= 2000 && run.HasEnough() })
	require.Len(t, findings, 7)
	for _, finding := range findings {
		assert.Equal(t, check.Pass, finding.Verdict, "%s", finding)
	}
}

func TestAShortRunIsNoPass(t *testing.T) {
	clients := []driver.Client{{Store: membertest.Start(t, 1).Server(0), Protocol: driver.Native}}
	var findings []check.Finding
	for _, finding := range judge(t, clients, func(*workload.Run) bool { return true }) {
		findings = append(findings, finding)
	}
	assert.Equal(t, check.Inconclusive, check.Worst(findings))
}

// buggy is a real member with a bug planted between it and the workloads.
type buggy struct {
	backend.Backend
	bug bug
	// strikes counts how often the bug has had its way.
	strikes atomic.Int64
}

type bug struct {
	// do, if it answers, stands in for the member.
	do    func(context.Context, *buggy, *pb.Request) *pb.Response
	event func(*buggy, *pb.WatchResponse) *pb.WatchResponse
	// The run goes on until the bug has struck so often.
	strikes int64
	long    bool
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

// truth is the member's own answer, or nil, in a copy that may be changed.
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
			if read := loneStep(req).GetRange(); read == nil || len(read.GetEnd()) > 0 || request.KindOf(req) != request.Read {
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
		strikes: 60, caught: map[string]string{workload.AddsCount: "counted twice", workload.Linearizable: "no order explains"},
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
	"an early expiry": {do: withTTL(500), strikes: 6, caught: map[string]string{workload.LeasesLast: "after its last acknowledged renewal"}},
	"a lease that never ends": {
		do: func(ctx context.Context, b *buggy, req *pb.Request) *pb.Response {
			if isSighting(req) {
				b.strikes.Add(1)
				b.truth(ctx, ops.Renew(loneStep(req).GetPut().GetLease()))
			}
			return nil
		},
		// Two holders write every 100 ms, for longer than the TTL and the overstay.
		strikes: 2 * 90, long: true, caught: map[string]string{workload.LeasesEnd: "nobody renewed was alive"},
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
			if view := lie.GetRendezvous().GetView(); view.GetState() == pb.RunState_RUN_STATE_RUNNING && view.GetAssignment() != nil {
				view.Assignment.NodeRank = 0
				b.strike(lie)
			}
			return lie
		},
		strikes: 15, caught: map[string]string{workload.RanksUnique: "two nodes held one rank"},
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

func TestPlantedBugsAreCaught(t *testing.T) {
	for name, planted := range bugs {
		t.Run(name, func(t *testing.T) {
			if planted.long {
				needs.Long(t)
			}
			t.Parallel()
			store := &buggy{Backend: membertest.Start(t, 1).Server(0), bug: planted}
			findings := judge(t, []driver.Client{{Store: store, Protocol: driver.Native}},
				func(*workload.Run) bool { return store.strikes.Load() >= planted.strikes })
			for promise, says := range planted.caught {
				assert.Equal(t, check.Fail, findings[promise].Verdict, "%s", findings[promise])
				assert.Contains(t, findings[promise].Detail, says)
			}
		})
	}
}
