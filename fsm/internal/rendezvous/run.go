package rendezvous

import (
	"cmp"
	"container/list"
	"maps"
	"slices"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A run cycles through FORMING, RUNNING and ENDING until it reaches one of the last three.
const (
	forming   = pb.RunState_RUN_STATE_FORMING
	running   = pb.RunState_RUN_STATE_RUNNING
	ending    = pb.RunState_RUN_STATE_ENDING
	succeeded = pb.RunState_RUN_STATE_SUCCEEDED
	failed    = pb.RunState_RUN_STATE_FAILED
	abandoned = pb.RunState_RUN_STATE_ABANDONED
)

const (
	away       = pb.NodeRole_NODE_ROLE_AWAY
	waiting    = pb.NodeRole_NODE_ROLE_WAITING
	sittingOut = pb.NodeRole_NODE_ROLE_SITTING_OUT
	member     = pb.NodeRole_NODE_ROLE_MEMBER
	finished   = pb.NodeRole_NODE_ROLE_FINISHED
)

// run is a stored record, which changes in place, and indexes that are derived from the records. The messages that a
// record points to are shared with results, so they are replaced and never changed.
type run struct {
	*logpb.RunRecord
	nodes    map[uint64]*node
	claims   map[uint32]*node // by the node rank asked for
	members  []*node          // the members by node rank, while RUNNING or ENDING
	count    nodeCounts
	barriers map[*barrier]struct{}
	timer    *timer
	retired  *list.Element
}

// node stays in its run until its lease ends, or its round if that is later.
type node struct {
	*logpb.NodeRecord
	run   *run
	order string // see orderKey
}

// nodeCounts lets each join and report decide in constant time whether the run moves on.
type nodeCounts struct {
	alive      int // with a lease
	ready      int // waiting
	reserves   int // sitting out after failures, but used if there are too few others
	expected   int // expected to join again since a round ended
	returning  int // expected, and members of the last round
	members    int // in the round and alive, finished or not
	working    int // members that have not finished, alive or not
	lost       int // working, but without a lease
	unanswered int // members, alive, that have not reported the round's end
	stopping   int // stopping their ranks, which keeps the ended round's store open
	leaving    int // stopping, in order to leave
}

func newRun(record *logpb.RunRecord) *run {
	return &run{RunRecord: record, nodes: map[uint64]*node{}, claims: map[uint32]*node{},
		barriers: map[*barrier]struct{}{}}
}

func (r *run) path() string { return pathOf(string(r.Prefix), r.Id) }

func (r *run) over() bool { return r.State >= succeeded }

// outlastsLeases reports whether an expired lease leaves the round running. Such a job could not restart, so ending
// the round could only kill ranks that may be healthy.
func (r *run) outlastsLeases() bool {
	return r.Settings.GetMinNodes() == r.Settings.GetMaxNodes() && r.Restarts >= r.Settings.GetMaxRestarts()
}

// willFail reports whether the run will fail once its members have reported.
func (r *run) willFail() bool {
	return r.State == ending && r.lastEnding().GetCause() != pb.RoundEnding_CAUSE_GROWTH &&
		r.Restarts >= r.Settings.GetMaxRestarts()
}

func (r *run) lastEnding() *pb.RoundEnding {
	if len(r.History) == 0 {
		return nil
	}
	return r.History[len(r.History)-1]
}

// sorted returns the nodes in the order in which they first joined.
func (r *run) sorted() []*node {
	return slices.SortedFunc(maps.Values(r.nodes), func(a, b *node) int { return cmp.Compare(a.Id, b.Id) })
}

func (n *node) alive() bool { return n.Lease != 0 }

func (n *node) inRound() bool { return n.Role == member || n.Role == finished }

func (n *node) reserve() bool { return n.Role == sittingOut && n.Unfit == "" }

// inLastRound reports whether the node was in the run's latest round.
func (n *node) inLastRound() bool { return n.Round != 0 && n.Round == n.run.Round.GetRound() }

// change edits a node, and updates its run's counts and claims.
func (n *node) change(edit func()) {
	n.addToCounts(-1)
	edit()
	n.addToCounts(+1)
}

func (n *node) addToCounts(delta int) {
	count := func(total *int, applies bool) {
		if applies {
			*total += delta
		}
	}
	c := &n.run.count
	count(&c.alive, n.alive())
	count(&c.ready, n.Role == waiting)
	count(&c.reserves, n.reserve())
	count(&c.expected, n.Expected)
	count(&c.returning, n.Expected && n.inLastRound())
	count(&c.members, n.inRound() && n.alive())
	count(&c.working, n.Role == member)
	count(&c.lost, n.Role == member && !n.alive())
	count(&c.unanswered, n.inRound() && n.alive() && !n.Answered)
	count(&c.stopping, n.Stopping)
	count(&c.leaving, n.Leaving)

	// A node that is away or unfit holds no claim, so its replacement need not
	// wait for its lease to run out.
	if n.Offer.NodeRank != nil && n.Role != away && n.Unfit == "" {
		if delta > 0 {
			n.run.claims[n.Offer.GetNodeRank()] = n
		} else {
			delete(n.run.claims, n.Offer.GetNodeRank())
		}
	}
}

func (t *Table) addRun(r *run) {
	t.runs[tokenOf(r.Token)] = r
	if r.Superseded {
		return
	}
	if earlier := t.current[r.path()]; earlier != nil {
		earlier.Superseded = true
	}
	t.current[r.path()] = r
}

func (t *Table) addNode(r *run, record *logpb.NodeRecord) *node {
	n := &node{NodeRecord: record, run: r}
	n.order = n.orderKey()
	r.nodes[n.Id] = n
	n.addToCounts(+1)
	if n.alive() {
		t.leases[n.Lease] = n
	}
	return n
}

func (r *run) remove(n *node) {
	n.addToCounts(-1)
	delete(r.nodes, n.Id)
}

// enter moves the run to a state, and tells its nodes.
func (t *Table) enter(r *run, state pb.RunState) {
	r.State, r.StateSinceMs = state, t.host.Now()
	r.CountdownMs, r.RollCallMs = nil, nil
	t.announce(r)
}

func (t *Table) announce(r *run) {
	r.Epoch++
	t.host.Wake(runTopic(r))
}

// advance makes every state change that the run's nodes and the time allow, and sets its timer.
// Every change to a run ends with it.
func (t *Table) advance(r *run) {
	for {
		state := r.State
		switch state {
		case forming:
			t.advanceForming(r)
		case running:
			t.advanceRunning(r)
		case ending:
			if r.count.unanswered == 0 || t.host.Now() >= r.StateSinceMs+reportMillis {
				t.finishEnding(r)
			}
		}
		if r.State == state {
			break
		}
	}
	t.index(r)
	for t.retired.Len() > keptRuns {
		t.forgetRun(t.retired.Front().Value.(*run))
	}
}

// index sets the run's timer, and lists the run as retired if it has ended and has no nodes.
func (t *Table) index(r *run) {
	if r.timer != nil {
		t.timers.Delete(*r.timer)
		r.timer = nil
	}
	if at, ok := r.deadline(); ok {
		r.timer = &timer{at, tokenOf(r.Token)}
		t.timers.Set(*r.timer)
	}
	switch retire := r.over() && len(r.nodes) == 0; {
	case retire && r.retired == nil:
		r.retired = t.retired.PushBack(r)
	case !retire && r.retired != nil:
		t.retired.Remove(r.retired)
		r.retired = nil
	}
}

func (r *run) deadline() (at int64, ok bool) {
	switch r.State {
	case ending:
		return r.StateSinceMs + reportMillis, true
	case forming:
		at = r.joinDeadline()
		if r.CountdownMs != nil {
			at = min(at, r.formsAt())
		}
		if r.RollCallMs != nil {
			at = min(at, r.GetRollCallMs())
		}
		return at, true
	}
	return r.GetCountdownMs(), r.CountdownMs != nil
}

func (r *run) joinDeadline() int64 { return r.StateSinceMs + r.Settings.GetJoinTimeoutMs() }

// countDown starts the run's countdown unless it is under way, and reports
// whether it has run out.
func (t *Table) countDown(r *run, millis int64) bool {
	if r.CountdownMs == nil {
		r.CountdownMs = new(t.host.Now() + millis)
	}
	return t.host.Now() >= r.GetCountdownMs()
}

func (t *Table) forgetRun(r *run) {
	t.retired.Remove(r.retired)
	delete(t.runs, tokenOf(r.Token))
	if !r.Superseded {
		delete(t.current, r.path())
	}
	for _, e := range r.History {
		delete(t.rounds, tokenOf(e.GetFence()))
	}
	t.host.Wake(runTopic(r))
}
