package server

import (
	"cmp"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport"
)

const maxPollPause = 50 * time.Millisecond

// watchLeader replaces a dead leader without waiting for raft's timers, which
// take over a second. It only picks who campaigns and when; the election is raft's.
func (s *Server) watchLeader() {
	for polls, ledTerm := 0, s.raft.CurrentTerm(); s.ctx.Err() == nil; {
		if e := s.epoch.Load(); e.leader != 0 {
			ledTerm = e.term
		}
		s.setElectionTimeout(s.raft.CurrentTerm() - ledTerm)
		pause := s.untilLeaderless()
		if pause > 0 {
			polls = 0
		} else {
			s.membership.doubt.Raise()
			s.transport.ForgetLeader()
			s.campaignIfBest()
			polls++
			pause = wake.Backoff(polls, maxPollPause)
		}
		select {
		case <-time.After(pause):
		case <-s.transport.Hangups():
		case <-s.ctx.Done():
		}
	}
}

// untilLeaderless is how much more silence it takes; none if the leader has hung up.
func (s *Server) untilLeaderless() time.Duration {
	if s.raft.State() == raft.Leader {
		return transport.MinSilence
	}
	return s.transport.UntilLeaderless()
}

func (s *Server) standing() *peerpb.PeerStatus {
	state, sound := s.raft.State(), !s.diskStalled()
	fit, leaderless := state != raft.Leader && sound && s.leaving.Err() == nil && s.transport.Refresh().Votes, s.untilLeaderless() == 0
	standing := &peerpb.PeerStatus{
		Term: s.raft.CurrentTerm(), LastIndex: s.raft.LastIndex(),
		// Until an append ends, the log's length is not known and raft cannot vote.
		Leaderless: leaderless && s.disk.AppendingFor() == 0 && s.transport.Introduced(),
		Leading:    state == raft.Leader && sound,
		// Raft ignores the order to campaign while it is already a candidate.
		CanCampaign: fit && state == raft.Follower,
		// One that was ordered to campaign and lost takes the winner's entries, yet stays a candidate until its timer ends.
		Follows:      fit && (state == raft.Follower || state == raft.Candidate && !leaderless),
		AppliedIndex: s.applied.load(), Name: s.self.Name, DataDirId: s.self.Disk, Calls: s.metrics.calls.Counts(),
		MaxVersion: fsm.MaxVersion, SyncNanos: int64(s.disk.SyncTime()),
	}
	// A log that is empty after a snapshot leaves the term zero, and the choice to another.
	var last raft.Log
	if standing.GetLeaderless() && s.disk.Log.GetLog(standing.GetLastIndex(), &last) == nil {
		standing.LastTerm = last.Term
	}
	return standing
}

func (s *Server) campaignIfBest() {
	roster := s.transport.Refresh()
	if !roster.Votes {
		return
	}
	own := s.standing()
	agreeing, best := 1, own.GetCanCampaign()
	for member, other := range s.poll(s.ctx, roster.Voters, s.pollPatience()) {
		if other.GetLeading() || other.GetTerm() > own.GetTerm() {
			return
		}
		if other.GetLeaderless() {
			agreeing++
			best = best && cmp.Or(compareCandidates(own, other), cmp.Compare(s.self.ID, member.ID)) > 0
		}
	}
	// Meanwhile a leader may have spoken, or a candidate asked for our vote.
	if now := s.standing(); best && agreeing >= roster.Quorum() && now.GetLeaderless() && now.GetCanCampaign() && now.GetTerm() == own.GetTerm() {
		s.logger.Info("a majority has no leader; campaigning", "term", own.GetTerm()+1)
		_ = s.transport.Campaign() // it fails only at shutdown
	}
}

// compareCandidates prefers the log that the other could vote for.
func compareCandidates(a, b *peerpb.PeerStatus) int {
	able := func(s *peerpb.PeerStatus) int {
		if s.GetCanCampaign() {
			return 1
		}
		return 0
	}
	return cmp.Or(
		cmp.Compare(a.GetLastTerm(), b.GetLastTerm()), cmp.Compare(a.GetLastIndex(), b.GetLastIndex()),
		cmp.Compare(a.GetTerm(), b.GetTerm()), cmp.Compare(able(a), able(b)),
	)
}
