package server

import (
	"cmp"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/fsm"
	"github.com/muster/muster/internal/pb/peerpb"
	"github.com/muster/muster/internal/plumbing/wake"
)

const (
	// leaderSilence is how long a follower hears nothing before it asks around.
	// Heartbeats come every 60 to 120 ms.
	leaderSilence = 200 * time.Millisecond
	// pollPatience is how long it waits for answers, the leader's included.
	pollPatience = 50 * time.Millisecond
	maxPollPause = 50 * time.Millisecond
	// stallLimit is how long a leader's append may take before it falls silent.
	stallLimit = time.Second
)

func (s *Server) diskStalled() bool { return s.disk.AppendingFor() > stallLimit }

// watchLeader replaces a dead leader without waiting for raft's timers, which
// take over a second. It only picks who campaigns and when; the election is raft's.
func (s *Server) watchLeader() {
	for polls := 0; s.ctx.Err() == nil; {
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
		return leaderSilence
	}
	return max(leaderSilence-time.Since(s.transport.HeardAt()), 0)
}

func (s *Server) standing() *peerpb.Standing {
	state, sound := s.raft.State(), !s.diskStalled()
	fit, leaderless := state != raft.Leader && sound && s.leaving.Err() == nil && s.transport.Refresh().Votes, s.untilLeaderless() == 0
	standing := &peerpb.Standing{
		Term: s.raft.CurrentTerm(), LastIndex: s.raft.LastIndex(), Leaderless: leaderless,
		Leading: state == raft.Leader && sound,
		// Raft ignores the order to campaign while it is already a candidate.
		CanCampaign: fit && state == raft.Follower,
		// One that was ordered to campaign and lost takes the winner's entries, yet stays a candidate until its timer ends.
		Follows:      fit && (state == raft.Follower || state == raft.Candidate && !leaderless),
		AppliedIndex: s.applied.load(), Name: s.self.Name, Disk: s.self.Disk, Calls: s.metrics.calls.Counts(),
		MaxVersion: fsm.MaxVersion,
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
	for member, other := range s.poll(s.ctx, roster.Voters, pollPatience) {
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
func compareCandidates(a, b *peerpb.Standing) int {
	able := func(s *peerpb.Standing) int {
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
