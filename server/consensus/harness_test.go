package consensus

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/disk"
	"github.com/muster/muster/transport"
	"github.com/muster/muster/transport/greeting"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const testTimeout = 30 * time.Second

// harness is a real Node, m1, whose timers never fire, and two members that the test plays, m2 and m3.
// The Node has no configuration until one is given.
type harness struct {
	*Node
	t        testing.TB
	ctx      context.Context
	m2, m3   *scripted
	fakeDisk *fakeDisk
	machine  *fakeMachine
	expelled chan error
}

func start(t testing.TB, adjust ...func(*Config)) *harness {
	identity := disk.Identity{ClusterID: 7, MemberID: 1, Joined: true}
	var listeners []net.Listener
	for id := uint64(1); id <= 3; id++ {
		listener, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		listeners = append(listeners, listener)
		urls := []string{"http://" + listener.Addr().String()}
		identity.Members = append(identity.Members, disk.Member{ID: id, Name: fmt.Sprint("m", id), PeerURLs: urls})
	}
	store, err := disk.Open(disk.Options{Dir: t.TempDir(), LogStore: disk.Bolt, Identity: identity})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, store.Close()) })

	h := &harness{t: t, machine: &fakeMachine{}, expelled: make(chan error, 100)}
	h.fakeDisk = &fakeDisk{InmemStore: raft.NewInmemStore()}
	store.Log, store.Stable = h.fakeDisk, h.fakeDisk
	var cancel context.CancelFunc
	h.ctx, cancel = context.WithTimeout(t.Context(), testTimeout)
	t.Cleanup(cancel)
	h.m2, h.m3 = h.script(2, listeners[1], listeners[0]), h.script(3, listeners[2], listeners[0])

	config := Config{ElectionTimeout: time.Hour, SnapshotCount: 1000, Logger: hclog.NewNullLogger()}
	config.Network.Listeners = listeners[:1]
	for _, change := range adjust {
		change(&config)
	}
	h.Node, err = New(t.Context(), config, store)
	require.NoError(t, err)
	h.disk = h.fakeDisk
	t.Cleanup(func() {
		if h.raft.State() != raft.Shutdown {
			h.Close()
		}
	})
	require.NoError(t, h.Start(h.machine, Callbacks{
		Lead:      func(*Leadership) {},
		Submit:    func(_ []byte, refuse func(error)) { refuse(ErrNotLeader) },
		Describe:  func(*peerpb.PeerStatus) {},
		Files:     func(context.Context, uint64, *peerpb.FilesCall) *peerpb.FilesReply { return nil },
		ListWaits: func([]byte, uint32) *pb.WaitList { return nil },
		Expelled:  func(cause error) { h.expelled <- cause },
	}))
	<-h.admission.greeted
	return h
}

func (h *harness) eventually(condition func() bool) {
	h.t.Helper()
	require.Eventually(h.t, condition, testTimeout, time.Millisecond)
}

// configure gives the Node a first entry, in term 1, with these voters and learners.
func (h *harness) configure(voters []uint64, learners ...uint64) {
	var members []Member
	for _, id := range append(voters, learners...) {
		members = append(members, h.initial[id-1])
	}
	configuration := configurationOf(members)
	for i := range learners {
		configuration.Servers[len(voters)+i].Suffrage = raft.Nonvoter
	}
	entry := &raft.Log{Index: 1, Term: 1, Type: raft.LogConfiguration, Data: raft.EncodeConfiguration(configuration)}
	nobody := raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax}
	reply, err := h.deliver(&raft.AppendEntriesRequest{RPCHeader: nobody, Term: 1, Entries: []*raft.Log{entry}}, nil)
	require.NoError(h.t, err)
	require.True(h.t, reply.GetSuccess())
	h.LatestRoster()
}

// elect makes the Node the leader.
func (h *harness) elect(voters []uint64, learners ...uint64) *Leadership {
	h.configure(voters, learners...)
	require.NoError(h.t, h.Campaign())
	h.eventually(func() bool { return h.Leadership().Local })
	return h.Leadership()
}

func (h *harness) propose() <-chan error {
	done := make(chan error, 1)
	h.Propose([]byte("x"), func(err error) { done <- err })
	return done
}

func (h *harness) awaitCommit(index uint64) {
	h.t.Helper()
	h.eventually(func() bool { return h.CommitIndex() >= index })
	require.Equal(h.t, index, h.CommitIndex())
}

// gate lets everything pass, except between shut and open.
type gate struct {
	opened  atomic.Pointer[chan struct{}]
	reached atomic.Bool
}

func (g *gate) shut(t testing.TB) (open func()) {
	opened := make(chan struct{})
	g.opened.Store(&opened)
	open = func() {
		if g.opened.CompareAndSwap(&opened, nil) {
			close(opened)
		}
	}
	t.Cleanup(open)
	return open
}

func (g *gate) pass() {
	if opened := g.opened.Load(); opened != nil {
		g.reached.Store(true)
		<-*opened
	}
}

type fakeDisk struct {
	*raft.InmemStore
	appends       gate
	full, stalled atomic.Bool
	failedSyncs   atomic.Int64
}

func (d *fakeDisk) StoreLogs(entries []*raft.Log) error {
	d.appends.pass()
	return d.InmemStore.StoreLogs(entries)
}

func (d *fakeDisk) SyncVote() error {
	if d.full.Load() {
		d.failedSyncs.Add(1)
		return errors.New("the disk is full")
	}
	return nil
}

func (*fakeDisk) SyncTime() time.Duration { return 0 }

func (d *fakeDisk) AppendingFor() time.Duration {
	if d.stalled.Load() {
		return 2 * time.Hour
	}
	return 0
}

type fakeMachine struct{ gate }

func (m *fakeMachine) Apply(_, _ uint64, _ []byte) error { m.pass(); return nil }
func (*fakeMachine) Reconfigure(uint64, []uint64)        {}
func (*fakeMachine) Snapshot() func(io.Writer) error     { return func(io.Writer) error { return nil } }
func (*fakeMachine) Restore(io.Reader) (uint64, error)   { return 0, nil }
func (*fakeMachine) Err() error                          { return nil }

// scripted is a member that the test plays. By default it grants every vote and accepts every append.
type scripted struct {
	h         *harness
	transport *transport.Transport
	link      *transport.Link
	// term and status are its answers to those questions.
	term   atomic.Uint64
	status atomic.Pointer[peerpb.PeerStatus]
	// onAppend, if set, sees each append and may fail it.
	onAppend atomic.Pointer[func(*peerpb.Append) error]
}

func (h *harness) script(id uint64, own, node net.Listener) *scripted {
	t := transport.New(h.t.Context(), transport.Config{
		Cluster: 7, ID: id, Listeners: []net.Listener{own}, ControlTimeout: testTimeout, Logger: hclog.NewNullLogger(),
	})
	s := &scripted{h: h, transport: t, link: t.Link(1, "m1", []string{node.Addr().String()})}
	s.status.Store(&peerpb.PeerStatus{})
	t.Serve(s)
	h.t.Cleanup(t.Close)
	return s
}

func (*scripted) MemberAddrs() []string                  { return nil }
func (*scripted) UnknownHost(greeting.Hello) bool        { return false }
func (*scripted) Admit(greeting.Hello) error             { return nil }
func (*scripted) AnswerJoiner() (*peerpb.Message, error) { return nil, ErrNotLeader }
func (*scripted) Disconnected(uint64)                    {}

func (s *scripted) Handle(in *transport.Inbound, request *peerpb.Message) error {
	reply := &peerpb.Message{}
	switch body := request.GetBody().(type) {
	case *peerpb.Message_Status:
		reply.Body = &peerpb.Message_Status{Status: s.status.Load()}
	case *peerpb.Message_Term:
		reply.Body = &peerpb.Message_Term{Term: s.term.Load()}
	case *peerpb.Message_Vote:
		reply.Body = &peerpb.Message_RaftReply{RaftReply: &peerpb.RaftReply{Term: body.Vote.GetTerm(), Success: true}}
	case *peerpb.Message_Append:
		reply.Body = &peerpb.Message_RaftReply{RaftReply: &peerpb.RaftReply{Term: body.Append.GetTerm(), Success: true}}
		if see := s.onAppend.Load(); see != nil {
			if err := (*see)(body.Append); err != nil {
				reply.Error = err.Error()
			}
		}
	default:
		reply.Error = "not scripted"
	}
	in.Reply(request.GetId(), reply)
	return nil
}

func (s *scripted) watchAppends(see func(*peerpb.Append) error) { s.onAppend.Store(&see) }

// send sends an append with one entry for each of entryTerms, on the lane that a leader would use.
func (s *scripted) send(a *peerpb.Append, entryTerms ...uint64) (*peerpb.Message, error) {
	for _, term := range entryTerms {
		a.Entries = append(a.Entries, &peerpb.LogEntry{Term: term})
	}
	lane := transport.LaneLog
	if isHeartbeat(a) {
		lane = transport.LaneControl
	}
	return s.link.Call(s.h.ctx, lane, &peerpb.Message{Body: &peerpb.Message_Append{Append: a}})
}

func (s *scripted) append(a *peerpb.Append, entryTerms ...uint64) {
	s.h.t.Helper()
	reply, err := s.send(a, entryTerms...)
	require.NoError(s.h.t, err)
	require.True(s.h.t, reply.GetRaftReply().GetSuccess())
}

func (s *scripted) announce(term, index uint64) {
	conn, err := s.link.Connect(s.h.ctx, transport.LaneControl)
	require.NoError(s.h.t, err)
	conn.Send(&peerpb.Message{Body: &peerpb.Message_Committed{Committed: &peerpb.Committed{Term: term, Index: index}}})
	s.h.eventually(func() bool { return s.h.AnnouncedCommit() == index })
}

func (s *scripted) requestVote(vote *peerpb.Vote) (granted bool, err error) {
	reply, err := s.link.Control(s.h.ctx, &peerpb.Message{Body: &peerpb.Message_Vote{Vote: vote}})
	return reply.GetRaftReply().GetSuccess(), err
}

// briefly is the context of a call that is expected to wait for ever.
func (h *harness) briefly() context.Context {
	ctx, cancel := context.WithTimeout(h.ctx, 100*time.Millisecond)
	h.t.Cleanup(cancel)
	return ctx
}
