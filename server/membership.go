package server

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/jobfiles"
)

const (
	// maxMembers counts learners too.
	maxMembers = 15
	// newMemberPause is how often the leader looks at members that have yet to start or to catch up.
	newMemberPause = 100 * time.Millisecond
)

// membership is the leader's part in changing the members: it decides which changes are safe, and makes them.
type membership struct {
	node      *consensus.Node
	leader    *leader
	directory *directory
	files     *jobfiles.Service
	logger    hclog.Logger
	// changed wakes watchNewMembers.
	changed wake.Signal
}

// change makes a change, unless that is nil, and lists the members.
func (m *membership) change(
	ctx context.Context, l *consensus.Leadership, change *pb.MemberChange,
) (list *pb.MemberList, err error) {
	err = m.node.WithCommittedRoster(ctx, l, func(roster *consensus.Roster) error {
		if change != nil {
			if err := m.apply(ctx, roster, change); err != nil {
				return err
			}
		}
		members := m.directory.describe(m.node.Roster(), func(id uint64) bool { return m.node.Unreachable(id) == nil })
		list = &pb.MemberList{ClusterId: m.node.ClusterID(), LeaderId: l.Leader, Members: members}
		return nil
	})
	return list, err
}

func (m *membership) apply(ctx context.Context, roster *consensus.Roster, change *pb.MemberChange) error {
	member, found := roster.Find(change.GetId())
	switch kind := change.GetKind(); {
	case kind == pb.MemberChange_KIND_ADD, kind == pb.MemberChange_KIND_ADD_LEARNER:
		return m.add(ctx, roster, change)
	case kind == pb.MemberChange_KIND_REMOVE && !found:
		return nil
	case !found:
		return pb.Errorf(pb.Code_CODE_NOT_FOUND, "the cluster has no member %s", member)
	case kind == pb.MemberChange_KIND_REMOVE:
		return m.remove(ctx, roster, member)
	case kind == pb.MemberChange_KIND_PROMOTE:
		return m.promote(ctx, roster, member)
	case kind == pb.MemberChange_KIND_UPDATE:
		return m.update(ctx, roster, member, change.GetPeerUrls())
	case kind == pb.MemberChange_KIND_MOVE_LEADER:
		return m.moveLeader(ctx, member)
	default:
		return pb.Errorf(pb.Code_CODE_INVALID, "the leader does not know the change %v", kind)
	}
}

func (m *membership) add(ctx context.Context, roster *consensus.Roster, change *pb.MemberChange) error {
	member, err := parseUnique(roster, change.GetId(), change.GetName(), change.GetPeerUrls())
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
		return pb.Errorf(pb.Code_CODE_TOO_LARGE,
			"a cluster has at most %d members, learners included; remove one first", maxMembers)
	}
	member.Learner = true
	member.AutoPromote = change.GetKind() == pb.MemberChange_KIND_ADD
	return m.put(ctx, member, "member added as a learner")
}

// parseUnique refuses a name or an address that is another member's.
func parseUnique(roster *consensus.Roster, id uint64, name string, urls []string) (consensus.Member, error) {
	member, err := consensus.ParseMember(id, name, slices.Compact(slices.Sorted(slices.Values(urls))))
	if err != nil {
		return member, pb.Errorf(pb.Code_CODE_INVALID, "%v", err)
	}
	for _, other := range roster.Members {
		switch {
		case other.ID == id:
		case name != "" && other.Name == name:
			return member, pb.Errorf(pb.Code_CODE_CONFLICT,
				"the cluster already has a member %s; remove it first, or choose another name", other)
		case other.SharesAddress(member):
			return member, pb.Errorf(pb.Code_CODE_CONFLICT,
				"member %s is already at %s; remove it first", other, strings.Join(other.URLs, ","))
		}
	}
	return member, nil
}

func (m *membership) promote(ctx context.Context, roster *consensus.Roster, member consensus.Member) error {
	if !member.Learner {
		return nil
	}
	committed := m.node.CommitIndex()
	caughtUp := func(status *peerpb.PeerStatus) bool { return status.GetAppliedIndex() >= committed }
	status := m.pollUntil(ctx, 1, caughtUp, member)[member.ID]
	if status == nil || ctx.Err() != nil {
		return refusal(ctx, pb.Code_CODE_BEHIND,
			"member %s has not caught up with the leader, or is not running, so it cannot vote yet", member)
	}
	if err := m.files.HoldsAll(ctx, member.ID); err != nil {
		return refusal(ctx, pb.Code_CODE_BEHIND,
			"member %s has not caught up with the jobs' code, so it cannot vote yet: %v", member, err)
	}
	member = completeRecord(roster, member, status)
	member.Learner, member.AutoPromote = false, false
	return m.put(ctx, member, "member promoted to a voter")
}

// refusal is a final answer, unless ctx has ended: that may be why the check failed, so the change is tried again.
func refusal(ctx context.Context, code pb.Code, format string, args ...any) error {
	return cmp.Or[error](ctx.Err(), pb.Errorf(code, format, args...))
}

func (m *membership) remove(ctx context.Context, roster *consensus.Roster, member consensus.Member) error {
	if !member.Learner {
		if roster.Size() == 1 {
			return pb.Errorf(pb.Code_CODE_UNSAFE, "member %s is the only one that votes, and cannot be removed", member)
		}
		if err := m.checkQuorumWithout(ctx, roster, member, roster.Size()-1, "removing"); err != nil {
			return err
		}
		// Even a member that is down may have the last copy.
		if err := m.files.HoldsAll(ctx, m.node.Self().ID); err != nil {
			return refusal(ctx, pb.Code_CODE_UNSAFE, "removing %s could lose jobs' code that the leader lacks: %v; "+
				"if this lasts, start the members that are down, or cancel the jobs whose code "+
				"'muster snapshot save' cannot get", member, err)
		}
	}
	return m.report(m.node.RemoveMember(member.ID), member, "member removed")
}

func (m *membership) update(
	ctx context.Context, roster *consensus.Roster, member consensus.Member, urls []string,
) error {
	moved, err := parseUnique(roster, member.ID, member.Name, urls)
	if err != nil || slices.Equal(moved.URLs, member.URLs) {
		return err
	}
	// It is out of reach until it is restarted at its new address.
	if !member.Learner && roster.Size() > 1 && !moved.SharesAddress(member) {
		if err := m.checkQuorumWithout(ctx, roster, member, roster.Size(), "moving"); err != nil {
			return err
		}
	}
	member.URLs = moved.URLs
	return m.put(ctx, member, "member's peer URLs changed")
}

// checkQuorumWithout refuses unless the other voters that are up make a majority of size.
// If the member is this one, it transfers its leadership, and the next leader makes the change.
func (m *membership) checkQuorumWithout(
	ctx context.Context, roster *consensus.Roster, member consensus.Member, size int, doing string,
) error {
	others := slices.DeleteFunc(slices.Clone(roster.Voters), func(v consensus.Member) bool { return v.ID == member.ID })
	quorum, self := size/2+1, 1
	if member.ID == m.node.Self().ID {
		self = 0
	}
	up := m.pollUntil(ctx, quorum-self, (*peerpb.PeerStatus).GetFollows, others...)
	if len(up)+self < quorum || ctx.Err() != nil {
		var down string
		for _, other := range others {
			if up[other.ID] == nil {
				down += fmt.Sprintf("; %s is not up", other)
			}
		}
		return refusal(ctx, pb.Code_CODE_UNSAFE, "%s %s would lose the quorum: %d of %d voters must be up, "+
			"and %d would be%s", doing, member, quorum, size, len(up)+self, down)
	}
	if self == 0 {
		m.node.TransferLeadership(ctx)
		return consensus.ErrNotLeader
	}
	return nil
}

// moveLeader succeeds only at the target, once that leads and the change has been sent there.
func (m *membership) moveLeader(ctx context.Context, target consensus.Member) error {
	if target.ID == m.node.Self().ID {
		return nil
	}
	if target.Learner {
		return pb.Errorf(pb.Code_CODE_INVALID, "member %s is a learner, and cannot lead", target)
	}
	// Writes wait while the target catches up, so it must be close.
	committed := m.node.CommitIndex()
	caughtUp := func(s *peerpb.PeerStatus) bool { return s.GetFollows() && s.GetLastIndex() >= committed }
	status := m.pollUntil(ctx, 1, caughtUp, target)[target.ID]
	if status == nil || ctx.Err() != nil {
		return refusal(ctx, pb.Code_CODE_UNSAFE, "member %s is not up, or has not caught up, and cannot lead", target)
	}
	// A target that is still a candidate has its turn when the change is sent again.
	if status.GetCanCampaign() {
		m.node.TransferTo(target)
	}
	wake.After(ctx, m.node.ElectionTimeout()) // ctx ends with this member's leadership
	return consensus.ErrNotLeader
}

// pollUntil polls until enough members are ready, or for about a second, and returns the statuses of those that are.
func (m *membership) pollUntil(
	ctx context.Context, enough int, ready func(*peerpb.PeerStatus) bool, members ...consensus.Member,
) map[uint64]*peerpb.PeerStatus {
	ctx, cancel := context.WithTimeout(ctx, consensus.StallTimeout+m.node.Allowance())
	defer cancel()
	found := map[uint64]*peerpb.PeerStatus{}
	for pause := time.Duration(0); len(found) < enough && wake.After(ctx, pause); pause = consensus.RetryPause {
		for member, status := range m.node.Poll(ctx, members, pollTimeout) {
			if ready(status) {
				found[member.ID] = status
			}
			if len(found) >= enough {
				break
			}
		}
	}
	return found
}

// completeRecord adds to a member's record what the member says of itself.
func completeRecord(roster *consensus.Roster, member consensus.Member, status *peerpb.PeerStatus) consensus.Member {
	member.DataDirID = cmp.Or(member.DataDirID, status.GetDataDirId())
	if !slices.ContainsFunc(roster.Members, func(m consensus.Member) bool { return m.Name == status.GetName() }) {
		member.Name = cmp.Or(member.Name, status.GetName())
	}
	return member
}

func (m *membership) put(ctx context.Context, member consensus.Member, event string) error {
	return m.report(m.node.PutMember(ctx, member, m.leader.proposeEmpty), member, event)
}

// report follows each attempt at a change. Even one that failed may have changed the roster.
func (m *membership) report(err error, member consensus.Member, event string) error {
	m.changed.Raise()
	if err == nil {
		m.logger.Info(event, "member", member.String(), "id", fmt.Sprintf("%016x", member.ID),
			"peer_urls", strings.Join(member.URLs, ","))
	}
	return err
}

// watchNewMembers records the data directory of each member that has started,
// and promotes the learners that were added to vote.
func (m *membership) watchNewMembers(l *consensus.Leadership) {
	ctx := l.Context
	isComplete := func(member consensus.Member) bool { return member.DataDirID != 0 && !member.AutoPromote }
	for committed := m.node.CommitIndex(); ctx.Err() == nil; {
		pending := slices.DeleteFunc(slices.Clone(m.node.LatestRoster().Members), isComplete)
		if len(pending) == 0 {
			m.changed.Wait(ctx)
			continue
		}
		if slices.ContainsFunc(pending, func(member consensus.Member) bool { return member.ID == l.Leader }) {
			m.advance(l, l.Leader, m.node.Status())
		}
		for member, status := range m.node.Poll(ctx, pending, consensus.StallTimeout) {
			// Under load nobody is level with the commit index of this instant.
			if member.DataDirID == 0 || status.GetAppliedIndex() >= committed {
				m.advance(l, member.ID, status)
			}
		}
		committed = m.node.CommitIndex()
		wake.After(ctx, newMemberPause)
	}
}

// advance takes a new member one step on. What fails is tried again in the next round.
func (m *membership) advance(l *consensus.Leadership, id uint64, status *peerpb.PeerStatus) {
	_ = m.node.WithCommittedRoster(l.Context, l, func(roster *consensus.Roster) error {
		switch member, found := roster.Find(id); {
		case found && member.DataDirID == 0:
			return m.put(l.Context, completeRecord(roster, member, status), "member has started for the first time")
		case member.AutoPromote:
			return m.promote(l.Context, roster, member)
		default:
			return nil
		}
	})
}
