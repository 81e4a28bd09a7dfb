package server

import (
	"fmt"
	"strings"
	"time"

	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport"
)

// patience is how long a member goes without a leader, or without progress,
// before it sends its clients elsewhere, not counting the allowance for slow machines.
// An ordinary election is well inside it.
const patience = time.Second

// Health is cheap enough to ask for every ping.
func (s *Server) Health() *pb.Health {
	cluster, member, term := s.Identity()
	return &pb.Health{ClusterId: cluster, MemberId: member, Term: term, Trouble: s.trouble()}
}

// Identity names the cluster, this member and its term.
func (s *Server) Identity() (cluster, member, term uint64) {
	return s.disk.Identity.ClusterID, s.self.ID, s.raft.CurrentTerm()
}

// Leaving is closed once clients should move to another member.
func (s *Server) Leaving() <-chan struct{} { return s.leaving.Done() }

func (s *Server) trouble() string {
	if cause := s.failure.Load(); cause != nil {
		return fmt.Sprintf("member %s has failed: %v", s.self.Name, *cause)
	}
	if s.leaving.Err() != nil {
		return fmt.Sprintf("member %s is shutting down", s.self.Name)
	}
	if refusal := s.corrupt.Load(); refusal != nil {
		return refusal.GetMessage()
	}
	return s.quorumTrouble()
}

func (s *Server) quorumTrouble() string {
	overdue := func(since time.Time) bool {
		// The first comparison spares a healthy member the second, which takes locks.
		return !since.IsZero() && time.Since(since) > patience && time.Since(since) > patience+s.allowance()
	}
	e := s.epoch.Load()
	writes, writesSince := s.proposals.backlog()
	switch awaited := s.transport.Awaited(); {
	case len(awaited) > 0:
		return fmt.Sprintf("no quorum: member %s has a new data directory, and forms a cluster only once every initial member has answered; it awaits %s",
			s.self.Name, nameAll(awaited))
	case e.leader == 0 && (e.term == 0 || overdue(e.began)):
		return s.explain("has no leader")
	case s.diskStalled():
		return fmt.Sprintf("member %s has waited %v for its disk", s.self.Name, s.disk.AppendingFor().Round(time.Second))
	case writes > 0 && overdue(writesSince), overdue(s.reads.waitingSince()):
		return s.explain("gets no answers through the leader")
	case overdue(s.applied.behindSince(s.transport.AnnouncedCommit())):
		return fmt.Sprintf("member %s has fallen behind the leader", s.self.Name)
	}
	return ""
}

// explain names the members that are missing, if any are.
func (s *Server) explain(symptom string) string {
	var missing []transport.Member
	roster := s.transport.Roster()
	for _, peer := range roster.Voters {
		if s.transport.Absence(peer.ID) != nil {
			missing = append(missing, peer)
		}
	}
	text := fmt.Sprintf("member %s %s", s.self.Name, symptom)
	if len(missing) > 0 {
		text += " and cannot reach " + nameAll(missing)
	}
	if members := roster.Size(); members-len(missing) < roster.Quorum() {
		text = fmt.Sprintf("no quorum: %s; %d of the %d members must be up and connected", text, roster.Quorum(), members)
	}
	return text
}

func nameAll(members []transport.Member) string {
	names := make([]string, len(members))
	for i, member := range members {
		names[i] = fmt.Sprintf("%s (%s)", member, member.Addrs[0])
	}
	return strings.Join(names, ", ")
}
