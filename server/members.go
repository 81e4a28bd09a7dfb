package server

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport"
)

const (
	// changeTimeout bounds the leader's work on one request of a peer's.
	changeTimeout = 5 * time.Second
	// doubtPause is how often a member without a leader asks whether it still is one.
	doubtPause = 250 * time.Millisecond
)

// membership is what a member keeps about the others, beside the transport's roster.
type membership struct {
	// changing is held by the leader for a whole change, so that whoever holds
	// it sees a configuration that has committed.
	changing chan struct{}
	// changed wakes the leader's tendMembers, and doubt this member's watchMembership.
	changed, doubt wake.Signal
	// published is the state machine's list, where no long Apply can delay a ping.
	published atomic.Pointer[[]*pb.Member]
	directory atomic.Pointer[directory]
}

func (m *membership) init() {
	m.changing, m.changed, m.doubt = make(chan struct{}, 1), wake.NewSignal(), wake.NewSignal()
	m.published.Store(new([]*pb.Member))
	m.directory.Store(&directory{})
}

// members has the leader make a change, or none, and list the members. It tries
// until ctx or limit ends: every change may be repeated.
func (s *Server) members(ctx, limit context.Context, change *pb.MemberChange) (*pb.Response, error) {
	held, release := wake.Either(ctx, limit)
	defer release()
	for held.Err() == nil {
		e := s.epoch.Load()
		attempt, end := wake.Either(held, e.ctx)
		list, err := s.askLeader(attempt, e, change)
		end()
		if err == nil {
			return &pb.Response{Revision: s.machine.History().Revision, Members: list}, nil
		}
		if refusal := pb.AsError(err); refusal != nil {
			return nil, refusal
		}
		wake.After(held, retryPause)
	}
	if change == nil || s.ctx.Err() != nil {
		return nil, s.interrupted(wake.Ended(ctx, limit))
	}
	return nil, backend.Interrupted(wake.Ended(ctx, limit), memberLink{s}.Trouble(), true)
}

// askLeader makes one attempt. Only an error that is a *pb.Error is final.
func (s *Server) askLeader(ctx context.Context, e *epoch, change *pb.MemberChange) (*pb.MemberList, error) {
	switch {
	case e.office != nil:
		return s.changeMembers(ctx, e.office, change)
	case e.leader == 0:
		return nil, errors.New(s.explain("has no leader"))
	default:
		return s.transport.Members(ctx, e.leader, change)
	}
}

// Members passes a question on to the leader, for a caller that cannot know who
// that is. A change is not passed on: its sender tries again.
func (h peerHandler) Members(ctx context.Context, change *pb.MemberChange) (*pb.MemberList, error) {
	e := h.epoch.Load()
	if change != nil && e.office == nil {
		return nil, errNotLeader
	}
	ctx, release := wake.Either(ctx, e.ctx)
	defer release()
	ctx, cancel := context.WithTimeout(ctx, changeTimeout)
	defer cancel()
	return h.askLeader(ctx, e, change)
}

// describe lists the roster for clients.
func (s *Server) describe(roster *transport.Roster, reachable func(id uint64) bool) []*pb.Member {
	published := *s.membership.published.Load()
	members := make([]*pb.Member, len(roster.Members))
	for i, m := range roster.Members {
		members[i] = &pb.Member{
			Id: m.ID, Name: m.Name, PeerUrls: m.URLs, ClientUrls: clientURLs(published, m.ID), Reachable: m.ID == s.self.ID || reachable(m.ID),
			Learner: m.Learner, PromotesItself: m.Rising, Started: m.Disk != 0,
		}
		// A client that follows this list must find at least the member it asked,
		// even before that has reached the log.
		if m.ID == s.self.ID {
			members[i].ClientUrls = s.config.ClientURLs
		}
	}
	return members
}

// directory is a pb.Directory with what it was made from.
type directory struct {
	roster    *transport.Roster
	published *[]*pb.Member
	voters    *pb.Directory
}

// Directory is where clients find the voters. It returns the same pointer until that may have changed.
func (s *Server) Directory() *pb.Directory {
	roster, published := s.transport.Roster(), s.membership.published.Load()
	if d := s.membership.directory.Load(); d.roster == roster && d.published == published {
		return d.voters
	}
	voters := &pb.Directory{}
	for _, member := range s.describe(roster, func(uint64) bool { return false }) {
		if member.GetId() == s.self.ID {
			voters.OwnUrls = member.GetClientUrls()
		}
		if !member.GetLearner() {
			voters.VoterUrls = append(voters.VoterUrls, member.GetClientUrls()...)
		}
	}
	s.membership.directory.Store(&directory{roster, published, voters})
	return voters
}

func (s *Server) notePublished() {
	published := s.machine.Status().GetMembers()
	s.membership.published.Store(&published)
}

func (s *Server) applyConfiguration(entry *raft.Log) {
	var ids []uint64
	for _, server := range raft.DecodeConfiguration(entry.Data).Servers {
		ids = append(ids, transport.MemberID(server.ID))
	}
	s.machine.Reconfigure(entry.Index, ids)
	s.notePublished()
	s.transport.Refresh()
}

// watchMembership stops a member that the cluster no longer counts. A removed
// member just stops hearing from the leader, and its own log need not say why.
func (s *Server) watchMembership() {
	for {
		select {
		case cause := <-s.transport.Disowned():
			if lost, ok := errors.AsType[transport.LostEntriesError](cause); ok {
				s.fail(s.errOldDirectory(lost))
			} else if errors.Is(cause, transport.ErrRemoved) {
				s.fail(s.errRemoved())
			} else {
				s.fail(errWiped(s.self.Name))
			}
			return
		case <-s.membership.doubt:
			if s.wasRemoved() {
				s.fail(s.errRemoved())
				return
			}
			wake.After(s.ctx, doubtPause)
		case <-s.ctx.Done():
			return
		}
	}
}

// wasRemoved takes any leader's word: ids are never used twice, and a member
// learns its own only once that has committed.
func (s *Server) wasRemoved() bool {
	ctx, cancel := context.WithCancel(s.ctx)
	defer cancel()
	for _, list := range askAll(ctx, s.transport.Refresh().Peers, patience, func(id uint64) (*pb.MemberList, error) {
		return s.transport.Members(ctx, id, nil)
	}) {
		return !slices.ContainsFunc(list.GetMembers(), func(m *pb.Member) bool { return m.GetId() == s.self.ID })
	}
	return false
}

func (s *Server) errRemoved() error {
	return permanent(fmt.Errorf("member %s (%016x) was removed from the cluster. To bring this host back, delete %s and run 'muster member add'",
		s.self.Name, s.self.ID, s.config.DataDir))
}

func (s *Server) errOldDirectory(lost transport.LostEntriesError) error {
	return permanent(fmt.Errorf("data directory %s: it is an old copy, or has lost writes: %[2]w. "+
		"If --data-dir is wrong, put that right. Otherwise run 'muster member remove %[3]s' and "+
		"'muster member add %[3]s', and start it on an empty directory with --initial-cluster-state=existing", s.config.DataDir, lost, s.self.Name))
}

func errWiped(name string) error {
	return permanent(fmt.Errorf("member %[1]s has run before with another data directory, and without it cannot take part under its old identity. "+
		"If --data-dir is wrong or not mounted, put that right. If the data is lost, run 'muster member remove %[1]s' and "+
		"'muster member add %[1]s', and start it on an empty directory with --initial-cluster-state=existing", name))
}
