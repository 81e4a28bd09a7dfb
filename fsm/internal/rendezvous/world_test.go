package rendezvous

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

// host is the rest of the state machine, and remembers what it was told.
type host struct {
	now     int64
	serial  uint64
	renewed map[int64]int64
	deleted []string
	woken   []string
	version uint32
}

func (h *host) Now() int64      { return h.now }
func (h *host) Version() uint32 { return h.version }

func (h *host) LeaseRenewedAt(id int64) (int64, bool) {
	at, alive := h.renewed[id]
	return at, alive
}

func (h *host) NewToken() *pb.Token {
	h.serial++
	return &pb.Token{Incarnation: 7, Serial: h.serial}
}

func (h *host) CheckRoom() *pb.Error { return nil }

func (h *host) DeletePrefix(prefix string) { h.deleted = append(h.deleted, prefix) }
func (h *host) Wake(topic string)          { h.woken = append(h.woken, topic) }

func (h *host) clone() *host {
	return &host{h.now, h.serial, maps.Clone(h.renewed), slices.Clone(h.deleted), slices.Clone(h.woken), h.version}
}

const (
	lastCall    = 10_000
	joinTimeout = 600_000
)

// world is a table with one run id, "job", below the prefix "team".
type world struct {
	*Table
	*host
	t         require.TestingT
	settings  *pb.RunSettings
	lastLease int64
}

func newWorld(t require.TestingT, least, most, restarts uint32) *world {
	h := &host{renewed: map[int64]int64{}, version: 2}
	return &world{Table: New(h), host: h, t: t, settings: &pb.RunSettings{
		MinNodes: least, MaxNodes: most, MaxRestarts: restarts, LastCallMs: lastCall, JoinTimeoutMs: joinTimeout,
	}}
}

func (w *world) grant() int64 {
	w.lastLease++
	w.renewed[w.lastLease] = w.now
	return w.lastLease
}

func (w *world) endLease(id int64, expired bool) {
	delete(w.renewed, id)
	w.LeaseEnded(id, expired)
}

func (w *world) pass(millis int64) {
	w.now += millis
	w.Expire()
}

func (w *world) ask(q *pb.RendezvousQuery) *pb.RendezvousResult {
	result, _, err := w.Query("team", q)
	require.Nil(w.t, err)
	return result
}

func (w *world) run() *pb.Run {
	return w.ask(&pb.RendezvousQuery{Query: &pb.RendezvousQuery_GetRun{GetRun: &pb.GetRun{Id: "job"}}}).GetRun()
}

// members lists the round's hosts by rank.
func (w *world) members() (hosts []string) {
	for _, n := range w.run().GetNodes() {
		if n.GetRole() >= member {
			hosts = append(hosts, n.GetOffer().GetHost())
		}
	}
	return hosts
}

// agent is a node as a launcher would drive it.
type agent struct {
	w *world
	*pb.JoinRun
}

func (w *world) agent(host string, adjust ...func(*pb.JoinRun)) *agent {
	a := &agent{w, &pb.JoinRun{
		Id: "job", Settings: w.settings, Lease: w.grant(),
		Offer: &pb.NodeOffer{Host: host, Address: "10.0.0.1", Port: uint32(w.lastLease % 60_000), Ranks: 2},
	}}
	for _, change := range adjust {
		change(a.JoinRun)
	}
	return a
}

func ranked(rank uint32) func(*pb.JoinRun) {
	return func(join *pb.JoinRun) { join.Offer.NodeRank = &rank }
}

func (w *world) joined(hosts ...string) (agents []*agent) {
	for _, host := range hosts {
		agents = append(agents, w.agent(host).join())
	}
	return agents
}

func (a *agent) tryJoin() *pb.Error {
	result, err := a.w.Apply("team", &pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: a.JoinRun}})
	if err == nil {
		a.Ref = result.GetView().GetRef()
	}
	return err
}

func (a *agent) join() *agent {
	require.Nil(a.w.t, a.tryJoin())
	return a
}

// askToWait asks the next round to wait for the agent.
func (a *agent) askToWait() {
	a.LeaseOnly = true
	a.join().LeaseOnly = false
}

func (a *agent) view() *pb.NodeView {
	query := &pb.RendezvousQuery_AwaitView{AwaitView: &pb.AwaitView{Ref: a.Ref}}
	return a.w.ask(&pb.RendezvousQuery{Query: query}).GetView()
}

func (a *agent) report(succeeded bool, failures ...*pb.RankFailure) {
	report := &pb.ReportRound{Ref: a.Ref, Round: a.view().GetAssignment().GetRound(), Succeeded: succeeded,
		Failures: failures}
	_, err := a.w.Apply("team", &pb.RendezvousCommand{Command: &pb.RendezvousCommand_Report{Report: report}})
	require.Nil(a.w.t, err)
}

// fail reports on the agent's first rank.
func (a *agent) fail(kind pb.RankFailure_Kind, at int64) {
	rank := a.view().GetAssignment().GetFirstRank()
	a.report(false, &pb.RankFailure{Kind: kind, Rank: rank, What: "broke", AtUnixMicros: at, LastLines: "oh no"})
}

func (a *agent) crash() { a.fail(pb.RankFailure_KIND_EXITED, 0) }

// regroup has the agents answer the end of a round, and join the next.
func regroup(agents ...*agent) {
	for _, a := range agents {
		a.report(false)
	}
	for _, a := range agents {
		a.join()
	}
}

func requireError(t *testing.T, err *pb.Error, code pb.Code, parts ...string) {
	t.Helper()
	require.Equal(t, code, err.GetCode(), err.GetMessage())
	for _, part := range parts {
		require.Contains(t, err.GetMessage(), part)
	}
}
