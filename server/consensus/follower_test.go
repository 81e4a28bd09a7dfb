package consensus

import (
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport"
)

func TestANoticeCommitsWithoutAnotherAppend(t *testing.T) {
	h := start(t)
	h.m2.append(&peerpb.Append{Term: 1}, 1, 1)
	h.m2.announce(1, 1)
	h.awaitCommit(1)

	h.m2.announce(1, 3) // ahead of its entry
	h.m2.append(&peerpb.Append{Term: 1, PreviousIndex: 2, PreviousTerm: 1}, 1, 1)
	h.awaitCommit(3)
}

func TestAnotherLeadersTailIsNeverCommitted(t *testing.T) {
	h := start(t)
	h.m2.append(&peerpb.Append{Term: 1}, 1, 1, 1)
	// The next leader shares only the first entry, and has committed two of its own.
	h.m3.announce(2, 3)
	h.m3.append(&peerpb.Append{Term: 2, CommitIndex: 3}, 1)
	h.m3.append(&peerpb.Append{Term: 2})
	h.awaitCommit(1)

	h.m3.append(&peerpb.Append{Term: 2, PreviousIndex: 1, PreviousTerm: 1}, 2, 2)
	h.awaitCommit(3)
}

func TestAnAppendIsAcceptedAgainAfterItsPredecessorWasCompacted(t *testing.T) {
	h := start(t)
	h.m2.append(&peerpb.Append{Term: 1, CommitIndex: 2}, 1, 1)
	h.m2.append(&peerpb.Append{Term: 1, PreviousIndex: 2, PreviousTerm: 1}, 1, 1)
	require.NoError(t, h.fakeDisk.DeleteRange(1, 2)) // as a snapshot does

	// The leader lost the reply and sends it again, and then walks back.
	h.m2.append(&peerpb.Append{Term: 1, PreviousIndex: 2, PreviousTerm: 1}, 1, 1)
	h.m2.append(&peerpb.Append{Term: 1, PreviousIndex: 1, PreviousTerm: 1, CommitIndex: 5}, 1, 1, 1, 1)
	h.awaitCommit(5)
}

func TestAnEntryCountsAsAppliedOnlyOnceItIs(t *testing.T) {
	h := start(t)
	open := h.machine.shut(t)
	h.m2.append(&peerpb.Append{Term: 1, CommitIndex: 1}, 1)
	require.EqualValues(t, 1, h.raft.AppliedIndex())
	require.Zero(t, h.AppliedIndex())
	require.False(t, h.applied.await(h.briefly(), h.ctx, 1))
	open()
	require.True(t, h.applied.await(h.ctx, h.ctx, 1))
}

func TestAHeartbeatIsAnsweredWhileTheLogIsBeingWritten(t *testing.T) {
	h := start(t)
	h.m2.append(&peerpb.Append{Term: 1})
	var appending sync.WaitGroup
	defer appending.Wait()
	defer h.fakeDisk.appends.shut(t)()
	appending.Go(func() {
		_, err := h.m2.send(&peerpb.Append{Term: 1}, 1)
		assert.NoError(t, err)
	})
	h.eventually(h.fakeDisk.appends.reached.Load)
	h.m2.append(&peerpb.Append{Term: 1})
}

func TestALeaderThatDisconnectsIsReplacedAtOnce(t *testing.T) {
	h := start(t)
	h.configure([]uint64{1, 2, 3})
	h.m2.append(&peerpb.Append{Term: 1})
	heartbeat := h.follower.lastHeard()
	require.NotZero(t, heartbeat)
	h.m2.append(&peerpb.Append{Term: 1, PreviousIndex: 1, PreviousTerm: 1}, 1)
	require.True(t, h.follower.lastHeard().After(heartbeat), "an append is as good as a heartbeat")

	h.m3.status.Store(&peerpb.PeerStatus{Leaderless: true})
	h.m2.link.Close()
	h.eventually(func() bool { return h.Leadership().Local })
}

func TestALearnerNeitherCampaignsNorCountsInAPoll(t *testing.T) {
	for learner, voters := range map[uint64][]uint64{1: {2, 3}, 3: {1, 2}} {
		h := start(t)
		h.configure(voters, learner)
		h.m2.status.Store(&peerpb.PeerStatus{Leaderless: learner == 1})
		h.m3.status.Store(&peerpb.PeerStatus{Leaderless: true})
		require.True(t, h.Status().GetLeaderless())
		h.campaignIfBest()
		require.NoError(t, h.AwaitIdle())
		require.EqualValues(t, 1, h.Term(), "m1 campaigned, with m%d as the learner", learner)
	}
}

func TestElectionsBackOffUntilThereIsALeader(t *testing.T) {
	h := start(t, func(config *Config) { config.ElectionTimeout = 0 })
	doubled := func() bool { return h.raft.ReloadableConfig().ElectionTimeout >= 2*h.ElectionTimeout() }
	h.eventually(func() bool {
		_, err := h.m2.requestVote(&peerpb.Vote{Term: h.Term() + 1})
		return err == nil && doubled()
	})
	h.eventually(func() bool {
		_, err := h.m2.send(&peerpb.Append{Term: h.Term()})
		return err == nil && !doubled()
	})
}

func TestACandidateThatLostForgetsTheWinnerOnceThatIsGone(t *testing.T) {
	h := start(t)
	require.NoError(t, h.Campaign())
	h.eventually(func() bool { return h.Term() == 1 })
	h.m2.append(&peerpb.Append{Term: 1})
	require.True(t, h.follows(2, 1))
	require.Equal(t, raft.Candidate, h.raft.State())

	h.m2.link.Close()
	h.eventually(func() bool { return h.follows(0, 1) })
}

func TestAMemberThatMissedAChangeVotesForTheNewMember(t *testing.T) {
	h := start(t)
	h.configure([]uint64{1, 2})
	for _, preVote := range []bool{true, false} {
		for lastTerm, want := range []bool{false, true} {
			vote := &peerpb.Vote{PreVote: preVote, Term: 2, LastIndex: 5, LastTerm: uint64(lastTerm)}
			granted, err := h.m3.requestVote(vote)
			require.NoError(t, err)
			require.Equal(t, want, granted, "%v", vote)
		}
	}
}

func TestAVoteIsGrantedOnlyOnceItIsOnDisk(t *testing.T) {
	h := start(t)
	h.fakeDisk.full.Store(true)
	_, err := h.m2.requestVote(&peerpb.Vote{Term: 2})
	require.ErrorContains(t, err, "the disk is full")

	h.fakeDisk.full.Store(false)
	granted, err := h.m2.requestVote(&peerpb.Vote{Term: 2})
	require.NoError(t, err)
	require.True(t, granted)
}

func TestAMemberThatIsWritingItsVoteAsksForNoPreVote(t *testing.T) {
	h := start(t)
	preVote := func() bool {
		_, granted, err := h.requestVote(serverID(3), &peerpb.Vote{Term: 2, PreVote: true})
		require.NoError(t, err)
		return granted
	}
	require.True(t, preVote())
	done := h.follower.beginVote(2)
	require.False(t, preVote())
	during := time.Now()
	done()
	require.False(t, h.follower.lastHeard().Before(during), "the silence counts from the end of the write")
}

func TestOnlyCommittedEntriesCountAsReached(t *testing.T) {
	h := start(t)
	h.Roster().peers[2].noteMatch(position{term: 2, index: 9})
	h.announceCommit(2, 7)
	require.Equal(t, map[uint64]uint64{2: 7, 3: 0}, h.reachedIndexes())
	// A later leader may have replaced entries 8 and 9.
	h.announceCommit(4, 12)
	require.Equal(t, map[uint64]uint64{2: 7, 3: 0}, h.reachedIndexes())
}

func TestAMemberThatHasLostEntriesIsExpelledBeforeItActs(t *testing.T) {
	h := start(t)
	entry := &peerpb.Message_Append{Append: &peerpb.Append{Term: 4, Entries: []*peerpb.LogEntry{{Term: 4}}}}
	_, err := h.m2.link.Call(h.ctx, transport.LaneLog, &peerpb.Message{ReachedIndex: 7, Body: entry})
	require.Error(t, err)
	require.EqualError(t, <-h.expelled, "its log ends at entry 0, but member m2 knows that it had reached entry 7")
	require.Zero(t, h.LastIndex())
}

func TestOnlyTheDisksOfAMajorityLengthenTheTimers(t *testing.T) {
	h := start(t)
	h.m2.status.Store(&peerpb.PeerStatus{SyncNanos: int64(time.Millisecond)})
	h.m3.status.Store(&peerpb.PeerStatus{SyncNanos: int64(time.Second)})
	for _, step := range []struct {
		want     time.Duration
		thenStop *scripted
	}{{time.Millisecond, h.m2}, {time.Second, h.m3}, {0, h.m3}} {
		h.eventually(func() bool {
			h.greet(h.Roster().Voters)
			return h.majoritySyncTime() == step.want
		})
		step.thenStop.transport.Close()
	}
}
