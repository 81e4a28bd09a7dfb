package transport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport/greeting"
)

const (
	// greetingTimeout is how long a caller has to say who it is.
	greetingTimeout = 5 * time.Second
	// maxHandlers bounds the requests of one connection that are being answered at once.
	maxHandlers = 256
)

type inboundKey struct {
	from uint64
	lane lane
}

func (t *Transport) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			t.config.Logger.Error("cannot accept a member's connection", "error", err)
			if !wake.After(t.ctx, time.Second) {
				return
			}
			continue
		}
		t.strangers.add(conn)
		t.goroutines.Go(func() {
			defer t.strangers.remove(conn)
			defer func() { _ = conn.Close() }()
			defer context.AfterFunc(t.ctx, func() { _ = conn.Close() })()
			if err := t.serveConn(conn); err != nil {
				t.config.Logger.Debug("closed a connection on the peer port", "remote", conn.RemoteAddr(), "cause", err)
			}
		})
	}
}

func (t *Transport) serveConn(raw net.Conn) error {
	if err := raw.SetDeadline(time.Now().Add(greetingTimeout)); err != nil {
		return err
	}
	hello, err := readGreeting(raw)
	if err != nil {
		return err
	}
	conn := newFramedConn(raw)
	// Before all else, so that a stranger learns and changes nothing.
	accepted, err := t.config.Guard.admit(conn, hello, t.isMembersCertificate)
	if err != nil {
		t.refusals.Note(raw.RemoteAddr(), err)
		t.heedFormerPeer(hello)
		if t.asksAfterRemoval(hello) {
			err = ErrRemoved
		}
		return errors.Join(err, conn.send(&peerpb.Message{Error: err.Error()}))
	}
	if err := t.check(hello); err != nil {
		accepted.Error = err.Error() // with the proof, if there is one
		return errors.Join(err, conn.send(accepted))
	}
	if err := errors.Join(raw.SetReadDeadline(time.Time{}), conn.send(accepted)); err != nil {
		return err
	}
	in := inbound{t, Member{ID: hello.From}, conn, make(chan struct{}, maxHandlers)}
	if isInquiry(hello) {
		return errors.Join(raw.SetReadDeadline(time.Now().Add(greetingTimeout)), in.answerInquiry())
	}
	t.strangers.remove(raw)
	defer t.register(inboundKey{hello.From, lane(hello.Lane)}, conn)()
	for {
		request, err := conn.receive()
		if err == nil {
			err = t.checkHeld(hello.From, request)
		}
		if err != nil {
			return err
		}
		in.dispatch(request)
	}
}

// check words its errors for the caller, who will log them.
func (t *Transport) check(hello greeting.Hello) error {
	self := t.config.Self
	switch {
	case hello.Protocol != greeting.Protocol || lane(hello.Lane) >= laneCount:
		return fmt.Errorf("%s speaks peer protocol %d, not %d", self.Name, greeting.Protocol, hello.Protocol)
	case isInquiry(hello):
		return nil
	case hello.Cluster != t.config.Cluster:
		return fmt.Errorf("%s belongs to cluster %x, not %x; all members must first start with the same --initial-cluster and token, "+
			"and a cluster that was restored or recovered takes none of its old members",
			self.Name, t.config.Cluster, hello.Cluster)
	case hello.To != self.ID:
		return fmt.Errorf("that address leads to %s", self.Name)
	}
	return t.checkDisks(hello)
}

// register ends the lane's earlier connection, which its caller has given up.
func (t *Transport) register(key inboundKey, conn *framedConn) (unregister func()) {
	t.inboundMu.Lock()
	defer t.inboundMu.Unlock()
	if earlier := t.inbound[key]; earlier != nil {
		_ = earlier.Close()
	}
	t.inbound[key] = conn
	return func() {
		t.inboundMu.Lock()
		defer t.inboundMu.Unlock()
		if t.inbound[key] == conn {
			delete(t.inbound, key)
			if key.lane == laneControl {
				t.follower.hungUp(key.from)
			}
		}
	}
}

// inbound answers one accepted connection.
type inbound struct {
	*Transport
	from     Member
	conn     *framedConn
	handlers chan struct{}
}

// dispatch answers in place what is quick or must keep its order, and the rest
// in the background, so that nothing holds up a heartbeat.
func (in *inbound) dispatch(request *peerpb.Message) {
	switch body := request.GetBody().(type) {
	case *peerpb.Message_Committed:
		in.follower.noteCommit(body.Committed)
	case *peerpb.Message_Forward:
		// A removed member would never learn what became of its writes.
		if _, err := in.peer(in.from.ID); err != nil {
			in.reply(request, nil, err)
			return
		}
		in.handler.Forward(body.Forward, func(err error) {
			// The handler's goroutine must not wait for this peer's socket.
			go in.reply(request, nil, err)
		})
	case *peerpb.Message_Term, *peerpb.Message_InstallSnapshot:
		in.respond(request)
	case *peerpb.Message_Append:
		if isHeartbeat(body.Append) && !in.following(in.from, body.Append.GetTerm()) {
			in.background(request)
		} else {
			in.respond(request)
		}
	default:
		in.background(request)
	}
}

func (in *inbound) background(request *peerpb.Message) {
	select {
	case in.handlers <- struct{}{}:
		in.goroutines.Go(func() {
			in.respond(request)
			<-in.handlers
		})
	default:
		in.reply(request, nil, errors.New("too many requests at once"))
	}
}

func (in *inbound) respond(request *peerpb.Message) {
	reply, err := in.answer(request)
	in.reply(request, reply, err)
}

func (in *inbound) answer(request *peerpb.Message) (*peerpb.Message, error) {
	switch body := request.GetBody().(type) {
	case *peerpb.Message_Term:
		return &peerpb.Message{Body: &peerpb.Message_Term{Term: in.raft.CurrentTerm()}}, nil
	case *peerpb.Message_Status:
		return &peerpb.Message{Body: &peerpb.Message_Status{Status: in.handler.Standing()}}, nil
	case *peerpb.Message_Members:
		return in.answerMembers(body.Members.GetChange())
	case *peerpb.Message_FilesCall:
		return &peerpb.Message{Body: &peerpb.Message_FilesReply{FilesReply: in.handler.Files(in.ctx, in.from.ID, body.FilesCall)}}, nil
	case *peerpb.Message_ListWaits:
		waits := in.handler.ListWaits(body.ListWaits.GetPrefix(), body.ListWaits.GetLimit())
		return &peerpb.Message{Body: &peerpb.Message_WaitList{WaitList: waits}}, nil
	case *peerpb.Message_ReadIndex:
		ctx, cancel := context.WithTimeout(in.ctx, in.config.controlTimeout()/2)
		defer cancel()
		index, err := in.handler.ReadIndex(ctx, in.from.ID, body.ReadIndex.GetTerm())
		return &peerpb.Message{Body: &peerpb.Message_ReadIndex{ReadIndex: &peerpb.ReadIndex{Index: index}}}, err
	default:
		reply, err := in.answerRaft(request)
		return &peerpb.Message{Body: &peerpb.Message_RaftReply{RaftReply: reply}}, err
	}
}

func (in *inbound) reply(request, reply *peerpb.Message, err error) {
	if err != nil {
		reply = &peerpb.Message{Error: err.Error()}
	}
	reply.Id, reply.ReachedIndex = request.GetId(), in.heldBy(in.from.ID)
	if in.conn.send(reply) != nil {
		_ = in.conn.Close() // which ends the read loop
	}
}
