package consensus

import (
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

func TestAReadNeedsAMajorityOfVotersInTheLeadersTerm(t *testing.T) {
	h := start(t)
	l := h.elect([]uint64{1, 2}, 3)
	require.NoError(t, <-h.propose())
	require.False(t, h.CatchUp(h.briefly(), h.ctx), "it read before the leadership was established")
	l.Establish()
	require.True(t, h.CatchUp(h.ctx, h.ctx))

	// m2 still acknowledges appends, as its delayed replies would. m3 is in the leader's term, but only a learner.
	h.m2.term.Store(l.Term + 1)
	require.NoError(t, <-h.propose())
	for _, asker := range []uint64{1, 3} {
		_, err := h.confirmIndex(h.ctx, l, asker)
		require.ErrorContains(t, err, "a majority did not confirm")
	}
}

// sendMarked has raft's transport send m2 entries that the test can tell from the Node's own.
func (h *harness) sendMarked(l *Leadership, sizes ...int) {
	req := &raft.AppendEntriesRequest{Term: l.Term, PrevLogEntry: markedIndex}
	for i, size := range sizes {
		req.Entries = append(req.Entries, &raft.Log{Index: markedIndex + 1 + uint64(i), Data: make([]byte, size)})
	}
	var resp raft.AppendEntriesResponse
	require.NoError(h.t, sender{h.Node}.AppendEntries(serverID(2), "", req, &resp))
	require.True(h.t, resp.Success)
}

const markedIndex = 1000

func TestRaftSeesNoFailedAppend(t *testing.T) {
	h := start(t)
	var attempts atomic.Int64
	h.m2.watchAppends(func(a *peerpb.Append) error {
		if a.GetPreviousIndex() == markedIndex && attempts.Add(1) < 3 {
			return errors.New("not yet")
		}
		return nil
	})
	h.sendMarked(h.elect([]uint64{1, 2}), 1)
	require.EqualValues(t, 3, attempts.Load())
}

func TestALargeAppendIsSplit(t *testing.T) {
	h := start(t)
	chunks := make(chan [2]int, 4)
	h.m2.watchAppends(func(a *peerpb.Append) error {
		if a.GetPreviousIndex() >= markedIndex {
			chunks <- [2]int{int(a.GetPreviousIndex()), len(a.GetEntries())}
		}
		return nil
	})
	h.sendMarked(h.elect([]uint64{1, 2}), 1, appendChunkBytes/2, appendChunkBytes+1, 1)
	require.Len(t, chunks, 3)
	want := [][2]int{{markedIndex, 2}, {markedIndex + 2, 1}, {markedIndex + 3, 1}}
	require.Equal(t, want, [][2]int{<-chunks, <-chunks, <-chunks})
}

func TestALeaderKeepsToTheHeartbeatInterval(t *testing.T) {
	h := start(t, func(config *Config) { config.HeartbeatInterval = time.Millisecond })
	var heartbeats atomic.Int64
	h.m2.watchAppends(func(a *peerpb.Append) error {
		if isHeartbeat(a) {
			heartbeats.Add(1)
		}
		return nil
	})
	h.elect([]uint64{1, 2})
	h.eventually(func() bool { return heartbeats.Load() >= 10 })
}

func TestALeaderIsSilentWhileItsDiskIsStalledOrLacksItsVote(t *testing.T) {
	h := start(t)
	var appends atomic.Int64
	h.m2.watchAppends(func(*peerpb.Append) error { appends.Add(1); return nil })
	h.fakeDisk.full.Store(true)
	h.elect([]uint64{1, 2})
	h.eventually(func() bool { return h.fakeDisk.failedSyncs.Load() >= 3 })
	require.Zero(t, appends.Load())

	h.fakeDisk.stalled.Store(true)
	h.fakeDisk.full.Store(false)
	require.False(t, h.mayReplicate())
	h.fakeDisk.stalled.Store(false)
	require.NoError(t, <-h.propose())
}

func TestARecordIsNotReplacedWhileRaftReplicatesToItsMember(t *testing.T) {
	h := start(t)
	h.elect([]uint64{1, 2, 3})
	var appends gate
	open := appends.shut(t)
	h.m2.watchAppends(func(*peerpb.Append) error { appends.pass(); return nil })
	require.NoError(t, <-h.propose())
	h.eventually(appends.reached.Load)

	renamed := h.initial[1]
	renamed.Name = "renamed"
	proposeAny := func() { h.propose() }
	require.ErrorContains(t, h.PutMember(h.briefly(), renamed, proposeAny), "the member is busy")
	require.Equal(t, h.initial, h.LatestRoster().Members)
	open()
	require.NoError(t, h.PutMember(h.ctx, renamed, proposeAny))
	require.Equal(t, renamed, h.Roster().Members[1])
}

func TestCloseAnswersEveryProposal(t *testing.T) {
	h := start(t)
	h.elect([]uint64{1, 2})
	open := h.machine.shut(t)
	var proposals []<-chan error
	for range 20 { // Each commits alone, and so waits for the state machine in a batch of its own.
		proposals = append(proposals, h.propose())
		h.awaitCommit(uint64(2 + len(proposals)))
	}
	defer time.AfterFunc(100*time.Millisecond, open).Stop() // once Close is under way
	h.Close()
	for _, done := range proposals {
		h.eventually(func() bool { return len(done) == 1 })
	}
}

func TestASnapshotIsDueByBytes(t *testing.T) {
	trigger := snapshotTrigger{maxEntries: 1000}
	trigger.count(snapshotBytes - 1)
	require.False(t, trigger.isDue())
	trigger.count(1)
	require.True(t, trigger.isDue())
	trigger.lastSize.Store(2 * snapshotBytes)
	require.False(t, trigger.isDue(), "saving would cost more than logging has")
}

func TestAMembersRecordKeepsItsStoredForm(t *testing.T) {
	member := Member{ID: 0xab, Name: "a", URLs: []string{"http://a:1"}, Addrs: []string{"a:1"}}
	member.DataDirID, member.AutoPromote = 5, true
	stored := configurationOf([]Member{member})
	want := raft.Server{ID: "ab", Address: `{"name":"a","urls":["http://a:1"],"disk":5,"rising":true}`}
	require.Equal(t, []raft.Server{want}, stored.Servers)
	require.Equal(t, []Member{member}, membersOf(stored))
}
