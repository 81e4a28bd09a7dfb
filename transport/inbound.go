package transport

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport/greeting"
)

const (
	// greetingTimeout is how long a caller has to say who it is.
	greetingTimeout = 5 * time.Second
	// streamTimeout is how long a sender of unframed bytes may be silent.
	streamTimeout = 5 * time.Second
	// maxBackground bounds the requests of one connection that are being answered at once.
	maxBackground = 256
	// maxUnauthenticated is more than the other members open at once.
	maxUnauthenticated = 32
)

// Handler decides which callers are members, and answers them.
type Handler interface {
	// MemberAddrs lists the host:port addresses whose hosts' certificates the Guard accepts.
	MemberAddrs() []string
	// UnknownHost is told of a caller that has a certificate of the CA and greets this member correctly, but that
	// the Guard refuses. It reports whether the caller should be told that it was removed.
	UnknownHost(greeting.Hello) (removed bool)
	// Admit may refuse a caller that is authenticated and greets this member correctly.
	Admit(greeting.Hello) error
	// Handle is given a connection's requests one at a time, in order. An error closes the connection.
	Handle(*Inbound, *peerpb.Message) error
	// AnswerJoiner answers a member that is about to join and knows no ids yet, whatever it asks.
	AnswerJoiner() (*peerpb.Message, error)
	// Disconnected says that a member has closed its control lane. It must not block.
	Disconnected(from uint64)
}

// Inbound is one accepted connection.
type Inbound struct {
	// From is the caller's id.
	From uint64

	transport  *Transport
	conn       *framedConn
	background chan struct{}
}

// Reply answers the request with the given id.
func (in *Inbound) Reply(id uint64, reply *peerpb.Message) {
	reply.Id = id
	if in.conn.send(reply) != nil {
		_ = in.conn.Close() // which ends the read loop
	}
}

// Go runs answer in the background, unless the connection has too many requests there. Only Handle may call it.
func (in *Inbound) Go(answer func()) error {
	select {
	case in.background <- struct{}{}:
		in.transport.goroutines.Go(func() {
			answer()
			<-in.background
		})
		return nil
	default:
		return errors.New("too many requests at once")
	}
}

// Read reads the unframed bytes that follow a request. It may be called only until Handle returns.
func (in *Inbound) Read(p []byte) (int, error) {
	if err := in.conn.SetReadDeadline(time.Now().Add(streamTimeout)); err != nil {
		return 0, err
	}
	n, err := in.conn.in.Read(p)
	if err != nil {
		_ = in.conn.Close() // the next frame can no longer be found
		return n, err
	}
	return n, in.conn.SetReadDeadline(time.Time{})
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
		t.unauthenticated.add(conn)
		t.goroutines.Go(func() {
			defer t.unauthenticated.remove(conn)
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
	// This comes first, so that an unauthenticated caller learns nothing and changes nothing.
	accepted, err := t.config.Guard.admit(conn, hello, t.handler.MemberAddrs)
	if err != nil {
		t.refusals.Note(raw.RemoteAddr(), err)
		forUs := hello.Cluster == t.config.Cluster && hello.To == t.config.ID
		if forUs && t.config.Guard.checksHosts() && t.handler.UnknownHost(hello) {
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
	in := &Inbound{From: hello.From, transport: t, conn: conn, background: make(chan struct{}, maxBackground)}
	if isJoiner(hello) {
		return errors.Join(raw.SetReadDeadline(time.Now().Add(greetingTimeout)), t.answerJoiner(in))
	}
	t.unauthenticated.remove(raw)
	defer t.register(inboundKey{hello.From, Lane(hello.Lane)}, conn)()
	for {
		request, err := conn.receive()
		if err == nil {
			err = t.handler.Handle(in, request)
		}
		if err != nil {
			return err
		}
	}
}

// check words its errors for the caller, who will log them.
func (t *Transport) check(hello greeting.Hello) error {
	switch self := &t.config; {
	case hello.Protocol != greeting.Protocol || Lane(hello.Lane) >= laneCount:
		return fmt.Errorf("%s speaks peer protocol %d, not %d", self.Name, greeting.Protocol, hello.Protocol)
	case isJoiner(hello):
		return nil
	case hello.Cluster != self.Cluster:
		return fmt.Errorf("%s belongs to cluster %x, not %x; all members must first start with the same "+
			"--initial-cluster and token, and a cluster that was restored or recovered takes none of its old members",
			self.Name, self.Cluster, hello.Cluster)
	case hello.To != self.ID:
		return fmt.Errorf("that address leads to %s", self.Name)
	}
	return t.handler.Admit(hello)
}

func isJoiner(hello greeting.Hello) bool {
	return Lane(hello.Lane) == LaneMembers && hello.Cluster == 0 && hello.From == 0 && hello.To == 0
}

func (t *Transport) answerJoiner(in *Inbound) error {
	request, err := in.conn.receive()
	if err != nil {
		return err
	}
	reply, err := t.handler.AnswerJoiner()
	if err != nil {
		reply = &peerpb.Message{Error: err.Error()}
	}
	in.Reply(request.GetId(), reply)
	return nil
}

type inboundKey struct {
	from uint64
	lane Lane
}

// register closes the lane's earlier connection, which its caller has given up.
func (t *Transport) register(key inboundKey, conn *framedConn) (unregister func()) {
	t.mu.Lock()
	earlier := t.inbound[key]
	t.inbound[key] = conn
	t.mu.Unlock()
	if earlier != nil {
		_ = earlier.Close()
	}
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if t.inbound[key] == conn {
			delete(t.inbound, key)
			if key.lane == LaneControl {
				t.handler.Disconnected(key.from)
			}
		}
	}
}

// unauthenticatedConns bounds the connections that have not yet authenticated, which could otherwise use up the file
// descriptors that the log needs. The oldest is closed to make room, so a member never waits behind idle callers.
type unauthenticatedConns struct {
	mu    sync.Mutex
	conns []net.Conn
}

func (u *unauthenticatedConns) add(conn net.Conn) {
	u.mu.Lock()
	defer u.mu.Unlock()
	if len(u.conns) == maxUnauthenticated {
		_ = u.conns[0].Close()
		u.conns = slices.Delete(u.conns, 0, 1)
	}
	u.conns = append(u.conns, conn)
}

func (u *unauthenticatedConns) remove(conn net.Conn) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.conns = slices.DeleteFunc(u.conns, func(other net.Conn) bool { return other == conn })
}
