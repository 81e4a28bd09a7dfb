package consensus

import (
	"slices"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

const (
	maxPollPause = 50 * time.Millisecond
	// maxDoublings bounds the back-off after failed elections.
	maxDoublings = 3
)

// watchLeader replaces a dead leader without waiting for raft's timers, which
// take over a second. It only picks who campaigns and when; the election is raft's.
func (n *Node) watchLeader() {
	var electionTimeout time.Duration
	for polls, ledTerm := 0, n.Term(); n.ctx.Err() == nil; {
		if l := n.Leadership(); l.Leader != 0 {
			ledTerm = l.Term
		}
		// It doubles for each term without a leader, in case the voters are slower than they have been seen to be.
		if next := n.ElectionTimeout() << min(n.Term()-ledTerm, maxDoublings); next != electionTimeout {
			electionTimeout = next
			n.reload(func(config *raft.ReloadableConfig) { config.ElectionTimeout = next })
		}
		pause := n.untilLeaderless()
		if pause > 0 {
			polls = 0
		} else {
			n.admission.leaderless.Raise()
			n.forgetLeader()
			n.campaignIfBest()
			polls++
			pause = wake.Backoff(polls, maxPollPause)
		}
		select {
		case <-time.After(pause):
		case <-n.follower.disconnects:
		case <-n.ctx.Done():
		}
	}
}

// untilLeaderless is silenceLeft, except that the leader never takes itself for lost.
func (n *Node) untilLeaderless() time.Duration {
	if n.raft.State() == raft.Leader {
		return minSilence
	}
	return n.silenceLeft()
}

// Status describes this member to the others.
func (n *Node) Status() *peerpb.PeerStatus {
	state := n.raft.State()
	healthy := !n.diskStalled()
	leaderless := n.untilLeaderless() == 0
	eligible := state != raft.Leader && healthy && !wake.Closed(n.config.Leaving) && n.LatestRoster().Votes
	status := &peerpb.PeerStatus{
		Name: n.self.Name, DataDirId: n.self.DataDirID, SyncNanos: int64(n.disk.SyncTime()),
		Term: n.Term(), LastIndex: n.LastIndex(), AppliedIndex: n.AppliedIndex(),
		// Until an append ends, the log's length is not known and raft cannot vote.
		Leaderless: leaderless && n.disk.AppendingFor() == 0 && wake.Closed(n.admission.greeted),
		Leading:    state == raft.Leader && healthy,
		// Raft ignores the order to campaign while it is already a candidate.
		CanCampaign: eligible && state == raft.Follower,
		// A member that was ordered to campaign and lost takes the winner's entries, yet stays a candidate for a time.
		Follows: eligible && (state == raft.Follower || state == raft.Candidate && !leaderless),
	}
	// A log that is empty after a snapshot leaves the term zero, and the choice to another.
	var last raft.Log
	if status.GetLeaderless() && n.store.Log.GetLog(status.GetLastIndex(), &last) == nil {
		status.LastTerm = last.Term
	}
	n.callbacks.Describe(status)
	return status
}

func (n *Node) campaignIfBest() {
	roster := n.LatestRoster()
	if !roster.Votes {
		return
	}
	own := n.Status()
	agreeing, best := 1, own.GetCanCampaign()
	for member, other := range n.Poll(n.ctx, roster.Voters, n.pollTimeout()) {
		if other.GetLeading() || other.GetTerm() > own.GetTerm() {
			return
		}
		if other.GetLeaderless() {
			agreeing++
			best = best && slices.Compare(rank(n.self.ID, own), rank(member.ID, other)) > 0
		}
	}
	// Meanwhile a leader may have spoken, or a candidate asked for our vote.
	now := n.Status()
	unchanged := now.GetLeaderless() && now.GetCanCampaign() && now.GetTerm() == own.GetTerm()
	if best && agreeing >= roster.Quorum() && unchanged {
		n.logger.Info("a majority has no leader; campaigning", "term", own.GetTerm()+1)
		_ = n.Campaign() // it fails only at shutdown
	}
}

// rank orders candidates. The log that the others could vote for comes out highest.
func rank(id uint64, s *peerpb.PeerStatus) []uint64 {
	able := uint64(0)
	if s.GetCanCampaign() {
		able = 1
	}
	return []uint64{s.GetLastTerm(), s.GetLastIndex(), s.GetTerm(), able, id}
}

// Campaign makes this member stand for election at once, without a pre-vote.
// Raft checks nothing, so the caller must know that the leader is gone.
func (n *Node) Campaign() error {
	n.follower.hear(n.self.ID)
	_, err := n.deliver(&raft.TimeoutNowRequest{RPCHeader: header(n.self.ID)}, nil)
	return err
}

// forgetLeader is for a member whose leader has gone. One that lost an election begun by Campaign follows the winner
// while still a candidate, and raft's candidates never forget a leader: it would refuse every vote for ever.
func (n *Node) forgetLeader() {
	if _, leader := n.raft.LeaderWithID(); leader != "" && n.raft.State() == raft.Candidate {
		nobody := raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax}
		_, _ = n.deliver(&raft.AppendEntriesRequest{RPCHeader: nobody, Term: n.Term()}, nil) // fails only at shutdown
	}
}
