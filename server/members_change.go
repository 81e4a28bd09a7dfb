package server

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport"
)

// This is the leader's part in changing the members, one at a time.

const (
	// maxMembers counts learners too.
	maxMembers = 15
	// tendPause is how often the leader looks at members that have yet to start or to catch up.
	tendPause = 100 * time.Millisecond
)

// changeMembers makes a change, unless that is nil, and lists the members.
func (s *Server) changeMembers(ctx context.Context, o *office, change *pb.MemberChange) (list *pb.MemberList, err error) {
	err = s.withSettledRoster(ctx, o, func(roster *transport.Roster) error {
		if change != nil {
			if err := s.change(ctx, roster, change); err != nil {
				return err
			}
		}
		list = &pb.MemberList{ClusterId: s.disk.Identity.ClusterID, LeaderId: s.self.ID}
		list.Members = s.describe(s.transport.Roster(), func(id uint64) bool { return s.transport.Absence(id) == nil })
		return nil
	})
	return list, err
}

// withSettledRoster runs use on members that have committed, and that a majority
// has just confirmed to be the latest. No other change is made meanwhile.
func (s *Server) withSettledRoster(ctx context.Context, o *office, use func(*transport.Roster) error) error {
	select {
	case s.membership.changing <- struct{}{}:
		defer func() { <-s.membership.changing }()
	case <-ctx.Done():
		return ctx.Err()
	}
	index, err := s.confirmIndex(ctx, o, s.self.ID)
	if err != nil {
		return err
	}
	if !s.applied.await(ctx, ctx, index) {
		return ctx.Err()
	}
	roster := s.transport.Refresh()
	// In a later term the configuration could be another leader's, and uncommitted.
	if s.raft.CurrentTerm() != o.term {
		return errNotLeader
	}
	return use(roster)
}

func (s *Server) change(ctx context.Context, roster *transport.Roster, change *pb.MemberChange) error {
	member, found := roster.Find(change.GetId())
	switch kind := change.GetKind(); {
	case kind == pb.MemberChange_KIND_ADD, kind == pb.MemberChange_KIND_ADD_LEARNER:
		return s.addMember(ctx, roster, change)
	case kind == pb.MemberChange_KIND_REMOVE && !found:
		return nil
	case !found:
		return pb.Errorf(pb.Code_CODE_NOT_FOUND, "the cluster has no member %s", member)
	case kind == pb.MemberChange_KIND_REMOVE:
		return s.removeMember(ctx, roster, member)
	case kind == pb.MemberChange_KIND_PROMOTE:
		return s.promoteMember(ctx, roster, member)
	case kind == pb.MemberChange_KIND_UPDATE:
		return s.updateMember(ctx, roster, member, change.GetPeerUrls())
	case kind == pb.MemberChange_KIND_MOVE_LEADER:
		return s.moveLeader(ctx, member)
	default:
		return pb.Errorf(pb.Code_CODE_INVALID, "the leader does not know the change %v", kind)
	}
}

func (s *Server) addMember(ctx context.Context, roster *transport.Roster, change *pb.MemberChange) error {
	member, err := placeMember(roster, change.GetId(), change.GetName(), change.GetPeerUrls())
	if err != nil {
		return err
	}
	if earlier, found := roster.Find(member.ID); found {
		if slices.Equal(earlier.URLs, member.URLs) {
			return nil
		}
		return pb.Errorf(pb.Code_CODE_CONFLICT, "member %s already has the id %016x", earlier, member.ID)
	}
	if len(roster.Members) >= maxMembers {
		return pb.Errorf(pb.Code_CODE_TOO_LARGE, "a cluster has at most %d members, learners included; remove one first", maxMembers)
	}
	member.Learner, member.Rising = true, change.GetKind() == pb.MemberChange_KIND_ADD
	return s.record(ctx, member, "member added as a learner")
}

// placeMember refuses a name or an address that is another member's.
func placeMember(roster *transport.Roster, id uint64, name string, urls []string) (transport.Member, error) {
	member, err := transport.ParseMember(id, name, slices.Compact(slices.Sorted(slices.Values(urls))))
	if err != nil {
		return member, pb.Errorf(pb.Code_CODE_INVALID, "%v", err)
	}
	for _, other := range roster.Members {
		switch {
		case other.ID == id:
		case name != "" && other.Name == name:
			return member, pb.Errorf(pb.Code_CODE_CONFLICT, "the cluster already has a member %s; remove it first, or choose another name", other)
		case other.SharesAddress(member):
			return member, pb.Errorf(pb.Code_CODE_CONFLICT, "member %s is already at %s; remove it first", other, strings.Join(other.URLs, ","))
		}
	}
	return member, nil
}

func (s *Server) promoteMember(ctx context.Context, roster *transport.Roster, member transport.Member) error {
	if !member.Learner {
		return nil
	}
	committed := s.raft.CommitIndex()
	standing := s.awaitStandings(ctx, []transport.Member{member}, 1, func(standing *peerpb.PeerStatus) bool {
		return standing.GetAppliedIndex() >= committed
	})[member.ID]
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case standing == nil:
		return pb.Errorf(pb.Code_CODE_BEHIND, "member %s has not caught up with the leader, or is not running, so it cannot vote yet", member)
	}
	if err := s.files.HoldsAll(ctx, member.ID); err != nil {
		return cmp.Or[error](ctx.Err(), pb.Errorf(pb.Code_CODE_BEHIND, "member %s has not caught up with the jobs' code, so it cannot vote yet: %v", member, err))
	}
	member = introduced(roster, member, standing)
	member.Learner, member.Rising = false, false
	return s.record(ctx, member, "member promoted to a voter")
}

func (s *Server) removeMember(ctx context.Context, roster *transport.Roster, member transport.Member) error {
	if !member.Learner {
		if roster.Size() == 1 {
			return pb.Errorf(pb.Code_CODE_UNSAFE, "member %s is the only one that votes, and cannot be removed", member)
		}
		if err := s.doWithout(ctx, roster, member, roster.Size()-1, "removing"); err != nil {
			return err
		}
		// Even a member that is down may have the last copy.
		if err := s.files.HoldsAll(ctx, s.self.ID); err != nil {
			return cmp.Or[error](ctx.Err(), pb.Errorf(pb.Code_CODE_UNSAFE, "removing %s could lose jobs' code that the leader lacks: %v; "+
				"if this lasts, start the members that are down, or cancel the jobs whose code 'muster snapshot save' cannot get", member, err))
		}
	}
	return s.reconfigure(member, "member removed", func() error { return s.raft.RemoveServer(member.Server().ID, 0, s.electionTimeout()).Error() })
}

func (s *Server) updateMember(ctx context.Context, roster *transport.Roster, member transport.Member, urls []string) error {
	moved, err := placeMember(roster, member.ID, member.Name, urls)
	if err != nil || slices.Equal(moved.URLs, member.URLs) {
		return err
	}
	// It is out of reach until it is restarted at its new address.
	if !member.Learner && roster.Size() > 1 && !moved.SharesAddress(member) {
		if err := s.doWithout(ctx, roster, member, roster.Size(), "moving"); err != nil {
			return err
		}
	}
	member.URLs = moved.URLs
	return s.record(ctx, member, "member's peer URLs changed")
}

// doWithout refuses unless the other voters that are well make a majority of
// size. If the member is this one, it hands over, and the change is its heir's to make.
func (s *Server) doWithout(ctx context.Context, roster *transport.Roster, member transport.Member, size int, doing string) error {
	others := slices.DeleteFunc(slices.Clone(roster.Voters), func(m transport.Member) bool { return m.ID == member.ID })
	quorum, self := size/2+1, 1
	if member.ID == s.self.ID {
		self = 0
	}
	well := s.awaitStandings(ctx, others, quorum-self, (*peerpb.PeerStatus).GetFollows)
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if len(well)+self < quorum {
		reason := fmt.Sprintf("%s %s would lose the quorum: %d of %d voters must be up, and %d would be", doing, member, quorum, size, len(well)+self)
		for _, other := range others {
			if well[other.ID] == nil {
				reason += fmt.Sprintf("; %s is not up", other)
			}
		}
		return pb.Errorf(pb.Code_CODE_UNSAFE, "%s", reason)
	}
	if member.ID == s.self.ID {
		s.abdicate(ctx)
		return errNotLeader
	}
	return nil
}

// moveLeader succeeds only at the heir, once the change has been sent there.
func (s *Server) moveLeader(ctx context.Context, heir transport.Member) error {
	if heir.ID == s.self.ID {
		return nil
	}
	if heir.Learner {
		return pb.Errorf(pb.Code_CODE_INVALID, "member %s is a learner, and cannot lead", heir)
	}
	// Writes wait while the heir catches up, so it must be close.
	committed := s.raft.CommitIndex()
	standing := s.awaitStandings(ctx, []transport.Member{heir}, 1, func(standing *peerpb.PeerStatus) bool {
		return standing.GetFollows() && standing.GetLastIndex() >= committed
	})[heir.ID]
	if ctx.Err() != nil {
		return ctx.Err()
	}
	if standing == nil {
		return pb.Errorf(pb.Code_CODE_UNSAFE, "member %s is not up, or has not caught up, and cannot lead", heir)
	}
	// One that is still a candidate has its turn when the change is sent again.
	if standing.GetCanCampaign() {
		s.handTo(heir)
	}
	wake.After(ctx, s.electionTimeout()) // ctx ends with this member's office
	return errNotLeader
}

// awaitStandings polls until enough members are fit, or for a second, and returns those that are.
func (s *Server) awaitStandings(ctx context.Context, members []transport.Member, enough int, fit func(*peerpb.PeerStatus) bool) map[uint64]*peerpb.PeerStatus {
	ctx, cancel := context.WithTimeout(ctx, patience+s.allowance())
	defer cancel()
	found := map[uint64]*peerpb.PeerStatus{}
	for pause := time.Duration(0); len(found) < enough && wake.After(ctx, pause); pause = retryPause {
		for member, standing := range s.poll(ctx, members, patience/2) {
			if fit(standing) {
				found[member.ID] = standing
			}
			if len(found) >= enough {
				break
			}
		}
	}
	return found
}

// introduced completes a member's record with what it says of itself.
func introduced(roster *transport.Roster, member transport.Member, standing *peerpb.PeerStatus) transport.Member {
	if member.Disk == 0 {
		member.Disk = standing.GetDataDirId()
	}
	if member.Name == "" && !slices.ContainsFunc(roster.Members, func(m transport.Member) bool { return m.Name == standing.GetName() }) {
		member.Name = standing.GetName()
	}
	return member
}

// record adds a member's record to the configuration, or replaces it.
func (s *Server) record(ctx context.Context, member transport.Member, event string) error {
	server, put := member.Server(), s.raft.AddVoter
	if member.Learner {
		put = s.raft.AddNonvoter
	}
	return s.reconfigure(member, event, func() error {
		var committed raft.Future
		submit := func() { committed = put(server.ID, server.Address, 0, s.electionTimeout()) }
		prompt := func() { s.propose(&logpb.Entry{}, nil, make(chan error, 1)) }
		if _, known := s.transport.Roster().Find(member.ID); !known || member.ID == s.self.ID {
			submit()
		} else if err := s.transport.Replace(ctx, member.ID, prompt, submit); err != nil {
			return err
		}
		return committed.Error()
	})
}

func (s *Server) reconfigure(member transport.Member, event string, commit func() error) error {
	if !s.unsettled.TryAcquire(1) { // Close is waiting
		return errNotLeader
	}
	defer s.unsettled.Release(1)
	err := commit()
	// Reads rest on this: the roster is never more than one change behind.
	s.transport.Refresh()
	s.membership.changed.Raise()
	if err == nil {
		s.logger.Info(event, "member", member.String(), "id", fmt.Sprintf("%016x", member.ID), "peer_urls", strings.Join(member.URLs, ","))
	}
	return err
}

// tendMembers records the disk of each member that has started, and promotes
// the learners that were added to vote, until the office ends.
func (s *Server) tendMembers(ctx context.Context, o *office) {
	for committed := s.raft.CommitIndex(); ctx.Err() == nil; {
		pending := slices.DeleteFunc(slices.Clone(s.transport.Refresh().Members), func(m transport.Member) bool { return m.Disk != 0 && !m.Rising })
		if len(pending) == 0 {
			s.membership.changed.Wait(ctx)
			continue
		}
		// What fails here is tried again in the next round.
		if slices.ContainsFunc(pending, func(m transport.Member) bool { return m.ID == s.self.ID }) {
			_ = s.tend(ctx, o, s.self.ID, s.standing())
		}
		for member, standing := range s.poll(ctx, pending, patience) {
			// Under load nobody is level with the commit index of this instant.
			if member.Disk == 0 || standing.GetAppliedIndex() >= committed {
				_ = s.tend(ctx, o, member.ID, standing)
			}
		}
		committed = s.raft.CommitIndex()
		wake.After(ctx, tendPause)
	}
}

func (s *Server) tend(ctx context.Context, o *office, id uint64, standing *peerpb.PeerStatus) error {
	return s.withSettledRoster(ctx, o, func(roster *transport.Roster) error {
		switch member, found := roster.Find(id); {
		case found && member.Disk == 0:
			return s.record(ctx, introduced(roster, member, standing), "member has started for the first time")
		case member.Rising:
			return s.promoteMember(ctx, roster, member)
		default:
			return nil
		}
	})
}
