package transport

import (
	"fmt"
	"io"
	"time"

	"github.com/hashicorp/raft"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

// header gives the id for an address too. Raft remembers its vote and its leader
// by address, and a member's record can change.
func header(from Member) raft.RPCHeader {
	id := []byte(serverID(from.ID))
	return raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: id, Addr: id}
}

// deliver hands an RPC to raft's main loop and waits for its answer.
func (t *Transport) deliver(command any, data io.Reader) (*peerpb.RaftReply, error) {
	responses := make(chan raft.RPCResponse, 1)
	select {
	case t.rpcs <- raft.RPC{Command: command, Reader: data, RespChan: responses}:
	case <-t.ctx.Done():
		return nil, raft.ErrTransportShutdown
	}
	select {
	case response := <-responses:
		return raftReply(response.Response), response.Error
	case <-t.ctx.Done():
		return nil, raft.ErrTransportShutdown
	}
}

func raftReply(response any) *peerpb.RaftReply {
	switch r := response.(type) {
	case *raft.AppendEntriesResponse:
		return &peerpb.RaftReply{Term: r.Term, Success: r.Success, LastIndex: r.LastLog, NoRetryBackoff: r.NoRetryBackoff}
	case *raft.RequestVoteResponse:
		return &peerpb.RaftReply{Term: r.Term, Success: r.Granted}
	case *raft.RequestPreVoteResponse:
		return &peerpb.RaftReply{Term: r.Term, Success: r.Granted}
	case *raft.InstallSnapshotResponse:
		return &peerpb.RaftReply{Term: r.Term, Success: r.Success}
	default:
		return &peerpb.RaftReply{}
	}
}

func (in *inbound) answerRaft(request *peerpb.Message) (*peerpb.RaftReply, error) {
	switch body := request.GetBody().(type) {
	case *peerpb.Message_Append:
		if isHeartbeat(body.Append) {
			return in.heartbeat(in.from, body.Append.GetTerm())
		}
		return in.durably(in.append(in.from, body.Append))
	case *peerpb.Message_Vote:
		return in.answerVote(body.Vote)
	case *peerpb.Message_TimeoutNow:
		return &peerpb.RaftReply{}, in.Campaign()
	case *peerpb.Message_InstallSnapshot:
		return in.install(body.InstallSnapshot)
	default:
		return nil, fmt.Errorf("%s does not know this request", in.config.Self.Name)
	}
}

func (in *inbound) answerVote(v *peerpb.Vote) (*peerpb.RaftReply, error) {
	if err := in.mayVote(); err != nil {
		return nil, err
	}
	// Given an id, raft refuses a candidate that it does not know for a voter. A
	// member that missed a promotion could then keep the only fit one from winning.
	anonymous := header(in.from)
	anonymous.ID = nil
	if v.GetPreVote() {
		// Here it insists on an id, and checks only that it is a voter's.
		for _, member := range in.Refresh().Members {
			if !member.Learner {
				anonymous.ID = header(member).ID
			}
		}
		return in.deliver(&raft.RequestPreVoteRequest{
			RPCHeader: anonymous, Term: v.GetTerm(), LastLogIndex: v.GetLastIndex(), LastLogTerm: v.GetLastTerm(),
		}, nil)
	}
	if v.GetTerm() > in.raft.CurrentTerm() {
		defer in.follower.considerVote(in.from.ID)()
	}
	return in.durably(in.deliver(&raft.RequestVoteRequest{
		RPCHeader: anonymous, Term: v.GetTerm(), LastLogIndex: v.GetLastIndex(), LastLogTerm: v.GetLastTerm(),
		LeadershipTransfer: v.GetLeadershipTransfer(),
	}, nil))
}

// durably holds back a promise until the term and vote that it was made in are on disk.
func (in *inbound) durably(reply *peerpb.RaftReply, err error) (*peerpb.RaftReply, error) {
	if err == nil && reply.GetSuccess() {
		err = in.config.SyncVote()
	}
	return reply, err
}

func (in *inbound) install(s *peerpb.InstallSnapshot) (*peerpb.RaftReply, error) {
	defer in.Refresh()
	return in.deliver(&raft.InstallSnapshotRequest{
		RPCHeader: header(in.from), SnapshotVersion: raft.SnapshotVersion(s.GetVersion()), Term: s.GetTerm(),
		LastLogIndex: s.GetLastIndex(), LastLogTerm: s.GetLastTerm(), Size: s.GetSize(),
		Configuration: s.GetConfiguration(), ConfigurationIndex: s.GetConfigurationIndex(),
	}, io.LimitReader(snapshotReader{in.conn}, s.GetSize()))
}

// snapshotReader is read by raft's main loop, which can neither vote nor
// campaign meanwhile, so it gives up soon on a sender that has gone silent.
type snapshotReader struct{ conn *framedConn }

func (r snapshotReader) Read(p []byte) (int, error) {
	const silence = 5 * time.Second
	if err := r.conn.SetReadDeadline(time.Now().Add(silence)); err != nil {
		return 0, err
	}
	n, err := r.conn.in.Read(p)
	if err != nil {
		_ = r.conn.Close() // the stream is out of step
		return n, err
	}
	return n, r.conn.SetReadDeadline(time.Time{})
}

// Campaign makes this member stand for election at once, without a pre-vote.
// Raft checks nothing, so the caller must know that the leader is gone.
func (t *Transport) Campaign() error {
	t.follower.hear(t.config.Self.ID)
	_, err := t.deliver(&raft.TimeoutNowRequest{RPCHeader: header(t.config.Self)}, nil)
	return err
}

// ForgetLeader is for a member whose leader has gone. One that lost an election
// begun by Campaign follows the winner while still a candidate, and raft's
// candidates never forget a leader: it would refuse every vote for ever.
func (t *Transport) ForgetLeader() {
	if _, leader := t.raft.LeaderWithID(); leader != "" && t.raft.State() == raft.Candidate {
		nobody := raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax}
		_, _ = t.deliver(&raft.AppendEntriesRequest{RPCHeader: nobody, Term: t.raft.CurrentTerm()}, nil) // it fails only at shutdown
	}
}

// AwaitRaft returns once raft's main loop is done with what it had begun. It fails only at shutdown.
func (t *Transport) AwaitRaft() error {
	// Raft refuses an append of no term, and does nothing else.
	_, err := t.deliver(&raft.AppendEntriesRequest{RPCHeader: header(t.config.Self)}, nil)
	return err
}
