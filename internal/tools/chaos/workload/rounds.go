package workload

import (
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	roundPrefix = "rounds"
	// A run has more nodes than fit in a round, so ranks move between nodes.
	runNodes, minRoundNodes, maxRoundNodes = 5, 3, 4
	maxRoundLength                         = 500 * time.Millisecond
	// One node in leaveOneIn ends its round by leaving, and comes back as a new node.
	leaveOneIn = 4
)

var runSettings = &pb.RunSettings{
	MinNodes: minRoundNodes, MaxNodes: maxRoundNodes, MaxRestarts: math.MaxInt32, LastCallMs: 100,
	JoinTimeoutMs: endlessTTL.Milliseconds(),
}

// startRounds keeps one run forming and ending rounds.
func (r *Run) startRounds() {
	clients := r.roaming(driver.Native)
	for i := 0; i < runNodes && len(clients) > 0; i++ {
		r.loop(func(random *rand.Rand) error {
			offer := &pb.NodeOffer{Host: fmt.Sprint("host", i), Address: "127.0.0.1", Ranks: 1 + random.Uint32N(3)}
			n := &node{Run: r, client: clients[i%len(clients)], random: random, offer: offer}
			if err := n.live(); err != nil && r.working.Err() == nil {
				return fmt.Errorf("a node of the run failed, on %s: %w", n.client, err)
			}
			return nil
		})
	}
}

// node takes part in the run under one lease, as a launcher does. Its calls are held until the workload stops.
type node struct {
	*Run
	client driver.Client
	random *rand.Rand
	offer  *pb.NodeOffer
	lease  int64
	view   *pb.NodeView
}

func (n *node) live() error {
	granted := n.call(n.working, n.client, ops.Grant(&pb.LeaseGrant{TtlMs: endlessTTL.Milliseconds()}))
	if granted.Err != nil {
		return granted.Err
	}
	n.lease = granted.Response.GetLease().GetId()
	err := n.join()
	for err == nil && n.lease != 0 {
		switch state, role := n.view.GetState(), n.view.GetRole(); {
		case state > pb.RunState_RUN_STATE_ENDING, role == pb.NodeRole_NODE_ROLE_SITTING_OUT:
			err = n.leave()
		case state != pb.RunState_RUN_STATE_ENDING && role == pb.NodeRole_NODE_ROLE_AWAY:
			err = n.join()
		case role == pb.NodeRole_NODE_ROLE_MEMBER:
			err = n.runRound()
		default:
			err = n.await()
		}
	}
	return err
}

// runRound takes part in a round until it ends, and then tries a write with the stale fence.
func (n *node) runRound() (err error) {
	seat := check.Seat{
		Client: n.client.String(), Node: n.view.GetRef(), Ranks: n.offer.GetRanks(), Assignment: n.view.GetAssignment(),
	}
	seat.Called = n.Now()
	var failures []*pb.RankFailure
	if n.view.GetState() == pb.RunState_RUN_STATE_RUNNING {
		n.write(seat.Assignment)
		wake.After(n.working, upTo(n.random, maxRoundLength))
		failures = []*pb.RankFailure{{Rank: seat.Assignment.GetFirstRank(), What: "exited with status 1"}}
	}
	if n.random.IntN(leaveOneIn) == 0 {
		err = n.leave()
	} else {
		report := &pb.ReportRound{Ref: seat.Node, Round: seat.Assignment.GetRound(), Failures: failures}
		err = n.follow(ops.RendezvousCommand(&pb.RendezvousCommand{
			Command: &pb.RendezvousCommand_Report{Report: report},
		}))
	}
	seat.Returned = n.Now()
	seat.WroteLate = err == nil && n.write(seat.Assignment)
	n.record(func() { n.history.Seats = append(n.history.Seats, seat) })
	for err == nil && n.lease != 0 && n.view.GetAssignment().GetRound() == seat.Assignment.GetRound() &&
		n.view.GetRole() == pb.NodeRole_NODE_ROLE_MEMBER {
		err = n.await()
	}
	return err
}

// write reports whether the round's fence let a write through.
func (n *node) write(round *pb.Assignment) bool {
	req := under(roundPrefix+"/"+round.GetNamespace(), ops.Batch(ops.Put([]byte(n.offer.GetHost()), nil, 0)))
	req.Fence = round.GetFence()
	return n.call(n.working, n.client, req).Err == nil
}

func (n *node) join() error {
	join := &pb.JoinRun{Id: "run", Settings: runSettings, Offer: n.offer, Lease: n.lease, Ref: n.view.GetRef()}
	return n.follow(ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: join}}))
}

func (n *node) await() error {
	await := &pb.AwaitView{Ref: n.view.GetRef(), AfterEpoch: n.view.GetEpoch()}
	return n.follow(ops.RendezvousQuery(&pb.RendezvousQuery{Query: &pb.RendezvousQuery_AwaitView{AwaitView: await}}))
}

// follow makes a call whose answer is the node's new view.
func (n *node) follow(req *pb.Request) error {
	o := n.call(n.working, n.client, under(roundPrefix, req))
	n.view = o.Response.GetRendezvous().GetView()
	return o.Err
}

func (n *node) leave() error {
	lease := n.lease
	n.lease = 0
	return n.call(n.working, n.client, ops.Revoke(lease)).Err
}
