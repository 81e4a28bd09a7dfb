package rendezvous

import (
	"cmp"
	"container/list"
	"fmt"

	"github.com/tidwall/btree"

	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Table holds every run and barrier. Query and CheckFence only read it.
type Table struct {
	host Host

	runs    map[token]*run
	current map[string]*run // by path: the latest run to use each id
	rounds  map[token]*run  // by fence: live rounds, and those in a history
	// keptStores has, by path, the run whose ended round still has its store.
	keptStores map[string]*run
	leases     map[int64]*node
	timers     *btree.BTreeG[timer]
	retired    list.List // of *run: ended and without nodes, oldest first

	barriers barriers
	loading  loading

	// roundsEnded is for Tally.
	roundsEnded map[pb.RoundEnding_Cause]int
}

// token is a pb.Token that can be a map's key.
type token struct{ incarnation, serial uint64 }

func tokenOf(t *pb.Token) token { return token{t.GetIncarnation(), t.GetSerial()} }

func (a token) compare(b token) int {
	return cmp.Or(cmp.Compare(a.serial, b.serial), cmp.Compare(a.incarnation, b.incarnation))
}

// timer is a run's next deadline.
type timer struct {
	at  int64
	run token
}

func (a timer) before(b timer) bool {
	return cmp.Or(cmp.Compare(a.at, b.at), a.run.compare(b.run)) < 0
}

// New returns an empty table.
func New(host Host) *Table {
	return &Table{
		host:        host,
		roundsEnded: map[pb.RoundEnding_Cause]int{},
		runs:        map[token]*run{},
		current:     map[string]*run{},
		rounds:      map[token]*run{},
		keptStores:  map[string]*run{},
		leases:      map[int64]*node{},
		timers:      btree.NewBTreeGOptions(timer.before, btree.Options{NoLocks: true}),
		barriers:    barriers{byPath: map[string]*barrier{}, byLease: map[int64]map[*barrier][]int{}},
	}
}

// Apply carries out a command. An error changes nothing.
func (t *Table) Apply(prefix string, cmd *pb.RendezvousCommand) (*pb.RendezvousResult, *pb.Error) {
	if err := validate(prefix, cmd); err != nil {
		return nil, err
	}
	switch cmd := cmd.GetCommand().(type) {
	case *pb.RendezvousCommand_Join:
		return t.join(prefix, cmd.Join)
	case *pb.RendezvousCommand_Report:
		return t.report(prefix, cmd.Report)
	case *pb.RendezvousCommand_Arrive:
		return t.arrive(prefix, cmd.Arrive)
	case *pb.RendezvousCommand_DeleteBarrier:
		if b := t.barriers.byPath[pathOf(prefix, cmd.DeleteBarrier.GetName())]; b != nil {
			t.forgetBarrier(b)
		}
		return &pb.RendezvousResult{}, nil
	}
	return nil, errUnknownKind()
}

// Query answers q. With neither a result nor an error, ask again once topic is woken.
func (t *Table) Query(prefix string, q *pb.RendezvousQuery) (result *pb.RendezvousResult, topic string, err *pb.Error) {
	switch q := q.GetQuery().(type) {
	case *pb.RendezvousQuery_AwaitView:
		return t.awaitView(prefix, q.AwaitView)
	case *pb.RendezvousQuery_AwaitBarrier:
		return t.awaitBarrier(prefix, q.AwaitBarrier)
	case *pb.RendezvousQuery_ListRuns:
		result = t.listRuns(prefix, q.ListRuns)
	case *pb.RendezvousQuery_GetRun:
		result, err = t.getRun(prefix, q.GetRun)
	case *pb.RendezvousQuery_GetBarrier:
		result, err = t.getBarrier(prefix, q.GetBarrier)
	default:
		err = errUnknownKind()
	}
	return result, "", err
}

// LeaseEnded is told of every lease that expires or is revoked.
func (t *Table) LeaseEnded(id int64, expired bool) {
	t.releaseArrivals(id, expired)
	if n := t.leases[id]; n != nil {
		t.depart(n, expired)
		t.advance(n.run)
	}
}

// Expire acts on the deadlines that cluster time has reached.
func (t *Table) Expire() {
	for next, ok := t.timers.Min(); ok && next.at <= t.host.Now(); next, ok = t.timers.Min() {
		t.advance(t.runs[next.run])
	}
}

// HasDeadlines reports whether cluster time has to move for some run's sake.
func (t *Table) HasDeadlines() bool { return t.timers.Len() > 0 }

// CheckFence returns nil while the store of the fence's round is open, and else why the round ended.
func (t *Table) CheckFence(fence *pb.Token) *pb.Error {
	if r := t.rounds[tokenOf(fence)]; r != nil && r.storeOpen() && tokenOf(r.Round.GetFence()) == tokenOf(fence) {
		return nil
	}
	return t.errEnded(fence)
}

func (t *Table) errEnded(fence *pb.Token) *pb.Error {
	if r := t.rounds[tokenOf(fence)]; r != nil {
		for _, e := range r.History {
			if tokenOf(e.GetFence()) == tokenOf(fence) {
				return pb.Errorf(pb.Code_CODE_FENCED, "round %d of run %q has ended: %s", e.GetRound(), r.Id, e.GetSummary())
			}
		}
	}
	return pb.Errorf(pb.Code_CODE_FENCED, "the round has ended")
}

func pathOf(prefix, name string) string { return keyrange.Join(prefix, keyrange.Segment(name)) }

func runTopic(r *run) string { return fmt.Sprint("run/", r.Token.GetSerial()) }

func errUnknownKind() *pb.Error {
	return pb.Errorf(pb.Code_CODE_INVALID, "the rendezvous request is empty, or of a kind that this version does not know")
}
