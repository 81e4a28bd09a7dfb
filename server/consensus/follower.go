package consensus

import (
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

// position is an index of the log, and a term that goes with it.
type position struct{ term, index uint64 }

// follower is what this member has heard from leaders and candidates.
type follower struct {
	// disconnects is raised when the member last heard from closes its connection, and nudge for nudgeRaft.
	disconnects, nudge wake.Signal

	mu sync.Mutex
	// heardAt is zero once heardFrom has disconnected.
	heardFrom uint64
	heardAt   time.Time
	// voting counts the votes that are being written to disk. That time does not count as silence.
	voting int

	// leader leads in term, and its log is known to agree with ours up to matched.
	leader, term uint64
	matched      position
	// heartbeatDue says that a heartbeat has been answered which raft has not seen.
	heartbeatDue bool
	// committed is remembered, since a notice can arrive before its entry.
	committed *peerpb.Committed
}

// lastHeard is when a leader or candidate was last heard from, or the zero time if that one has since disconnected.
func (f *follower) lastHeard() time.Time {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.voting > 0 {
		return time.Now()
	}
	return f.heardAt
}

// AnnouncedCommit is the highest index that a leader has said is committed. This member's log may not reach it.
func (n *Node) AnnouncedCommit() uint64 {
	n.follower.mu.Lock()
	defer n.follower.mu.Unlock()
	return n.follower.committed.GetIndex()
}

func (f *follower) hear(from uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.heardFrom, f.heardAt = from, time.Now()
}

// beginVote gives a candidate time to win, counted from when done is called.
func (f *follower) beginVote(candidate uint64) (done func()) {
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

func (f *follower) disconnected(from uint64) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if from == f.heardFrom {
		f.heardAt = time.Time{}
		f.disconnects.Raise()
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
func (f *follower) follow(leader, term uint64, update func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if term > f.term {
		f.leader, f.term, f.matched = leader, term, position{}
	}
	if term == f.term {
		update()
	}
}

// committable is how much of our log the present leader has announced as committed.
func (f *follower) committable() uint64 {
	if f.committed.GetTerm() != f.term {
		return 0
	}
	return min(f.committed.GetIndex(), f.matched.index)
}

// follows reports whether raft already takes a member for the leader of term.
func (n *Node) follows(leader, term uint64) bool {
	_, known := n.raft.LeaderWithID()
	return memberID(known) == leader && n.raft.CurrentTerm() == term
}

// receiveHeartbeat answers a known leader without waiting for raft, whose main loop may be busy with the disk.
// That answer only keeps the leader from stepping down: neither commits nor reads rest on it.
// Raft's own fast path cannot be used, because it changes the term outside the main loop and so races with it.
func (n *Node) receiveHeartbeat(from, term uint64) (*peerpb.RaftReply, error) {
	if term >= n.raft.CurrentTerm() {
		n.follower.hear(from)
	}
	if !n.follows(from, term) {
		return n.deliver(&raft.AppendEntriesRequest{RPCHeader: header(from), Term: term}, nil)
	}
	n.follower.follow(from, term, func() {
		n.follower.heartbeatDue = true
		n.follower.nudge.Raise()
	})
	return &peerpb.RaftReply{Term: term, Success: true}, nil
}

func (n *Node) receiveAppend(from uint64, a *peerpb.Append) (*peerpb.RaftReply, error) {
	last := position{a.GetPreviousTerm(), a.GetPreviousIndex()}
	req := &raft.AppendEntriesRequest{
		RPCHeader: header(from), Term: a.GetTerm(), PrevLogEntry: last.index, PrevLogTerm: last.term,
	}
	for _, e := range a.GetEntries() {
		last = position{e.GetTerm(), last.index + 1}
		entry := &raft.Log{Index: last.index, Term: last.term, Type: raft.LogType(e.GetType()), Data: e.GetData()}
		req.Entries = append(req.Entries, entry)
	}
	// Raft would commit as far as its own log goes, which past this request may be another leader's.
	req.LeaderCommitIndex = min(a.GetCommitIndex(), last.index)
	// Raft cannot match against an entry that a snapshot has replaced, and would
	// ask for snapshots without end. What is applied matches every leader's log.
	if applied := n.raft.AppliedIndex(); req.PrevLogEntry <= applied {
		req.Entries = req.Entries[min(applied-req.PrevLogEntry, uint64(len(req.Entries))):]
		req.PrevLogEntry, req.PrevLogTerm = 0, 0
	}

	reply, err := n.deliver(req, nil)
	if f := &n.follower; err == nil && reply.GetSuccess() {
		f.follow(from, req.Term, func() {
			// On a busy leader heartbeats queue behind other work, so an append counts as one.
			// An append that was under way when the leader disconnected proves nothing, though.
			if f.heardFrom == from && !f.heardAt.IsZero() {
				f.heardAt = time.Now()
			}
			if last.index > f.matched.index {
				f.matched = last
			}
			if f.committable() > n.raft.CommitIndex() {
				f.nudge.Raise()
			}
		})
	}
	return reply, err
}

// nudgeRaft passes heartbeats and commit notices on, as the empty append that
// the leader would have sent later. Raft checks its term and log match as usual.
func (n *Node) nudgeRaft() {
	f := &n.follower
	for f.nudge.Wait(n.connected) {
		f.mu.Lock()
		req := &raft.AppendEntriesRequest{RPCHeader: header(f.leader), Term: f.term}
		if index := f.committable(); index > n.raft.CommitIndex() {
			req.PrevLogEntry, req.PrevLogTerm, req.LeaderCommitIndex = f.matched.index, f.matched.term, index
		}
		due := f.heartbeatDue || req.LeaderCommitIndex > 0
		f.heartbeatDue = false
		f.mu.Unlock()
		if due {
			_, _ = n.deliver(req, nil) // the leader's next append makes up for a refusal
		}
	}
}
