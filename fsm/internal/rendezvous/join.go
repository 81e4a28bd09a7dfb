package rendezvous

import (
	"fmt"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (t *Table) join(prefix string, join *pb.JoinRun) (*pb.RendezvousResult, *pb.Error) {
	if _, alive := t.host.LeaseRenewedAt(join.GetLease()); !alive {
		return nil, errNoLease(join.GetLease())
	}
	r, n, err := t.findJoiner(prefix, join)
	if err != nil {
		return nil, err
	}
	if r != nil && r.over() && (!r.Revivable || r.Superseded) {
		return r.view(join.GetRef().GetNode()), nil
	}
	// A full store refuses only new nodes, so that the others can go on to their next round.
	if n == nil {
		if err := t.host.CheckRoom(); err != nil {
			return nil, err
		}
	}
	displaced, err := t.admit(r, n, join)
	if err != nil {
		return nil, err
	}

	if displaced != nil {
		t.endRound(r, &pb.RoundEnding{Cause: pb.RoundEnding_CAUSE_NODE_LOST, Node: displaced.label()})
		t.advance(r)
		r = nil
	}
	switch {
	case r == nil:
		r = t.startRun(prefix, join)
	case r.over():
		r.Revivable, r.Outcome = false, ""
		t.enter(r, forming)
	}
	if n == nil {
		if r.State == forming && r.sizeWith(r.count.ready+r.count.expected) < r.minSize() {
			// A run that needs new nodes to reach its minimum size makes the last call again.
			r.TargetNodes = r.sizeWith(maxNodes)
		}
		r.LastNode++
		n = t.addNode(r, &logpb.NodeRecord{Id: r.LastNode, Offer: join.GetOffer()})
	}
	t.leases[join.GetLease()] = n
	if join.GetLeaseOnly() {
		t.awaitSavingRanks(n)
	} else {
		t.ranksGone(n)
	}
	n.KeepStore = join.GetKeepStore() && t.host.Version() >= 2
	n.change(func() { n.recordJoin(join) })
	t.advance(r)
	return r.view(n.Id), nil
}

func (n *node) recordJoin(join *pb.JoinRun) {
	n.Lease = join.GetLease()
	switch {
	case n.inRound():
	case join.GetLeaseOnly():
		if n.Role == away && (n.Expected || n.Unfit == "" && n.Benched == "") {
			n.Expected, n.Confirmed = true, true
		}
	case n.run.State == ending:
		// Every node has to join again once the run has left ENDING.
		n.Expected = join.GetUnfit() == "" && n.Benched == ""
		n.Confirmed = false
	default:
		n.Offer, n.Unfit = join.GetOffer(), join.GetUnfit()
		n.Role, n.Expected = waiting, false
		n.order = n.orderKey()
		if n.Unfit != "" || n.Benched != "" {
			n.Role = sittingOut
		}
	}
}

// findJoiner returns the run that a join is for and the node that sent it, or
// nil for one that is new.
func (t *Table) findJoiner(prefix string, join *pb.JoinRun) (*run, *node, *pb.Error) {
	path := pathOf(prefix, join.GetId())
	holder := t.leases[join.GetLease()]
	r, n := t.current[path], holder
	switch {
	case join.GetRef() != nil:
		var err *pb.Error
		if r, err = t.findRun(prefix, join.GetRef()); err != nil {
			return nil, nil, err
		}
		n = r.nodes[join.GetRef().GetNode()]
		if n == nil && holder != nil && holder.run == r {
			n = holder
		}
	case holder != nil:
		r = holder.run
	case r != nil && (r.over() || r.willFail()):
		r = nil
	}
	switch {
	case r != nil && r.path() != path, holder != nil && holder != n:
		return nil, nil, pb.Errorf(pb.Code_CODE_CONFLICT,
			"the lease or reference belongs to another node or run; give each node a lease of its own")
	case n != nil && n.alive() && n != holder:
		return nil, nil, pb.Errorf(pb.Code_CODE_CONFLICT, "%s is still in run %q under lease %d", n.label(), r.Id, n.Lease)
	}
	return r, n, nil
}

func (t *Table) findRun(prefix string, ref *pb.NodeRef) (*run, *pb.Error) {
	r := t.runs[tokenOf(ref.GetRun())]
	if r == nil || string(r.Prefix) != prefix {
		return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND, "the cluster no longer knows this run")
	}
	return r, nil
}

// admit checks a join against its run. If a new node claims the rank of a lost member whose round is still running,
// it returns that member.
func (t *Table) admit(r *run, n *node, join *pb.JoinRun) (displaced *node, err *pb.Error) {
	if r != nil && n == nil && join.GetRef() == nil {
		displaced = r.displacedBy(join)
	}
	if r == nil || displaced != nil {
		if len(t.runs) >= maxRuns {
			return nil, pb.Errorf(pb.Code_CODE_TOO_LARGE, "the cluster already has %d runs, which is its limit", maxRuns)
		}
		return displaced, nil
	}
	offer := join.GetOffer()
	if theirs, ours := disagreement(r.Settings, join.GetSettings()); theirs != ours {
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT,
			"%s has %s, but %s started run %q with %s; make them agree, or use another run id",
			describe(offer), ours, r.Founder, r.Id, theirs)
	}
	if n == nil && len(r.nodes) >= maxNodes {
		return nil, pb.Errorf(pb.Code_CODE_TOO_LARGE, "run %q already has %d nodes, which is the limit", r.Id, maxNodes)
	}
	if holder := r.claimant(offer); holder != nil && holder != n && r.State != ending && !join.GetLeaseOnly() {
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT,
			"%s claims node rank %d of run %q, which %s holds (%s); give each node its own rank",
			describe(offer), offer.GetNodeRank(), r.Id, describe(holder.Offer), t.heartbeat(holder))
	}
	return nil, nil
}

func (r *run) claimant(offer *pb.NodeOffer) *node {
	if offer.NodeRank == nil {
		return nil
	}
	return r.claims[offer.GetNodeRank()]
}

func (r *run) displacedBy(join *pb.JoinRun) *node {
	// When every member is lost, any new node is treated as a relaunch of the job.
	allLost := r.count.members == 0
	if r.State != running || r.count.lost == 0 || join.GetUnfit() != "" && !allLost {
		return nil
	}
	candidates := r.members
	if join.GetOffer().NodeRank != nil && !allLost {
		candidates = []*node{r.claimant(join.GetOffer())}
	}
	for _, n := range candidates {
		if n != nil && n.Role == member && !n.alive() {
			return n
		}
	}
	return nil
}

// disagreement describes the first setting in which a and b differ.
func disagreement(a, b *pb.RunSettings) (inA, inB string) {
	for _, setting := range []func(*pb.RunSettings) string{
		func(s *pb.RunSettings) string { return fmt.Sprintf("--nnodes %d:%d", s.GetMinNodes(), s.GetMaxNodes()) },
		func(s *pb.RunSettings) string { return fmt.Sprint("--node-multiple ", multiple(s)) },
		func(s *pb.RunSettings) string { return fmt.Sprint("--max-restarts ", s.GetMaxRestarts()) },
		func(s *pb.RunSettings) string {
			if s.GetLocalStore() {
				return "--store local"
			}
			return "--store rank0"
		},
		func(s *pb.RunSettings) string {
			if s.GetLoopback() {
				return "a loopback address (see --advertise-addr)"
			}
			return "an address that other hosts can reach"
		},
	} {
		if inA, inB = setting(a), setting(b); inA != inB {
			break
		}
	}
	return inA, inB
}

func (t *Table) startRun(prefix string, join *pb.JoinRun) *run {
	r := newRun(&logpb.RunRecord{
		Token:       t.host.NewToken(),
		Prefix:      []byte(prefix),
		Id:          join.GetId(),
		Settings:    join.GetSettings(),
		Founder:     describe(join.GetOffer()),
		TargetNodes: roundDown(join.GetSettings(), join.GetSettings().GetMaxNodes()),
	})
	t.addRun(r)
	t.enter(r, forming)
	return r
}

// depart removes a node whose lease has ended.
func (t *Table) depart(n *node, expired bool) {
	r := n.run
	delete(t.leases, n.Lease)
	t.ranksGone(n)
	if !n.inRound() {
		r.remove(n)
		return
	}
	n.change(func() { n.Lease = 0 })
	if n.Role == finished {
		return
	}
	cause := pb.RoundEnding_CAUSE_NODE_LEFT
	if expired {
		cause = pb.RoundEnding_CAUSE_NODE_LOST
	}
	switch {
	case r.State == running && expired && r.outlastsLeases():
		t.failBarriers(r, n.label()+" was lost: its lease expired")
		// Telling every node of every loss would take quadratic time.
		if len(r.Lost) < namedNodes {
			r.Lost = append(r.Lost, n.label())
			t.announce(r)
		}
	case r.State == running:
		t.endRound(r, &pb.RoundEnding{Cause: cause, Node: n.label()})
	case !n.Answered:
		r.blameDeparture(n, cause)
	}
}

func errNoLease(id int64) *pb.Error {
	return pb.Errorf(pb.Code_CODE_LEASE_NOT_FOUND, "lease %d has ended, or was never granted", id)
}
