package consensus

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/util/recent"
	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport"
)

// peer is another member, as this one calls it. It lasts until the member leaves the roster or its URLs change.
type peer struct {
	node *Node
	id   uint64
	urls []string
	link *transport.Link

	// committed is the latest commit notice for it, and announce says that this is still to be sent.
	committed atomic.Pointer[peerpb.Committed]
	announce  wake.Signal
	// matched is the last entry that it acknowledged to this member as leader, and
	// reached a committed index that its log is known to have reached.
	matched atomic.Pointer[position]
	reached atomic.Uint64

	// These are what status has measured.
	roundTrips recent.Median
	syncTime   atomic.Int64
}

func (n *Node) newPeer(member Member) *peer {
	p := &peer{node: n, id: member.ID, urls: member.URLs, announce: wake.NewSignal()}
	p.link = n.transport.Link(member.ID, member.String(), member.Addrs)
	p.reached.Store(max(n.admission.savedReached[member.ID], n.reachedBy(member.ID)))
	if ctx := p.link.Context(); ctx.Err() == nil {
		for _, loop := range []func(context.Context){p.sendNotices, p.probe, p.sendHeartbeats} {
			n.goroutines.Go(func() {
				if n.awaitStart(ctx) {
					loop(ctx)
				}
			})
		}
	}
	return p
}

func (n *Node) call(ctx context.Context, to uint64, lane transport.Lane, m *peerpb.Message) (*peerpb.Message, error) {
	return n.exchange(to, m, func(link *transport.Link) (*peerpb.Message, error) { return link.Call(ctx, lane, m) })
}

func (n *Node) control(ctx context.Context, to uint64, m *peerpb.Message) (*peerpb.Message, error) {
	return n.exchange(to, m, func(link *transport.Link) (*peerpb.Message, error) { return link.Control(ctx, m) })
}

// exchange makes a call, with the checks that expel a member whose data directory is not what it was.
func (n *Node) exchange(
	to uint64, request *peerpb.Message, send func(*transport.Link) (*peerpb.Message, error),
) (*peerpb.Message, error) {
	p, err := n.peer(to)
	if err != nil {
		return nil, err
	}
	request.ReachedIndex = p.reached.Load()
	reply, err := send(p.link)
	if errors.Is(err, transport.ErrOtherDataDir) || errors.Is(err, transport.ErrRemoved) {
		n.expel(err)
	}
	return reply, cmp.Or(err, n.checkReached(to, reply))
}

// probe asks for the peer's status once a second, which also keeps a connection ready for an election.
func (p *peer) probe(ctx context.Context) {
	for wake.After(ctx, time.Second) {
		_, _ = p.status(ctx) // the link keeps the error
	}
}

// status asks for the peer's status, and learns from it the round trip, its sync time and how far its log reaches.
func (p *peer) status(ctx context.Context) (*peerpb.PeerStatus, error) {
	connected := p.link.Connected(transport.LaneControl) // the time of a dial is no round trip
	began := time.Now()
	reply, err := p.node.control(ctx, p.id, &peerpb.Message{Body: &peerpb.Message_Status{Status: &peerpb.PeerStatus{}}})
	if err != nil {
		return nil, err
	}
	if connected {
		p.roundTrips.Add(time.Since(began))
	}
	status := reply.GetStatus()
	p.syncTime.Store(status.GetSyncNanos())
	// A snapshot is applied a moment before raft counts it as part of the log.
	p.noteReached(min(status.GetAppliedIndex(), status.GetLastIndex()))
	return status, nil
}

// Unreachable returns why the latest control call did not reach a peer, or nil if it did.
func (n *Node) Unreachable(id uint64) error {
	p, err := n.peer(id)
	if err != nil {
		return err
	}
	return p.link.Unreachable()
}

// Poll yields the statuses of the peers that answer within the timeout.
func (n *Node) Poll(ctx context.Context, peers []Member, timeout time.Duration) iter.Seq2[Member, *peerpb.PeerStatus] {
	return wake.AskAll(ctx, peers, timeout, func(member Member) (*peerpb.PeerStatus, error) {
		p, err := n.peer(member.ID)
		if err != nil {
			return nil, err
		}
		return p.status(n.ctx) // The call outlives the poll, so that the link learns whether the peer is reachable.
	})
}

// ListWaits returns the waits that are parked on each of the peers that answer within the timeout.
func (n *Node) ListWaits(ctx context.Context, req *peerpb.ListWaits, timeout time.Duration) (lists []*pb.WaitList) {
	for _, reply := range wake.AskAll(ctx, n.Roster().Peers, timeout, func(peer Member) (*peerpb.Message, error) {
		return n.control(ctx, peer.ID, &peerpb.Message{Body: &peerpb.Message_ListWaits{ListWaits: req}})
	}) {
		lists = append(lists, reply.GetWaitList())
	}
	return lists
}

// CallFiles makes a call about jobs' files. If the peer takes longer than the timeout, the
// lane is dialled again. If only ctx ends, the lane's other calls go on.
func (n *Node) CallFiles(
	ctx context.Context, to uint64, call *peerpb.FilesCall, timeout time.Duration,
) (*peerpb.FilesReply, error) {
	bounded, cancel := context.WithTimeoutCause(n.connected, timeout, transport.ErrTimeout)
	defer cancel()
	defer context.AfterFunc(ctx, cancel)()
	request := &peerpb.Message{Body: &peerpb.Message_FilesCall{FilesCall: call}}
	reply, err := n.call(bounded, to, transport.LaneFiles, request)
	return reply.GetFilesReply(), err
}

// Forward hands an encoded batch to the leader, after those that were forwarded before it. Success has no reply, since
// this member will apply the entry itself. So await returns only when the batch is refused or lost, or ctx ends.
func (n *Node) Forward(ctx context.Context, l *Leadership, batch []byte) (await func() error) {
	if l.Local {
		ctx, refuse := context.WithCancelCause(ctx)
		n.callbacks.Submit(batch, refuse)
		return func() error { <-ctx.Done(); return context.Cause(ctx) }
	}
	var conn *transport.Conn
	p, err := n.peer(l.Leader)
	if err == nil {
		conn, err = p.link.Connect(l.Context, transport.LaneForward)
	}
	if err != nil {
		return func() error { return err }
	}
	// A frozen leader blocks the write, which must not outlast its leadership.
	defer context.AfterFunc(l.Context, func() { conn.Close(l.Context.Err()) })()
	wait := conn.Start(&peerpb.Message{Body: &peerpb.Message_Forward{Forward: batch}})
	return func() error {
		_, err := wait(ctx)
		return cmp.Or(err, ErrNotLeader)
	}
}
