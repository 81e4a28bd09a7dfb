package transport

import (
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport/greeting"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// echo answers each request with itself, and a snapshot with its bytes as an error.
type echo struct{ otherDataDir atomic.Bool }

func (*echo) MemberAddrs() []string                  { return []string{"127.0.0.1:0"} }
func (*echo) UnknownHost(greeting.Hello) bool        { return false }
func (*echo) AnswerJoiner() (*peerpb.Message, error) { return &peerpb.Message{}, nil }
func (*echo) Disconnected(uint64)                    {}

func (e *echo) Admit(greeting.Hello) error {
	if e.otherDataDir.Load() {
		return ErrOtherDataDir
	}
	return nil
}

func (*echo) Handle(in *Inbound, request *peerpb.Message) error {
	data, err := io.ReadAll(io.LimitReader(in, request.GetInstallSnapshot().GetSize()))
	in.Reply(request.GetId(), &peerpb.Message{Body: request.GetBody(), Error: string(data)})
	return err
}

func configOf(id uint64, name string) Config {
	return Config{Cluster: 7, ID: id, Name: name, ControlTimeout: time.Minute, Logger: hclog.NewNullLogger()}
}

// pair is member a, with a link to member b.
type pair struct {
	*testing.T
	caller  *Transport
	link    *Link
	handler *echo
}

func startPair(t *testing.T) pair { return startGuardedPair(t, Guard{}) }

func startGuardedPair(t *testing.T, guard Guard) pair {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	config := configOf(2, "b")
	config.Listeners, config.Guard = []net.Listener{listener}, guard
	p := pair{T: t, caller: New(t.Context(), configOf(1, "a")), handler: &echo{}}
	called := New(t.Context(), config)
	called.Serve(p.handler)
	t.Cleanup(called.Close)
	t.Cleanup(p.caller.Close)
	p.link = p.caller.Link(2, "b", []string{listener.Addr().String()})
	return p
}

func (p pair) requireAnswer(lane Lane) {
	reply, err := p.link.Call(p.Context(), lane, &peerpb.Message{Body: &peerpb.Message_Term{Term: 5}})
	require.NoError(p, err)
	require.EqualValues(p, 5, reply.GetTerm())
}

func TestAWrongGreetingIsToldWhyItIsRefused(t *testing.T) {
	p := startPair(t)
	for want, change := range map[string]func(*greeting.Hello){
		"b belongs to cluster 7, not 8": func(h *greeting.Hello) { h.Cluster++ },
		"that address leads to b":       func(h *greeting.Hello) { h.To++ },
		"b speaks peer protocol 1":      func(h *greeting.Hello) { h.Protocol++ },
	} {
		addr, hello := p.link.greeting(LaneControl)
		change(&hello)
		_, err := p.caller.config.dial(t.Context(), addr, hello)
		require.ErrorContains(t, err, want)
	}
}

func TestAnAbsurdLengthClosesOnlyItsConnection(t *testing.T) {
	p := startPair(t)
	addr, hello := p.link.greeting(LaneForward)
	conn, err := p.caller.config.dial(t.Context(), addr, hello)
	require.NoError(t, err)
	defer conn.Close()
	_, err = conn.Write([]byte{0xff, 0xff, 0xff, 0xff})
	require.NoError(t, err)
	_, err = conn.receive()
	require.ErrorIs(t, err, io.EOF)
	p.requireAnswer(LaneLog)
}

// A member passes on the errors of its own calls, which must not stop the member that it answers.
func TestOnlyAGreetingIsRefusedPermanently(t *testing.T) {
	p := startPair(t)
	conn, err := p.link.Connect(t.Context(), LaneSnapshot)
	require.NoError(t, err)
	snapshot := &peerpb.InstallSnapshot{Size: int64(len(ErrOtherDataDir))}
	wait := conn.Start(&peerpb.Message{Body: &peerpb.Message_InstallSnapshot{InstallSnapshot: snapshot}})
	_, err = conn.Write([]byte(ErrOtherDataDir))
	require.NoError(t, err)
	_, err = wait(t.Context())
	require.EqualError(t, err, ErrOtherDataDir.Error())
	require.NotErrorIs(t, err, ErrOtherDataDir)

	p.handler.otherDataDir.Store(true)
	_, err = p.link.Control(t.Context(), &peerpb.Message{})
	require.ErrorIs(t, err, ErrOtherDataDir)
	require.ErrorIs(t, p.link.Unreachable(), ErrOtherDataDir)
}
