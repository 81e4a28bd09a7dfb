package consensus

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport"
)

const (
	// appendChunkBytes splits an append, which raft bounds only by count.
	appendChunkBytes = 4 << 20
	// appendTimeout bounds an append and a request for a vote, both of which wait for the peer's disk.
	appendTimeout = 30 * time.Second
	// installTimeout is how long a peer may take to load a snapshot that it has received.
	installTimeout = 10 * time.Minute
	// redialPause is how often raft's calls try a peer that is unreachable.
	redialPause = 50 * time.Millisecond
)

// sender is the network as raft sees it. It turns raft's RPCs into peer messages.
type sender struct{ node *Node }

// Without this raft would quietly do without pre-vote.
var _ raft.WithPreVote = sender{}

func (s sender) Consumer() <-chan raft.RPC     { return s.node.rpcs }
func (s sender) LocalAddr() raft.ServerAddress { return raft.ServerAddress(serverID(s.node.self.ID)) }

func (sender) EncodePeer(_ raft.ServerID, addr raft.ServerAddress) []byte { return []byte(addr) }
func (sender) DecodePeer(addr []byte) raft.ServerAddress                  { return raft.ServerAddress(addr) }

// SetHeartbeatHandler ignores raft's fast path. See receiveHeartbeat.
func (sender) SetHeartbeatHandler(func(raft.RPC)) {}

// AppendEntriesPipeline declines: what is proposed during one append goes in the next.
func (sender) AppendEntriesPipeline(raft.ServerID, raft.ServerAddress) (raft.AppendPipeline, error) {
	return nil, raft.ErrPipelineReplicationNotSupported
}

func (s sender) AppendEntries(
	id raft.ServerID, _ raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse,
) error {
	last, rest := position{req.PrevLogTerm, req.PrevLogEntry}, req.Entries
	for {
		chunk := &peerpb.Append{
			Term: req.Term, PreviousIndex: last.index, PreviousTerm: last.term, CommitIndex: req.LeaderCommitIndex,
		}
		for size := 0; len(rest) > 0; rest = rest[1:] {
			e := rest[0]
			data, err := s.node.entryData(e)
			if err != nil {
				return err // raft looks at the log again, and sends a snapshot if the entry is gone
			}
			if size > 0 && size+len(data) > appendChunkBytes {
				break
			}
			chunk.Entries = append(chunk.Entries, &peerpb.LogEntry{Term: e.Term, Type: uint32(e.Type), Data: data})
			last = position{e.Term, e.Index}
			size += len(data) + 1
		}
		var reply *peerpb.RaftReply
		if err := s.node.retryWhileLeading(id, req.Term, func(p *peer) (err error) {
			if !isHeartbeat(chunk) {
				s.node.waitIfPaused(id, req.Term)
			}
			if reply, err = p.append(chunk); reply.GetSuccess() && !isHeartbeat(chunk) {
				p.noteMatch(position{req.Term, last.index})
			}
			return err
		}); err != nil {
			return err
		}
		*resp = raft.AppendEntriesResponse{
			Term: reply.GetTerm(), Success: reply.GetSuccess(),
			LastLog: reply.GetLastIndex(), NoRetryBackoff: reply.GetNoRetryBackoff(),
		}
		if !resp.Success || len(rest) == 0 {
			return nil
		}
	}
}

func isHeartbeat(a *peerpb.Append) bool {
	return a.GetPreviousIndex() == 0 && a.GetCommitIndex() == 0 && len(a.GetEntries()) == 0
}

func (p *peer) append(chunk *peerpb.Append) (*peerpb.RaftReply, error) {
	request := &peerpb.Message{Body: &peerpb.Message_Append{Append: chunk}}
	if isHeartbeat(chunk) {
		reply, err := p.node.control(p.node.connected, p.id, request)
		return reply.GetRaftReply(), err
	}
	ctx, cancel := context.WithTimeout(p.node.connected, appendTimeout)
	defer cancel()
	reply, err := p.node.call(ctx, p.id, transport.LaneLog, request)
	return reply.GetRaftReply(), err
}

// retryWhileLeading repeats attempt for as long as this member leads in term, and the other is a member.
// Raft sleeps up to ten seconds after failures, however soon the peer is back, so it is shown none.
func (n *Node) retryWhileLeading(to raft.ServerID, term uint64, attempt func(*peer) error) error {
	for n.awaitStart(n.connected) {
		if !n.leads(term) {
			return raft.ErrLeadershipLost
		}
		p, err := n.peer(memberID(to))
		if err != nil {
			return err
		}
		if n.mayReplicate() && attempt(p) == nil {
			return nil
		}
		wake.After(n.connected, redialPause)
	}
	return raft.ErrTransportShutdown
}

func (n *Node) leads(term uint64) bool {
	return n.raft.State() == raft.Leader && n.raft.CurrentTerm() == term
}

// mayReplicate keeps a leader silent until its vote for itself is on its disk,
// and while that disk is stalled, so that the others replace it.
func (n *Node) mayReplicate() bool { return !n.diskStalled() && n.disk.SyncVote() == nil }

// sendHeartbeats adds to raft's own, whose interval is fixed at a tenth to a fifth of its timeout.
func (p *peer) sendHeartbeats(ctx context.Context) {
	n := p.node
	for n.config.HeartbeatInterval > 0 && wake.After(ctx, n.config.HeartbeatInterval) {
		if term := n.raft.CurrentTerm(); n.leads(term) && n.mayReplicate() {
			_, _ = p.append(&peerpb.Append{Term: term}) // raft's own heartbeats act on the answers
		}
	}
}

// announceCommit tells the followers, without blocking, that this member has
// committed its own entry at index while leading in term.
func (n *Node) announceCommit(term, index uint64) {
	committed := &peerpb.Committed{Term: term, Index: index}
	for _, p := range n.Roster().peers {
		p.committed.Store(committed)
		p.announce.Raise()
		p.noteCommittedMatch()
	}
}

func (p *peer) sendNotices(ctx context.Context) {
	for p.announce.Wait(ctx) {
		// A notice that is lost only delays the follower until the next append.
		if conn, err := p.link.Connect(ctx, transport.LaneControl); err == nil {
			conn.Send(&peerpb.Message{Body: &peerpb.Message_Committed{Committed: p.committed.Load()}})
		} else {
			wake.After(ctx, redialPause)
		}
	}
}

// requestVote does not wait for this member's own vote to reach the disk: mayReplicate does.
func (n *Node) requestVote(id raft.ServerID, vote *peerpb.Vote) (term uint64, granted bool, err error) {
	if err := n.awaitRightToVote(); err != nil {
		return 0, false, err
	}
	// Raft's timer does not know that this member is still writing its vote, or has just given it.
	if vote.GetPreVote() && n.silenceLeft() > 0 {
		return vote.GetTerm(), false, nil
	}
	// If the voter is gone, probe ends the call sooner.
	ctx, cancel := context.WithTimeout(n.connected, appendTimeout)
	defer cancel()
	request := &peerpb.Message{Body: &peerpb.Message_Vote{Vote: vote}}
	reply, err := n.call(ctx, memberID(id), transport.LaneControl, request)
	return reply.GetRaftReply().GetTerm(), reply.GetRaftReply().GetSuccess(), err
}

func (s sender) RequestVote(
	id raft.ServerID, _ raft.ServerAddress, req *raft.RequestVoteRequest, resp *raft.RequestVoteResponse,
) (err error) {
	resp.Term, resp.Granted, err = s.node.requestVote(id, &peerpb.Vote{
		Term: req.Term, LastIndex: req.LastLogIndex, LastTerm: req.LastLogTerm,
		LeadershipTransfer: req.LeadershipTransfer,
	})
	return err
}

func (s sender) RequestPreVote(
	id raft.ServerID, _ raft.ServerAddress, req *raft.RequestPreVoteRequest, resp *raft.RequestPreVoteResponse,
) (err error) {
	vote := &peerpb.Vote{Term: req.Term, LastIndex: req.LastLogIndex, LastTerm: req.LastLogTerm, PreVote: true}
	resp.Term, resp.Granted, err = s.node.requestVote(id, vote)
	return err
}

func (s sender) TimeoutNow(
	id raft.ServerID, _ raft.ServerAddress, _ *raft.TimeoutNowRequest, _ *raft.TimeoutNowResponse,
) error {
	request := &peerpb.Message{Body: &peerpb.Message_TimeoutNow{TimeoutNow: &peerpb.TimeoutNow{}}}
	_, err := s.node.control(s.node.connected, memberID(id), request)
	return err
}

func (s sender) InstallSnapshot(
	id raft.ServerID, _ raft.ServerAddress, req *raft.InstallSnapshotRequest, resp *raft.InstallSnapshotResponse,
	data io.Reader,
) error {
	var conn *transport.Conn
	attempts := 0
	if err := s.node.retryWhileLeading(id, req.Term, func(p *peer) (err error) {
		s.node.waitIfPaused(id, req.Term)
		attempts++
		conn, err = p.link.Connect(s.node.connected, transport.LaneSnapshot)
		return err
	}); err != nil {
		return err
	}
	if attempts > 1 {
		return errors.New("the member has come back; starting again with the latest snapshot")
	}
	defer conn.Close(io.EOF)
	wait := conn.Start(&peerpb.Message{Body: &peerpb.Message_InstallSnapshot{InstallSnapshot: &peerpb.InstallSnapshot{
		Term: req.Term, LastIndex: req.LastLogIndex, LastTerm: req.LastLogTerm, Version: uint32(req.SnapshotVersion),
		Configuration: req.Configuration, ConfigurationIndex: req.ConfigurationIndex, Size: req.Size,
	}}})
	if _, err := io.CopyN(conn, data, req.Size); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(s.node.connected, installTimeout)
	defer cancel()
	reply, err := wait(ctx)
	resp.Term, resp.Success = reply.GetRaftReply().GetTerm(), reply.GetRaftReply().GetSuccess()
	return err
}
