package transport

import (
	"context"
	"errors"
	"fmt"
	"slices"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport/greeting"
)

// A member that has lost its disk has forgotten its votes and the entries that
// it acknowledged, so it must not pass for its former self. Each greeting names
// the caller's disk and the one it expects, and either end refuses a mismatch.

// These refuse a greeting for good. They are part of the protocol: the caller knows them by their text.
var (
	errOtherDisk = errors.New("the cluster knows the caller by another data directory")
	ErrRemoved   = errors.New("the caller was removed from the cluster")
)

// finalRefusal returns the one of them that a dial failed with, or nil.
func finalRefusal(err error) error {
	for _, final := range []error{errOtherDisk, ErrRemoved} {
		if err.Error() == final.Error() {
			return final
		}
	}
	return nil
}

func sameDisk(recorded, actual uint64) bool { return recorded == 0 || recorded == actual }

func (t *Transport) checkDisks(hello greeting.Hello) error {
	if !sameDisk(hello.ToDisk, t.config.Self.Disk) {
		t.disown(errOtherDisk)
		return fmt.Errorf("%s has lost its data directory", t.config.Self)
	}
	// A caller that is not in the roster may be a member that we have yet to hear of.
	roster := t.Refresh()
	if caller, _ := roster.Find(hello.From); !sameDisk(caller.Disk, hello.FromDisk) {
		return errOtherDisk
	}
	// The record of a disk goes with its member, so removed members could begin afresh,
	// elect each other and overwrite this one's log. A removal that has not committed
	// could be undone by the caller as leader, but then it would know our disk.
	if hello.ToDisk == 0 && t.hasDropped(roster, hello.From) {
		return ErrRemoved
	}
	return nil
}

// hasDropped reports whether a roster that is later than this member's data
// directory lacks one of the members that there were when that was made.
func (t *Transport) hasDropped(roster *Roster, id uint64) bool {
	self, _ := roster.Find(t.config.Self.ID)
	_, found := roster.Find(id)
	return self.Disk != 0 && !found && slices.ContainsFunc(t.config.Peers, func(m Member) bool { return m.ID == id })
}

// asksAfterRemoval is for a caller whose certificate is the CA's and is refused all
// the same, as a removed member's is. Only the leader can tell it from a newcomer.
func (t *Transport) asksAfterRemoval(hello greeting.Hello) bool {
	if !t.config.Guard.checksHosts() || lane(hello.Lane) != laneMembers || hello.Cluster != t.config.Cluster || hello.To != t.config.Self.ID {
		return false
	}
	ctx, cancel := context.WithTimeout(t.ctx, t.config.controlTimeout()/2)
	defer cancel()
	list, err := t.handler.Members(ctx, nil)
	return err == nil && !slices.ContainsFunc(list.GetMembers(), func(m *pb.Member) bool { return m.GetId() == hello.From })
}

// disown ends this member's part in the cluster.
func (t *Transport) disown(cause error) {
	t.stop()
	select {
	case t.disowned <- cause:
	default:
	}
}

// Disowned yields errOtherDisk, ErrRemoved or a LostEntriesError. The transport has then stopped.
func (t *Transport) Disowned() <-chan error { return t.disowned }

// Members has a peer put a change, or with nil only the question of who the
// members are, to the leader. An error that is a *pb.Error is the leader's answer.
func (t *Transport) Members(ctx context.Context, via uint64, change *pb.MemberChange) (*pb.MemberList, error) {
	p, err := t.peer(via)
	if err != nil {
		return nil, err
	}
	list, err := p.members(ctx, change)
	if err == nil {
		members := make([]Member, len(list.GetMembers()))
		for i, listed := range list.GetMembers() {
			members[i], _ = ParseMember(listed.GetId(), listed.GetName(), listed.GetPeerUrls()) // the leader has checked them
		}
		t.hearsay.Store(&members)
	}
	return list, err
}

func (p *peer) members(ctx context.Context, change *pb.MemberChange) (*pb.MemberList, error) {
	reply, err := p.call(ctx, laneMembers, &peerpb.Message{Body: &peerpb.Message_Members{Members: &peerpb.Members{Change: change}}})
	if refused := reply.GetMembers().GetRefusal(); refused != nil {
		return nil, refused
	}
	return reply.GetMembers().GetList(), err
}

// Inquire asks for the members on behalf of one that is about to join, and so
// knows no id: not the cluster's, its own or the other's.
func Inquire(ctx context.Context, config Config, other Member) (*pb.MemberList, error) {
	config.Cluster, config.Self, config.Peers, config.Listeners, other.ID = 0, Member{}, nil, nil, 0
	t := New(config)
	defer t.Close()
	var failures []error
	for i := range other.Addrs {
		p := t.newPeer(other)
		p.addr = i
		list, err := p.members(ctx, nil)
		if err == nil {
			return list, nil
		}
		failures = append(failures, err)
	}
	return nil, errors.Join(failures...)
}

func isInquiry(hello greeting.Hello) bool {
	return lane(hello.Lane) == laneMembers && hello.Cluster == 0 && hello.From == 0 && hello.To == 0
}

// answerInquiry answers one question, whatever was asked, with the list of members.
func (in *inbound) answerInquiry() error {
	request, err := in.conn.receive()
	if err == nil {
		reply, refusal := in.answerMembers(nil)
		in.reply(request, reply, refusal)
	}
	return err
}

func (in *inbound) answerMembers(change *pb.MemberChange) (*peerpb.Message, error) {
	if change != nil {
		if _, err := in.peer(in.from.ID); err != nil {
			return nil, err
		}
	}
	list, err := in.handler.Members(in.ctx, change)
	answer := &peerpb.Members{List: list, Refusal: pb.AsError(err)}
	if answer.GetRefusal() != nil {
		err = nil
	}
	return &peerpb.Message{Body: &peerpb.Message_Members{Members: answer}}, err
}
