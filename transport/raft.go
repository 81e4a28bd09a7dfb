package transport

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

// Without these raft would quietly do without pre-vote.
var (
	_ raft.Transport   = (*Transport)(nil)
	_ raft.WithPreVote = (*Transport)(nil)
)

// appendChunkBytes splits an append, which raft bounds only by count.
const appendChunkBytes = 4 << 20

// Consumer implements raft.Transport.
func (t *Transport) Consumer() <-chan raft.RPC { return t.rpcs }

// LocalAddr implements raft.Transport.
func (t *Transport) LocalAddr() raft.ServerAddress {
	return raft.ServerAddress(serverID(t.config.Self.ID))
}

// EncodePeer implements raft.Transport.
func (*Transport) EncodePeer(_ raft.ServerID, addr raft.ServerAddress) []byte { return []byte(addr) }

// DecodePeer implements raft.Transport.
func (*Transport) DecodePeer(addr []byte) raft.ServerAddress { return raft.ServerAddress(addr) }

// SetHeartbeatHandler ignores raft's fast path, which changes the term outside
// the main loop and so races with it. See Transport.heartbeat.
func (*Transport) SetHeartbeatHandler(func(raft.RPC)) {}

// AppendEntriesPipeline declines: what is proposed during one append goes in the next.
func (*Transport) AppendEntriesPipeline(raft.ServerID, raft.ServerAddress) (raft.AppendPipeline, error) {
	return nil, raft.ErrPipelineReplicationNotSupported
}

// AppendEntries implements raft.Transport.
func (t *Transport) AppendEntries(id raft.ServerID, _ raft.ServerAddress, req *raft.AppendEntriesRequest, resp *raft.AppendEntriesResponse) error {
	previousIndex, previousTerm, rest := req.PrevLogEntry, req.PrevLogTerm, req.Entries
	for {
		chunk := &peerpb.Append{Term: req.Term, PreviousIndex: previousIndex, PreviousTerm: previousTerm, CommitIndex: req.LeaderCommitIndex}
		for size := 0; len(rest) > 0 && (size == 0 || size+len(rest[0].Data) <= appendChunkBytes); rest = rest[1:] {
			entry := rest[0]
			chunk.Entries = append(chunk.Entries, &peerpb.LogEntry{Term: entry.Term, Type: uint32(entry.Type), Data: entry.Data})
			previousIndex, previousTerm = entry.Index, entry.Term
			size += len(entry.Data) + 1
		}
		var reply *peerpb.RaftReply
		if err := t.persist(id, req.Term, func(p *peer) (err error) {
			if !isHeartbeat(chunk) {
				t.heedPause(id, req.Term)
			}
			if reply, err = p.append(chunk); reply.GetSuccess() && !isHeartbeat(chunk) {
				p.noteMatch(position{req.Term, previousIndex})
			}
			return err
		}); err != nil {
			return err
		}
		*resp = raft.AppendEntriesResponse{
			Term: reply.GetTerm(), Success: reply.GetSuccess(), LastLog: reply.GetLastIndex(), NoRetryBackoff: reply.GetNoRetryBackoff(),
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
	ctx, request := p.transport.ctx, &peerpb.Message{Body: &peerpb.Message_Append{Append: chunk}}
	if isHeartbeat(chunk) {
		reply, err := p.control(ctx, request)
		return reply.GetRaftReply(), err
	}
	ctx, cancel := context.WithTimeout(ctx, bulkTimeout)
	defer cancel()
	reply, err := p.call(ctx, laneLog, request)
	return reply.GetRaftReply(), err
}

// persist repeats attempt for as long as this member leads in term, and the other
// is a member. Raft sleeps up to ten seconds after failures, however soon the
// peer is back, so it is shown none.
func (t *Transport) persist(to raft.ServerID, term uint64, attempt func(*peer) error) error {
	for t.awaitServing(t.ctx) {
		if !t.leads(term) {
			return raft.ErrLeadershipLost
		}
		p, err := t.peer(MemberID(to))
		if err != nil {
			return err
		}
		if t.mayLead() && attempt(p) == nil {
			return nil
		}
		wake.After(t.ctx, redialPause)
	}
	return raft.ErrTransportShutdown
}

func (t *Transport) leads(term uint64) bool {
	return t.raft.State() == raft.Leader && t.raft.CurrentTerm() == term
}

// mayLead keeps a leader silent while its disk is stuck, and until its vote for itself is on that disk.
func (t *Transport) mayLead() bool { return !t.config.Stalled() && t.config.SyncVote() == nil }

// vote does not wait for this member's own vote to reach the disk: mayLead does.
func (t *Transport) vote(id raft.ServerID, vote *peerpb.Vote) (term uint64, granted bool, err error) {
	if err := t.mayVote(); err != nil {
		return 0, false, err
	}
	// Raft's timer does not know that this member is still writing its vote, or has just given it.
	if vote.GetPreVote() && t.UntilLeaderless() > 0 {
		return vote.GetTerm(), false, nil
	}
	p, err := t.peer(MemberID(id))
	if err != nil {
		return 0, false, err
	}
	// The answer waits for the voter's disk. If the voter is gone, probe ends the call sooner.
	ctx, cancel := context.WithTimeout(t.ctx, bulkTimeout)
	defer cancel()
	reply, err := p.call(ctx, laneControl, &peerpb.Message{Body: &peerpb.Message_Vote{Vote: vote}})
	return reply.GetRaftReply().GetTerm(), reply.GetRaftReply().GetSuccess(), err
}

// RequestVote implements raft.Transport.
func (t *Transport) RequestVote(id raft.ServerID, _ raft.ServerAddress, req *raft.RequestVoteRequest, resp *raft.RequestVoteResponse) (err error) {
	resp.Term, resp.Granted, err = t.vote(id, &peerpb.Vote{
		Term: req.Term, LastIndex: req.LastLogIndex, LastTerm: req.LastLogTerm, LeadershipTransfer: req.LeadershipTransfer,
	})
	return err
}

// RequestPreVote implements raft.WithPreVote.
func (t *Transport) RequestPreVote(id raft.ServerID, _ raft.ServerAddress, req *raft.RequestPreVoteRequest, resp *raft.RequestPreVoteResponse) (err error) {
	resp.Term, resp.Granted, err = t.vote(id, &peerpb.Vote{Term: req.Term, LastIndex: req.LastLogIndex, LastTerm: req.LastLogTerm, PreVote: true})
	return err
}

// TimeoutNow implements raft.Transport.
func (t *Transport) TimeoutNow(id raft.ServerID, _ raft.ServerAddress, _ *raft.TimeoutNowRequest, _ *raft.TimeoutNowResponse) error {
	_, err := t.control(t.ctx, MemberID(id), &peerpb.Message{Body: &peerpb.Message_TimeoutNow{TimeoutNow: &peerpb.TimeoutNow{}}})
	return err
}

// sendHeartbeats adds to raft's own, whose interval is fixed at a tenth to a fifth of its timeout.
func (p *peer) sendHeartbeats() {
	t := p.transport
	for t.config.HeartbeatInterval > 0 && t.awaitServing(p.ctx) && wake.After(p.ctx, t.config.HeartbeatInterval) {
		if term := t.raft.CurrentTerm(); t.leads(term) && t.mayLead() {
			_, _ = p.append(&peerpb.Append{Term: term}) // raft's own heartbeats act on the answers
		}
	}
}

// installTimeout is how long a peer may take to load a snapshot it has received.
const installTimeout = 10 * time.Minute

// InstallSnapshot implements raft.Transport.
func (t *Transport) InstallSnapshot(id raft.ServerID, _ raft.ServerAddress, req *raft.InstallSnapshotRequest, resp *raft.InstallSnapshotResponse, data io.Reader) error {
	var o *outbound
	attempts := 0
	if err := t.persist(id, req.Term, func(p *peer) (err error) {
		t.heedPause(id, req.Term)
		attempts++
		o, err = p.connect(t.ctx, laneSnapshot)
		return err
	}); err != nil {
		return err
	}
	if attempts > 1 {
		return errors.New("the member has come back; starting again with the latest snapshot")
	}
	defer o.fail(io.EOF)
	wait := o.start(&peerpb.Message{Body: &peerpb.Message_InstallSnapshot{InstallSnapshot: &peerpb.InstallSnapshot{
		Term: req.Term, LastIndex: req.LastLogIndex, LastTerm: req.LastLogTerm, Size: req.Size, Version: uint32(req.SnapshotVersion),
		Configuration: req.Configuration, ConfigurationIndex: req.ConfigurationIndex,
	}}})
	if _, err := io.CopyN(o.conn, data, req.Size); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(t.ctx, installTimeout)
	defer cancel()
	reply, err := wait(ctx)
	resp.Term, resp.Success = reply.GetRaftReply().GetTerm(), reply.GetRaftReply().GetSuccess()
	return err
}
