// Package runview describes runs for people and scripts: it asks the cluster, and
// returns plain values whose JSON is that of "muster rdzv --json".
package runview

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/lists"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Run is a run in outline.
type Run struct {
	ID     string `json:"id"`
	Prefix string `json:"prefix"`
	State  string `json:"state"`
	// StateMs is how long it has been in that state.
	StateMs int64 `json:"state_ms"`
	// Round is the latest to have formed, with RoundNodes nodes and WorldSize ranks.
	Round        uint64 `json:"round"`
	RoundNodes   uint32 `json:"round_nodes"`
	WorldSize    uint32 `json:"world_size"`
	MinNodes     uint32 `json:"min_nodes"`
	MaxNodes     uint32 `json:"max_nodes"`
	TotalNodes   uint32 `json:"total_nodes"`
	WaitingNodes uint32 `json:"waiting_nodes"`
	Restarts     uint32 `json:"restarts"`
	MaxRestarts  uint32 `json:"max_restarts"`
	Namespace    string `json:"namespace,omitempty"`
	Outcome      string `json:"outcome,omitempty"`
}

// Detail is a run in full.
type Detail struct {
	Run
	Awaited string    `json:"awaited,omitempty"`
	Nodes   []Node    `json:"nodes"`
	Blocked []Blocked `json:"blocked"`
	// UnlistedWaits are those that the limit kept out of Blocked.
	UnlistedWaits int64    `json:"unlisted_waits"`
	History       []Ending `json:"history"`
}

// Node is one node of a run. NodeRank and FirstRank are set if it is in the round.
type Node struct {
	Host      string  `json:"host"`
	Address   string  `json:"address"`
	Role      string  `json:"role"`
	Reason    string  `json:"reason,omitempty"`
	NodeRank  *uint32 `json:"node_rank,omitempty"`
	FirstRank *uint32 `json:"first_rank,omitempty"`
	Ranks     uint32  `json:"ranks"`
	SilentMs  int64   `json:"silent_ms"`
	Lost      bool    `json:"lost"`
	// ClaimedRank is the node rank that it asked for, if any.
	ClaimedRank *uint32 `json:"-"`
}

// Blocked is a key of the round, and the hosts that wait for it, longest first.
type Blocked struct {
	Key   string   `json:"key"`
	Hosts []Waiter `json:"hosts"`
}

// Waiter is one host's waits for one key. BlockedMs is that of the longest.
type Waiter struct {
	Host      string `json:"host"`
	Waits     int    `json:"waits"`
	BlockedMs int64  `json:"blocked_ms"`
}

// Ending is why a round ended.
type Ending struct {
	Round    uint64    `json:"round"`
	Nodes    uint32    `json:"nodes"`
	LastedMs int64     `json:"lasted_ms"`
	Cause    string    `json:"cause"`
	Summary  string    `json:"summary"`
	Failures []Failure `json:"failures"`
}

// Failure is a rank that failed. The likeliest cause comes first, and alone has LastLines.
type Failure struct {
	Rank      uint32 `json:"rank"`
	Host      string `json:"host"`
	What      string `json:"what"`
	LastLines string `json:"last_lines,omitempty"`
}

// List returns at most limit runs, and how many there are.
func List(ctx context.Context, store backend.Backend, limit uint32) (runs []Run, total int, err error) {
	query := &pb.RendezvousQuery_ListRuns{ListRuns: &pb.ListRuns{Limit: limit}}
	resp, err := store.Do(ctx, ops.RendezvousQuery(&pb.RendezvousQuery{Query: query}))
	list := resp.GetRendezvous().GetRuns()
	return lists.Map(list.GetRuns(), outline), int(list.GetTotal()), err
}

// Show returns the latest run with this id, with at most limit nodes and limit waits.
func Show(ctx context.Context, store backend.Backend, id string, limit uint32) (Detail, error) {
	query := &pb.RendezvousQuery_GetRun{GetRun: &pb.GetRun{Id: id, NodeLimit: limit}}
	resp, err := store.Do(ctx, ops.RendezvousQuery(&pb.RendezvousQuery{Query: query}))
	if err != nil {
		return Detail{}, err
	}
	run := resp.GetRendezvous().GetRun()
	var waits *pb.WaitList
	if run.GetState() == pb.RunState_RUN_STATE_RUNNING {
		resp, err := store.Do(ctx,
			&pb.Request{Prefix: run.GetNamespace(), Body: &pb.Request_ListWaits{ListWaits: &pb.ListWaits{Limit: limit}}})
		if err != nil {
			return Detail{}, err
		}
		waits = resp.GetWaits()
	}
	return detail(run, waits), nil
}

func outline(run *pb.Run) Run {
	return Run{
		ID: run.GetId(), Prefix: string(run.GetPrefix()), State: word(run.GetState(), "RUN_STATE_"),
		StateMs: run.GetStateMs(), Round: run.GetRound(),
		RoundNodes: run.GetRoundNodes(), WorldSize: run.GetWorldSize(),
		MinNodes: run.GetSettings().GetMinNodes(), MaxNodes: run.GetSettings().GetMaxNodes(),
		TotalNodes: run.GetTotalNodes(), WaitingNodes: run.GetWaitingNodes(),
		Restarts: run.GetRestarts(), MaxRestarts: run.GetSettings().GetMaxRestarts(),
		Namespace: string(run.GetNamespace()), Outcome: run.GetOutcome(),
	}
}

func detail(run *pb.Run, waits *pb.WaitList) Detail {
	nodes := lists.Map(run.GetNodes(), func(n *pb.RunNode) Node { return node(n, run.GetState()) })
	return Detail{
		Run: outline(run), Awaited: run.GetAwaited(), Nodes: nodes, History: lists.Map(run.GetHistory(), ending),
		Blocked: byKey(waits.GetBlocked(), nodes), UnlistedWaits: waits.GetTotal() - int64(len(waits.GetBlocked())),
	}
}

func node(n *pb.RunNode, state pb.RunState) Node {
	shown := Node{
		Host: n.GetOffer().GetHost(), Address: n.GetOffer().GetAddress(), Ranks: n.GetOffer().GetRanks(),
		Role: word(n.GetRole(), "NODE_ROLE_"), Reason: n.GetReason(), SilentMs: n.GetSilentMs(), Lost: n.GetLost(),
	}
	if offer := n.GetOffer(); offer != nil {
		shown.ClaimedRank = offer.NodeRank
	}
	switch role := n.GetRole(); {
	case role == pb.NodeRole_NODE_ROLE_MEMBER, role == pb.NodeRole_NODE_ROLE_FINISHED:
		shown.NodeRank, shown.FirstRank = new(n.GetNodeRank()), new(n.GetFirstRank())
	case role == pb.NodeRole_NODE_ROLE_WAITING && state == pb.RunState_RUN_STATE_RUNNING:
		shown.Role = "spare"
	}
	return shown
}

func ending(e *pb.RoundEnding) Ending {
	return Ending{
		Round: e.GetRound(), Nodes: e.GetNodes(), LastedMs: e.GetLastedMs(), Cause: word(e.GetCause(), "CAUSE_"),
		Summary: e.GetSummary(),
		Failures: lists.Map(e.GetFailures(), func(f *pb.RankFailure) Failure {
			return Failure{f.GetRank(), f.GetHost(), f.GetWhat(), f.GetLastLines()}
		}),
	}
}

// byKey groups waits that come longest first, and keeps that order.
func byKey(waits []*pb.WaitList_Blocked, nodes []Node) []Blocked {
	hostAt := hostsByAddress(nodes)
	keys, keyIndex, hostIndex := []Blocked{}, map[string]int{}, map[[2]string]int{}
	for _, wait := range waits {
		key := string(wait.GetKey())
		host := cmp.Or(hostAt[wait.GetWaiter()], wait.GetWaiter(), "an unnamed host")
		if _, seen := keyIndex[key]; !seen {
			keyIndex[key] = len(keys)
			keys = append(keys, Blocked{Key: key})
		}
		blocked := &keys[keyIndex[key]]
		pair := [2]string{key, host}
		if _, seen := hostIndex[pair]; !seen {
			hostIndex[pair] = len(blocked.Hosts)
			blocked.Hosts = append(blocked.Hosts, Waiter{Host: host, BlockedMs: wait.GetBlockedMs()})
		}
		blocked.Hosts[hostIndex[pair]].Waits++
	}
	return keys
}

// hostsByAddress maps addresses, by which a proxy knows remote clients, to hosts. An address that
// nodes of several names share has no name.
func hostsByAddress(nodes []Node) map[string]string {
	hosts := map[string]string{}
	for _, n := range nodes {
		if other, taken := hosts[n.Address]; taken && other != n.Host {
			n.Host = ""
		}
		hosts[n.Address] = n.Host
	}
	return hosts
}

func word(value fmt.Stringer, prefix string) string {
	return strings.ToLower(strings.TrimPrefix(value.String(), prefix))
}
