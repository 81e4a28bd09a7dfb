package consensus

import (
	"context"
	"errors"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport"
)

// changeTimeout bounds the work on one peer's request about the members.
const changeTimeout = 5 * time.Second

// ChangeMembers has the leader make a change, unless that is nil, and list the members.
// It makes one attempt. Only an error that is a *pb.Error is final.
func (n *Node) ChangeMembers(ctx context.Context, change *pb.MemberChange) (*pb.MemberList, error) {
	return n.askLeader(ctx, n.Leadership(), change)
}

func (n *Node) askLeader(ctx context.Context, l *Leadership, change *pb.MemberChange) (*pb.MemberList, error) {
	ctx, release := wake.Either(ctx, l.Context)
	defer release()
	switch {
	case l.Local:
		return n.callbacks.ChangeMembers(ctx, l, change)
	case l.Leader == 0:
		return nil, errors.New(n.explain("has no leader"))
	default:
		return n.askForMembers(ctx, l.Leader, change)
	}
}

func (n *Node) askForMembers(ctx context.Context, via uint64, change *pb.MemberChange) (*pb.MemberList, error) {
	list, err := membersIn(n.call(ctx, via, transport.LaneMembers, membersRequest(change)))
	if err == nil {
		members := make([]Member, len(list.GetMembers()))
		for i, m := range list.GetMembers() {
			members[i], _ = ParseMember(m.GetId(), m.GetName(), m.GetPeerUrls()) // the leader has checked them
		}
		n.admission.unconfirmedPeers.Store(&members)
	}
	return list, err
}

func membersRequest(change *pb.MemberChange) *peerpb.Message {
	return &peerpb.Message{Body: &peerpb.Message_Members{Members: &peerpb.Members{Change: change}}}
}

func membersIn(reply *peerpb.Message, err error) (*pb.MemberList, error) {
	if refusal := reply.GetMembers().GetRefusal(); refusal != nil {
		return nil, refusal
	}
	return reply.GetMembers().GetList(), err
}

// answerMembers passes a request for the list on to the leader, for a caller that cannot
// know who that is. A change is not passed on: its sender tries again.
func (n *Node) answerMembers(from uint64, change *pb.MemberChange) (*peerpb.Message, error) {
	l := n.Leadership()
	if change != nil {
		if _, err := n.peer(from); err != nil {
			return nil, err
		} else if !l.Local {
			return nil, ErrNotLeader
		}
	}
	ctx, cancel := context.WithTimeout(n.connected, changeTimeout)
	defer cancel()
	list, err := n.askLeader(ctx, l, change)
	answer := &peerpb.Members{List: list, Refusal: pb.AsError(err)}
	if answer.GetRefusal() != nil {
		err = nil
	}
	return &peerpb.Message{Body: &peerpb.Message_Members{Members: answer}}, err
}

// ListMembers asks a running member for the list, on behalf of one that is about to join and has no Node yet.
func ListMembers(ctx context.Context, config Config, other Member) (*pb.MemberList, error) {
	config.Network.Listeners = nil // Close would close them
	t := transport.New(ctx, config.network())
	defer t.Close()
	var failures []error
	for _, addr := range other.Addrs {
		link := t.Link(0, other.Name, []string{addr})
		list, err := membersIn(link.Call(ctx, transport.LaneMembers, membersRequest(nil)))
		if err == nil {
			return list, nil
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}

// WithCommittedRoster runs use on the leader, with members that have committed and that a majority has just confirmed
// to be the latest. Only use may call PutMember and RemoveMember, so there is one change at a time.
func (n *Node) WithCommittedRoster(ctx context.Context, l *Leadership, use func(*Roster) error) error {
	if err := n.changing.Acquire(ctx, 1); err != nil {
		return err
	}
	defer n.changing.Release(1)
	index, err := n.confirmIndex(ctx, l, n.self.ID)
	if err != nil {
		return err
	}
	if !n.applied.await(ctx, ctx, index) {
		return ctx.Err()
	}
	roster := n.LatestRoster()
	// In a later term the configuration could be another leader's, and uncommitted.
	if n.raft.CurrentTerm() != l.Term {
		return ErrNotLeader
	}
	return use(roster)
}

// PutMember adds a member's record to the configuration, or replaces it. proposeAny must propose some harmless entry.
func (n *Node) PutMember(ctx context.Context, member Member, proposeAny func()) error {
	put := n.raft.AddVoter
	if member.Learner {
		put = n.raft.AddNonvoter
	}
	return n.reconfigure(func() error {
		var committed raft.Future
		submit := func() { committed = put(serverID(member.ID), member.address(), 0, n.ElectionTimeout()) }
		if _, known := n.Roster().Find(member.ID); !known || member.ID == n.self.ID {
			submit()
		} else if err := n.withReplicationPaused(ctx, member.ID, proposeAny, submit); err != nil {
			return err
		}
		return committed.Error()
	})
}

// RemoveMember takes a member out of the configuration.
func (n *Node) RemoveMember(id uint64) error {
	return n.reconfigure(func() error { return n.raft.RemoveServer(serverID(id), 0, n.ElectionTimeout()).Error() })
}

func (n *Node) reconfigure(commit func() error) error {
	if !n.futures.TryAcquire(1) { // Close is waiting
		return ErrNotLeader
	}
	defer n.futures.Release(1)
	defer n.LatestRoster() // Reads rest on this: the roster is never more than one change behind.
	return commit()
}

// replicationPause holds raft's replication to one member.
type replicationPause struct {
	to      raft.ServerID
	term    uint64
	reached wake.Signal
	over    chan struct{}
}

// withReplicationPaused runs submit while raft's goroutine that replicates to a member is held in waitIfPaused.
// That goroutine reads the member's record without the lock under which raft replaces it.
// proposeAny gives it something to send.
func (n *Node) withReplicationPaused(ctx context.Context, id uint64, proposeAny, submit func()) error {
	p := &replicationPause{to: serverID(id), term: n.Term(), reached: wake.NewSignal(), over: make(chan struct{})}
	n.pause.Store(p)
	defer close(p.over)
	defer n.pause.Store(nil)
	proposeAny()
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if !p.reached.Wait(ctx) {
		return errors.New("the member is busy with a snapshot or a large append")
	}
	submit()
	return n.AwaitIdle()
}

// waitIfPaused is for the replicating goroutine alone. Heartbeats go on.
func (n *Node) waitIfPaused(to raft.ServerID, term uint64) {
	if p := n.pause.Load(); p != nil && p.to == to && p.term == term {
		p.reached.Raise()
		<-p.over
	}
}
