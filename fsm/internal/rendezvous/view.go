package rendezvous

import (
	"cmp"
	"slices"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// defaultLimit bounds a listing whose request gives no limit.
const defaultLimit = 1000

func limited[T any](items []T, limit uint32) []T {
	return items[:min(len(items), int(cmp.Or(limit, defaultLimit)))]
}

func (t *Table) awaitView(prefix string, q *pb.AwaitView) (*pb.RendezvousResult, string, *pb.Error) {
	r, err := t.findRun(prefix, q.GetRef())
	if err != nil {
		return nil, "", err
	}
	if r.Epoch <= q.GetAfterEpoch() {
		return nil, runTopic(r), nil
	}
	return r.view(q.GetRef().GetNode()), "", nil
}

// view is the run as a node sees it. A node that is no longer in it is away.
func (r *run) view(id uint64) *pb.RendezvousResult {
	view := &pb.NodeView{
		Ref:     &pb.NodeRef{Run: r.Token, Node: id},
		Epoch:   r.Epoch,
		State:   r.State,
		Ending:  r.lastEnding(),
		Outcome: r.Outcome,
		Lost:    slices.Clone(r.Lost),
		Leaving: r.count.leaving > 0,
	}
	if n := r.nodes[id]; n != nil {
		view.Role, view.Reason = n.Role, n.reason()
		if n.inRound() {
			view.Assignment = proto.CloneOf(r.Round)
			view.Assignment.NodeRank, view.Assignment.FirstRank = n.NodeRank, n.FirstRank
		}
		// This spare belongs to the relaunch that has replaced the run, so it must join the new run.
		if n.Round == 0 && r.displaced() {
			view.State = abandoned
		}
	}
	return &pb.RendezvousResult{View: view}
}

// displaced reports whether a new node has ended the run by claiming a lost member's place.
func (r *run) displaced() bool {
	return r.State == failed && r.Superseded && r.Round.GetOutlastsLeases() &&
		r.lastEnding().GetCause() == pb.RoundEnding_CAUSE_NODE_LOST
}

func (n *node) reason() string {
	if n.Role != sittingOut {
		return ""
	}
	return cmp.Or(n.Unfit, n.Benched)
}

func (t *Table) listRuns(prefix string, q *pb.ListRuns) *pb.RendezvousResult {
	scope := string(keyrange.ScopeOf([]byte(prefix)))
	var paths []string
	for path := range t.current {
		if strings.HasPrefix(path, scope) {
			paths = append(paths, path)
		}
	}
	slices.Sort(paths)
	list := &pb.RunList{Total: uint32(len(paths))}
	for _, path := range limited(paths, q.GetLimit()) {
		r := t.current[path]
		list.Runs = append(list.Runs, t.outline(r, r.Prefix[min(len(scope), len(r.Prefix)):]))
	}
	return &pb.RendezvousResult{Runs: list}
}

// outline is a run without its nodes and history; below is the part of its prefix
// that the request did not give.
func (t *Table) outline(r *run, below []byte) *pb.Run {
	outline := &pb.Run{
		Id:           r.Id,
		Prefix:       below,
		Settings:     r.Settings,
		State:        r.State,
		StateMs:      t.host.Now() - r.StateSinceMs,
		Round:        r.Round.GetRound(),
		RoundNodes:   r.Round.GetNodes(),
		WorldSize:    r.Round.GetWorldSize(),
		Restarts:     r.Restarts,
		TotalNodes:   uint32(len(r.nodes)),
		WaitingNodes: uint32(r.count.ready),
		Outcome:      r.Outcome,
	}
	if r.State == running {
		outline.Fence = r.Round.GetFence()
		outline.Namespace = []byte(keyrange.Join(string(below), r.Round.GetNamespace()))
	}
	return outline
}

func (t *Table) getRun(prefix string, q *pb.GetRun) (*pb.RendezvousResult, *pb.Error) {
	r := t.current[pathOf(prefix, q.GetId())]
	if r == nil {
		return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND, "there is no run %q", q.GetId())
	}
	detail := t.outline(r, nil)
	detail.History = slices.Clone(r.History)
	if r.State == forming {
		detail.Awaited = t.awaited(r)
	}
	others := slices.DeleteFunc(r.sorted(), (*node).inRound)
	slices.SortFunc(others, inRankOrder)
	for _, n := range limited(slices.Concat(r.members, others), q.GetNodeLimit()) {
		listed := &pb.RunNode{Offer: n.Offer, Role: n.Role, Reason: n.reason(), SilentMs: t.silence(n), Lost: !n.alive()}
		if n.inRound() {
			listed.NodeRank, listed.FirstRank = n.NodeRank, n.FirstRank
		}
		detail.Nodes = append(detail.Nodes, listed)
	}
	return &pb.RendezvousResult{Run: detail}, nil
}
