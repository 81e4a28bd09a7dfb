package transport

import (
	"errors"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport/greeting"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const patience, pause = time.Minute, time.Millisecond

// pair is a real raft follower that never times out, and a leader played by the test.
type pair struct {
	*testing.T
	follower  *Transport
	leader    *Transport
	to        *peer
	log       raft.LogStore
	syncFails *atomic.Bool
}

func startPair(t *testing.T) pair { return startGuardedPair(t, Guard{}) }

func startGuardedPair(t *testing.T, guard Guard) pair {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	a := Member{ID: 1, Name: "a", Addrs: []string{"127.0.0.1:0"}}
	b := Member{ID: 2, Name: "b", Addrs: []string{listener.Addr().String()}}
	logger := hclog.NewNullLogger()
	syncFails := new(atomic.Bool)
	p := pair{
		syncFails: syncFails,
		T:         t,
		leader:    New(Config{Cluster: 7, Self: a, Peers: []Member{b}, Logger: logger}),
		follower: New(Config{
			Cluster: 7, Self: b, Peers: []Member{a}, Listeners: []net.Listener{listener}, Guard: guard, Logger: logger,
			SyncVote: func() error {
				if syncFails.Load() {
					return errors.New("the disk is full")
				}
				return nil
			},
		}),
	}
	p.to = p.leader.Roster().peers[b.ID]
	config, store := raft.DefaultConfig(), raft.NewInmemStore()
	config.LocalID, config.Logger, config.HeartbeatTimeout, config.ElectionTimeout = b.Server().ID, logger, time.Hour, time.Hour
	p.log = store
	r, err := raft.NewRaft(config, &raft.MockFSM{}, store, store, raft.NewInmemSnapshotStore(), p.follower)
	require.NoError(t, err)
	p.follower.Serve(r, idleHandler{})
	t.Cleanup(func() {
		require.NoError(t, p.leader.Close())
		require.NoError(t, r.Shutdown().Error())
	})
	return p
}

// append sends one entry for each of entryTerms.
func (p pair) append(a *peerpb.Append, entryTerms ...uint64) {
	for _, term := range entryTerms {
		a.Entries = append(a.Entries, &peerpb.LogEntry{Term: term})
	}
	reply, err := p.to.append(a)
	require.NoError(p, err)
	require.True(p, reply.GetSuccess())
}

func (p pair) announce(term, index uint64) {
	o, err := p.to.connect(p.Context(), laneControl)
	require.NoError(p, err)
	o.send(&peerpb.Message{Body: &peerpb.Message_Committed{Committed: &peerpb.Committed{Term: term, Index: index}}})
	require.Eventually(p, func() bool { return p.follower.AnnouncedCommit() == index }, patience, pause)
}

func (p pair) awaitCommit(index uint64) {
	require.Eventually(p, func() bool { return p.follower.raft.CommitIndex() >= index }, patience, pause)
	require.Equal(p, index, p.follower.raft.CommitIndex())
}

func TestANoticeCommitsWithoutAnotherAppend(t *testing.T) {
	p := startPair(t)
	p.append(&peerpb.Append{Term: 1}, 1, 1)
	p.announce(1, 1)
	p.awaitCommit(1)

	p.announce(1, 3) // ahead of its entry
	p.append(&peerpb.Append{Term: 1, PreviousIndex: 2, PreviousTerm: 1}, 1, 1)
	p.awaitCommit(3)
}

func TestAnotherLeadersTailIsNeverCommitted(t *testing.T) {
	p := startPair(t)
	p.append(&peerpb.Append{Term: 1}, 1, 1, 1)
	// The next leader shares only the first entry, and has committed two of its own.
	p.announce(2, 3)
	p.append(&peerpb.Append{Term: 2, CommitIndex: 3}, 1)
	p.append(&peerpb.Append{Term: 2})
	p.awaitCommit(1)

	p.append(&peerpb.Append{Term: 2, PreviousIndex: 1, PreviousTerm: 1}, 2, 2)
	p.awaitCommit(3)
}

func TestALeaderThatHangsUpIsNoticed(t *testing.T) {
	p := startPair(t)
	p.append(&peerpb.Append{Term: 1})
	heartbeat := p.follower.HeardAt()
	require.NotZero(t, heartbeat)
	p.append(&peerpb.Append{Term: 1}, 1)
	require.True(t, p.follower.HeardAt().After(heartbeat), "an append is as good as a heartbeat")
	require.NoError(t, p.leader.Close())
	<-p.follower.Hangups()
	require.Zero(t, p.follower.HeardAt())
}

func TestStrangersAreToldWhyTheyAreRefused(t *testing.T) {
	p := startPair(t)
	for want, change := range map[string]func(*greeting.Hello){
		"b belongs to cluster 7, not 8": func(h *greeting.Hello) { h.Cluster++ },
		"that address leads to b":       func(h *greeting.Hello) { h.To++ },
		"b speaks peer protocol 1":      func(h *greeting.Hello) { h.Protocol++ },
	} {
		addr, hello := p.to.greeting(laneControl)
		change(&hello)
		_, err := new(Config).dial(t.Context(), addr, hello)
		require.ErrorContains(t, err, want)
	}
}

func TestAnAbsurdLengthClosesOnlyItsConnection(t *testing.T) {
	p := startPair(t)
	addr, hello := p.to.greeting(laneForward)
	conn, err := new(Config).dial(t.Context(), addr, hello)
	require.NoError(t, err)
	defer conn.Close()
	_, err = conn.Write([]byte{0xff, 0xff, 0xff, 0xff})
	require.NoError(t, err)
	_, err = conn.receive()
	require.ErrorIs(t, err, io.EOF)
	p.append(&peerpb.Append{Term: 1}, 1)
}

func TestAnAppendIsAcceptedAgainAfterItsPredecessorWasCompacted(t *testing.T) {
	p := startPair(t)
	p.append(&peerpb.Append{Term: 1, CommitIndex: 2}, 1, 1)
	p.append(&peerpb.Append{Term: 1, PreviousIndex: 2, PreviousTerm: 1}, 1, 1)
	require.NoError(t, p.log.DeleteRange(1, 2)) // as a snapshot does

	// The leader lost the reply and sends it again, and then walks back.
	p.append(&peerpb.Append{Term: 1, PreviousIndex: 2, PreviousTerm: 1}, 1, 1)
	p.append(&peerpb.Append{Term: 1, PreviousIndex: 1, PreviousTerm: 1, CommitIndex: 5}, 1, 1, 1, 1)
	p.awaitCommit(5)
}

func TestAVoteBeingWrittenIsNoSilence(t *testing.T) {
	f := startPair(t).follower
	done := f.follower.considerVote(1)
	during := time.Now()
	require.False(t, f.HeardAt().Before(during))
	done()
	require.False(t, f.HeardAt().Before(during))
}

func TestACandidateThatLostForgetsTheWinnerOnceThatIsGone(t *testing.T) {
	p := startPair(t)
	r := p.follower.raft
	require.NoError(t, p.follower.Campaign())
	require.Eventually(t, func() bool { return r.CurrentTerm() == 1 }, patience, pause)
	p.append(&peerpb.Append{Term: 1})
	require.True(t, p.follower.following(p.leader.config.Self, 1))
	require.Equal(t, raft.Candidate, r.State())

	p.follower.ForgetLeader()
	_, leader := r.LeaderWithID()
	require.Empty(t, leader)
}

func TestAMemberThatMissedAChangeGrantsTheNewcomerItsPreVote(t *testing.T) {
	p := startPair(t)
	stale := raft.Configuration{Servers: []raft.Server{Member{ID: 2, URLs: []string{"http://127.0.0.1:0"}}.Server()}}
	require.NoError(t, p.follower.raft.BootstrapCluster(stale).Error())
	for lastTerm, want := range []bool{false, true} {
		reply, err := p.to.control(t.Context(), &peerpb.Message{Body: &peerpb.Message_Vote{Vote: &peerpb.Vote{
			PreVote: true, Term: 2, LastIndex: 5, LastTerm: uint64(lastTerm),
		}}})
		require.NoError(t, err)
		require.Equal(t, want, reply.GetRaftReply().GetSuccess())
	}
}

func TestAVoteIsGrantedOnlyOnceItIsOnDisk(t *testing.T) {
	p := startPair(t)
	request := func() (*peerpb.Message, error) {
		return p.to.control(t.Context(), &peerpb.Message{Body: &peerpb.Message_Vote{Vote: &peerpb.Vote{Term: 2}}})
	}
	p.syncFails.Store(true)
	_, err := request()
	require.ErrorContains(t, err, "the disk is full")

	p.syncFails.Store(false)
	reply, err := request()
	require.NoError(t, err)
	require.True(t, reply.GetRaftReply().GetSuccess())
}

func TestAMemberThatIsWritingItsVoteAsksForNoPreVote(t *testing.T) {
	f := startPair(t).follower
	defer f.follower.considerVote(1)()
	// The other end listens nowhere, so asking would be an error.
	_, granted, err := f.vote(serverID(1), &peerpb.Vote{Term: 2, PreVote: true})
	require.NoError(t, err)
	require.False(t, granted)
}

func TestOnlyCommittedEntriesCountAsHeld(t *testing.T) {
	p := startPair(t)
	p.to.noteMatch(position{term: 2, index: 9})
	p.leader.AnnounceCommit(2, 7)
	require.Equal(t, map[uint64]uint64{2: 7}, p.leader.Held())
	// A later leader may have replaced entries 8 and 9.
	p.leader.AnnounceCommit(4, 12)
	require.Equal(t, map[uint64]uint64{2: 7}, p.leader.Held())

	_, err := p.to.append(&peerpb.Append{Term: 4, Entries: []*peerpb.LogEntry{{Term: 4}}})
	require.Error(t, err)
	require.EqualError(t, <-p.follower.Disowned(), "its log ends at entry 0, but member a knows that it had reached entry 7")
	require.Zero(t, p.follower.raft.LastIndex())
}

func TestALeaderKeepsToTheHeartbeatIntervalWhateverRaftsOwn(t *testing.T) {
	p := startPair(t)
	self := Member{ID: 1, Name: "a", URLs: []string{"http://127.0.0.1:0"}}
	learner := Member{ID: 2, Name: "b", URLs: []string{"http://" + p.to.Addrs[0]}, Learner: true}
	leader := New(Config{
		Cluster: 7, Self: self, Logger: hclog.NewNullLogger(), HeartbeatInterval: time.Millisecond,
		Stalled: func() bool { return false }, SyncVote: func() error { return nil },
	})
	config, store := raft.DefaultConfig(), raft.NewInmemStore()
	config.LocalID, config.Logger = self.Server().ID, hclog.NewNullLogger()
	config.HeartbeatTimeout, config.ElectionTimeout, config.CommitTimeout = time.Hour, time.Hour, time.Hour
	r, err := raft.NewRaft(config, &raft.MockFSM{}, store, store, raft.NewInmemSnapshotStore(), leader)
	require.NoError(t, err)
	defer func() { require.NoError(t, errors.Join(leader.Close(), r.Shutdown().Error())) }()
	require.NoError(t, r.BootstrapCluster(raft.Configuration{Servers: []raft.Server{self.Server(), learner.Server()}}).Error())
	leader.Serve(r, nil)
	require.NoError(t, leader.Campaign())
	for range 10 {
		last := p.follower.HeardAt()
		require.Eventually(t, func() bool { return p.follower.HeardAt().After(last) }, patience, pause)
	}
}

func TestOnlyTheDisksOfAMajorityLengthenTheTimers(t *testing.T) {
	member := New(Config{Self: Member{ID: 1}, Peers: []Member{{ID: 2}, {ID: 3}}, Logger: hclog.NewNullLogger()})
	defer member.Close()
	sound, sick := member.Roster().peers[2], member.Roster().peers[3]
	for p, sync := range map[*peer]time.Duration{sound: time.Millisecond, sick: time.Second} {
		p.setAbsence(nil)
		p.syncTime.Store(int64(sync))
	}
	require.Equal(t, time.Millisecond, member.SyncTime())
	sound.setAbsence(errSilent)
	require.Equal(t, time.Second, member.SyncTime())
	sick.setAbsence(errSilent)
	require.Zero(t, member.SyncTime())
}
