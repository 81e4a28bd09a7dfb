package transport

import (
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

// follower is what this member has heard from leaders.
type follower struct {
	mu sync.Mutex
	// heardAt is zero once heardFrom has hung up.
	heardFrom uint64
	heardAt   time.Time
	hangups   wake.Signal
	// voting counts the votes being written to disk, which is no silence.
	voting int

	// leader, in term, is who raft is reminded of by a nudge. Its log and ours
	// are known to agree up to matchIndex.
	leader                Member
	term                  uint64
	matchIndex, matchTerm uint64
	heartbeatDue          bool
	// committed is remembered, since a notice can arrive before its entry.
	committed *peerpb.Committed
	nudge     wake.Signal
}

// HeardAt is when a leader or candidate was last heard from. It is the zero
// time if that one has since hung up.
func (t *Transport) HeardAt() time.Time {
	t.follower.mu.Lock()
	defer t.follower.mu.Unlock()
	if t.follower.voting > 0 {
		return time.Now()
	}
	return t.follower.heardAt
}

// Hangups yields when the leader's connection closes.
func (t *Transport) Hangups() <-chan struct{} { return t.follower.hangups }

// AnnouncedCommit is the highest index that a leader has said is committed.
func (t *Transport) AnnouncedCommit() uint64 {
	t.follower.mu.Lock()
	defer t.follower.mu.Unlock()
	return t.follower.committed.GetIndex()
}

func (f *follower) hear(from uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.heardFrom, f.heardAt = from, time.Now()
}

// considerVote gives a candidate time to win, counted from when done is called.
func (f *follower) considerVote(candidate uint64) (done func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.voting++
	return func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.voting--
		f.heardFrom, f.heardAt = candidate, time.Now()
	}
}

func (f *follower) hungUp(from uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if from == f.heardFrom {
		f.heardAt = time.Time{}
		f.hangups.Raise()
	}
}

func (f *follower) noteCommit(notice *peerpb.Committed) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if notice.GetIndex() > f.committed.GetIndex() {
		f.committed = notice
		f.nudge.Raise()
	}
}

// follow runs update, under the lock, unless a later leader has been heard.
func (f *follower) follow(leader Member, term uint64, update func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if term > f.term {
		f.leader, f.term, f.matchIndex, f.matchTerm = leader, term, 0, 0
	}
	if term == f.term {
		update()
	}
}

// following reports whether raft already takes a member for the leader of term.
func (t *Transport) following(leader Member, term uint64) bool {
	_, known := t.raft.LeaderWithID()
	return MemberID(known) == leader.ID && t.raft.CurrentTerm() == term
}

// heartbeat answers a known leader without waiting for raft, whose main loop
// may be busy with the disk. That answer only keeps the leader from stepping
// down: neither commits nor reads rest on it.
func (t *Transport) heartbeat(from Member, term uint64) (*peerpb.RaftReply, error) {
	if term >= t.raft.CurrentTerm() {
		t.follower.hear(from.ID)
	}
	if !t.following(from, term) {
		return t.deliver(&raft.AppendEntriesRequest{RPCHeader: header(from), Term: term}, nil)
	}
	t.follower.follow(from, term, func() {
		t.follower.heartbeatDue = true
		t.follower.nudge.Raise()
	})
	return &peerpb.RaftReply{Term: term, Success: true}, nil
}

func (t *Transport) append(from Member, a *peerpb.Append) (*peerpb.RaftReply, error) {
	req := &raft.AppendEntriesRequest{
		RPCHeader: header(from), Term: a.GetTerm(), PrevLogEntry: a.GetPreviousIndex(), PrevLogTerm: a.GetPreviousTerm(),
	}
	lastIndex, lastTerm := req.PrevLogEntry, req.PrevLogTerm
	for _, entry := range a.GetEntries() {
		lastIndex, lastTerm = lastIndex+1, entry.GetTerm()
		req.Entries = append(req.Entries, &raft.Log{Index: lastIndex, Term: lastTerm, Type: raft.LogType(entry.GetType()), Data: entry.GetData()})
	}
	// Raft would commit as far as its own log goes, which past this request may
	// be another leader's.
	req.LeaderCommitIndex = min(a.GetCommitIndex(), lastIndex)
	// Raft cannot match against an entry that a snapshot has replaced, and would
	// ask for snapshots without end. What is applied matches every leader's log.
	if applied := t.raft.AppliedIndex(); req.PrevLogEntry <= applied {
		req.Entries = req.Entries[min(applied-req.PrevLogEntry, uint64(len(req.Entries))):]
		req.PrevLogEntry, req.PrevLogTerm = 0, 0
	}

	reply, err := t.deliver(req, nil)
	if f := &t.follower; err == nil && reply.GetSuccess() {
		f.follow(from, req.Term, func() {
			// On a busy leader heartbeats queue behind other work. An append that
			// was under way when it hung up proves nothing, though.
			if f.heardFrom == from.ID && !f.heardAt.IsZero() {
				f.heardAt = time.Now()
			}
			if lastIndex > f.matchIndex {
				f.matchIndex, f.matchTerm = lastIndex, lastTerm
			}
			if f.committable() > t.raft.CommitIndex() {
				f.nudge.Raise()
			}
		})
	}
	return reply, err
}

// committable is how much of our log the present leader has announced as committed.
func (f *follower) committable() uint64 {
	if f.committed.GetTerm() != f.term {
		return 0
	}
	return min(f.committed.GetIndex(), f.matchIndex)
}

// nudgeRaft passes heartbeats and commit notices on, as the empty append that
// the leader would have sent later. Raft checks its term and log match as usual.
func (t *Transport) nudgeRaft() {
	f := &t.follower
	for f.nudge.Wait(t.ctx) {
		f.mu.Lock()
		req := &raft.AppendEntriesRequest{Term: f.term}
		if index := f.committable(); index > t.raft.CommitIndex() {
			req.PrevLogEntry, req.PrevLogTerm, req.LeaderCommitIndex = f.matchIndex, f.matchTerm, index
		}
		leader, due := f.leader, f.heartbeatDue || req.LeaderCommitIndex > 0
		f.heartbeatDue = false
		f.mu.Unlock()
		if due {
			req.RPCHeader = header(leader)
			_, _ = t.deliver(req, nil) // the leader's next append makes up for a refusal
		}
	}
}
