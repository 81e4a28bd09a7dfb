package rendezvous

import (
	"cmp"
	"fmt"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/muster/muster/proto/muster/v1"
)

func (t *Table) report(prefix string, report *pb.ReportRound) (*pb.RendezvousResult, *pb.Error) {
	r, err := t.findRun(prefix, report.GetRef())
	if err != nil {
		return nil, err
	}
	n := r.nodes[report.GetRef().GetNode()]
	if n == nil || !n.inRound() || n.Round != report.GetRound() || n.Answered {
		return r.view(report.GetRef().GetNode()), nil
	}
	failures := report.GetFailures()
	for _, f := range failures {
		if f.GetRank() < n.FirstRank || f.GetRank() > n.lastRank() {
			return nil, pb.Errorf(pb.Code_CODE_INVALID,
				"%s reports a failure of rank %d, which is not its own", n.label(), f.GetRank())
		}
	}

	switch {
	case r.State == ending:
	case len(failures) > 0 && failures[0].GetKind() == pb.RankFailure_KIND_EXITED:
		t.endRound(r, &pb.RoundEnding{Cause: pb.RoundEnding_CAUSE_RANK_FAILED})
	case len(failures) > 0:
		t.endRound(r, &pb.RoundEnding{Cause: pb.RoundEnding_CAUSE_RANK_STALLED})
	case report.GetSucceeded():
		n.change(func() { n.Role = finished })
	case report.GetLeaving() && n.KeepStore:
		// A collective save needs every rank, so the other nodes must stop theirs now.
		t.endRound(r, &pb.RoundEnding{Cause: pb.RoundEnding_CAUSE_NODE_LEFT, Node: n.label()})
	}
	if r.State == ending {
		n.change(func() { n.Answered = true })
		r.addFailures(n, failures)
		if report.GetLeaving() {
			n.change(func() { n.Leaving = n.Stopping })
			r.blameDeparture(n, pb.RoundEnding_CAUSE_NODE_LEFT)
		}
	}
	t.advance(r)
	return r.view(n.Id), nil
}

// addFailures keeps the likeliest causes. The first report to arrive may not have the cause: when one rank dies or
// freezes, its peers soon fail or stall too.
func (r *run) addFailures(n *node, failures []*pb.RankFailure) {
	if len(failures) == 0 {
		return
	}
	r.editEnding(func(e *pb.RoundEnding) {
		for _, f := range failures {
			f = proto.CloneOf(f)
			f.Host = n.Offer.GetHost()
			e.Failures = append(e.Failures, f)
		}
		slices.SortStableFunc(e.Failures, func(a, b *pb.RankFailure) int {
			return cmp.Or(first(frozen(a), frozen(b)), cmp.Compare(a.GetAtUnixMicros(), b.GetAtUnixMicros()))
		})
		e.Failures = slices.Clone(e.Failures[:min(len(e.Failures), keptFailures)])
		for _, f := range e.Failures[1:] {
			f.LastLines = ""
		}
	})
}

func frozen(f *pb.RankFailure) bool { return f.GetKind() == pb.RankFailure_KIND_FROZEN }

func blamesRank(e *pb.RoundEnding) bool {
	return e.GetCause() == pb.RoundEnding_CAUSE_RANK_FAILED || e.GetCause() == pb.RoundEnding_CAUSE_RANK_STALLED
}

// blameDeparture names a member that leaves or is lost while its round is ending as the cause. The ranks that failed
// had only lost their peer.
func (r *run) blameDeparture(n *node, cause pb.RoundEnding_Cause) {
	if blamesRank(r.lastEnding()) {
		r.editEnding(func(e *pb.RoundEnding) { e.Cause, e.Node = cause, n.label() })
	}
}

// editEnding replaces the latest ending with an edited copy.
func (r *run) editEnding(edit func(*pb.RoundEnding)) {
	e := proto.CloneOf(r.lastEnding())
	edit(e)
	e.Summary = summarize(e)
	r.History[len(r.History)-1] = e
}

func (t *Table) advanceRunning(r *run) {
	size := r.Round.GetNodes()
	grown := r.sizeWith(int(size) + r.count.ready)
	switch {
	case r.count.working == 0:
		t.endRound(r, &pb.RoundEnding{Cause: pb.RoundEnding_CAUSE_SUCCEEDED})
		t.finish(r, succeeded, "")
	case r.count.working == r.count.lost:
		// Lost members may only be cut off from the cluster, so the round waits for them.
		if !r.awaitsLostMembers() || t.countDown(r, r.Settings.GetJoinTimeoutMs()) {
			lost := r.nameMembers(func(n *node) bool { return n.Role == member })
			t.endRound(r, &pb.RoundEnding{Cause: pb.RoundEnding_CAUSE_NODE_LOST, Node: lost})
			t.finish(r, abandoned, "nothing more was heard from "+lost)
		}
	// Once a member has finished, the job is too near its end to start again.
	case grown > size && r.count.working == int(size):
		if grown == r.sizeWith(maxNodes) || t.countDown(r, r.Settings.GetLastCallMs()) {
			t.endRound(r, &pb.RoundEnding{Cause: pb.RoundEnding_CAUSE_GROWTH})
		}
	default:
		r.CountdownMs = nil
	}
}

// endRound deletes the round's barriers, and closes its store unless that is kept.
func (t *Table) endRound(r *run, e *pb.RoundEnding) {
	e.Round, e.Fence, e.Nodes = r.Round.GetRound(), r.Round.GetFence(), r.Round.GetNodes()
	e.LastedMs = t.host.Now() - r.StateSinceMs
	e.Summary = summarize(e)
	t.roundsEnded[e.GetCause()]++
	if len(r.History) == keptEndings {
		delete(t.rounds, tokenOf(r.History[0].GetFence()))
		r.History = slices.Delete(r.History, 0, 1)
	}
	r.History = append(r.History, e)
	r.Lost = nil
	t.enter(r, ending)
	t.keepOrCloseStore(r)
	for _, b := range sortBarriers(r.barriers) {
		t.forgetBarrier(b)
	}
}

// finishEnding records the final cause of an ended round, and then either fails the run or begins to form the next round.
func (t *Table) finishEnding(r *run) {
	if r.count.unanswered > 0 {
		r.editEnding(func(e *pb.RoundEnding) {
			e.Silent = r.nameMembers(func(n *node) bool { return n.alive() && !n.Answered })
		})
	}
	if r.willFail() {
		outcome := r.lastEnding().GetSummary()
		if r.Restarts > 0 {
			outcome += fmt.Sprintf(", and no restarts are left of %d", r.Restarts)
		}
		t.finish(r, failed, outcome)
		return
	}
	r.benchIfFailedTwice()
	r.WaitedMs = t.host.Now() - r.StateSinceMs
	if r.lastEnding().GetCause() == pb.RoundEnding_CAUSE_GROWTH {
		// The last call was made while the round still ran.
		r.TargetNodes = max(r.sizeWith(r.count.members+r.count.ready), r.minSize())
		// If the next round formed without a slow new node, that node would end it too, again and again.
		r.RegroupUntilMs = t.host.Now() + r.Settings.GetJoinTimeoutMs()
	} else {
		r.RegroupUntilMs = t.host.Now() + regroupMillis
		// There is no second last call, since a node that comes later grows the job without spending a restart.
		r.TargetNodes = r.minSize()
		r.Restarts++
	}
	r.requireRejoin()
	t.enter(r, forming)
	r.RollCallMs = new(t.host.Now() + reportMillis)
}

// benchIfFailedTwice makes a node sit out if it was first to fail in two rounds in a row, and a spare is waiting.
func (r *run) benchIfFailedTwice() {
	e := r.lastEnding()
	suspect := r.Suspect
	r.Suspect = 0
	// A member that has gone silent is the likelier cause.
	if !blamesRank(e) || e.GetSilent() != "" {
		return
	}
	n := r.memberOf(e.GetFailures()[0].GetRank())
	r.Suspect = n.Id
	if n.Id == suspect && r.count.ready+r.count.expected > 0 {
		n.Benched = fmt.Sprintf("it was first to fail in rounds %d and %d", e.GetRound()-1, e.GetRound())
	}
}

// memberOf returns the member that runs a rank.
func (r *run) memberOf(rank uint32) *node {
	i, _ := slices.BinarySearchFunc(r.members, rank,
		func(n *node, rank uint32) int { return cmp.Compare(n.lastRank(), rank) })
	return r.members[i]
}

func (n *node) lastRank() uint32 { return n.FirstRank + n.Offer.GetRanks() - 1 }

// requireRejoin makes every node join again, spares too, so that each has a new health check and port.
func (r *run) requireRejoin() {
	for _, n := range r.nodes {
		if n.alive() {
			n.change(func() {
				n.Confirmed = n.Confirmed && n.Expected
				n.Expected = n.Expected || n.Answered || n.Role == waiting
				n.Role = away
			})
		} else {
			r.remove(n)
		}
	}
	r.members = nil
}

func (t *Table) finish(r *run, state pb.RunState, outcome string) {
	r.requireRejoin()
	r.Outcome = outcome
	t.enter(r, state)
}
