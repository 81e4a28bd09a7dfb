package consensus

import (
	"context"
	"fmt"
	"io"

	"github.com/hashicorp/raft"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	"github.com/muster/muster/transport"
)

// receiver is the Node as the transport sees it. It turns peer messages into raft's RPCs, or answers them itself.
type receiver struct{ *Node }

func (r receiver) Disconnected(from uint64) { r.follower.disconnected(from) }

func (r receiver) AnswerJoiner() (*peerpb.Message, error) { return r.answerMembers(0, nil) }

// Handle answers in place what is quick or must keep its order, and the rest
// in the background, so that nothing holds up a heartbeat.
func (r receiver) Handle(in *transport.Inbound, request *peerpb.Message) error {
	if err := r.checkReached(in.From, request); err != nil {
		return err
	}
	inPlace := false
	switch body := request.GetBody().(type) {
	case *peerpb.Message_Committed:
		r.follower.noteCommit(body.Committed)
		return nil
	case *peerpb.Message_Forward:
		// A removed member would never learn what became of its writes.
		if _, err := r.peer(in.From); err != nil {
			r.reply(in, request, nil, err)
		} else {
			// The leader's goroutine must not wait for this peer's socket.
			r.callbacks.Submit(body.Forward, func(err error) { go r.reply(in, request, nil, err) })
		}
		return nil
	case *peerpb.Message_Term, *peerpb.Message_InstallSnapshot:
		inPlace = true
	case *peerpb.Message_Append:
		inPlace = !isHeartbeat(body.Append) || r.follows(in.From, body.Append.GetTerm())
	}
	if inPlace {
		r.respond(in, request)
	} else if err := in.Go(func() { r.respond(in, request) }); err != nil {
		r.reply(in, request, nil, err)
	}
	return nil
}

func (r receiver) respond(in *transport.Inbound, request *peerpb.Message) {
	reply, err := r.answer(in, request)
	r.reply(in, request, reply, err)
}

func (r receiver) reply(in *transport.Inbound, request, reply *peerpb.Message, err error) {
	if err != nil {
		reply = &peerpb.Message{Error: err.Error()}
	}
	reply.ReachedIndex = r.reachedBy(in.From)
	in.Reply(request.GetId(), reply)
}

func (r receiver) answer(in *transport.Inbound, request *peerpb.Message) (*peerpb.Message, error) {
	switch body := request.GetBody().(type) {
	case *peerpb.Message_Term:
		return &peerpb.Message{Body: &peerpb.Message_Term{Term: r.raft.CurrentTerm()}}, nil
	case *peerpb.Message_Status:
		return &peerpb.Message{Body: &peerpb.Message_Status{Status: r.Status()}}, nil
	case *peerpb.Message_Members:
		return r.answerMembers(in.From, body.Members.GetChange())
	case *peerpb.Message_FilesCall:
		files := r.callbacks.Files(r.connected, in.From, body.FilesCall)
		return &peerpb.Message{Body: &peerpb.Message_FilesReply{FilesReply: files}}, nil
	case *peerpb.Message_ListWaits:
		waits := r.callbacks.ListWaits(body.ListWaits.GetPrefix(), body.ListWaits.GetLimit())
		return &peerpb.Message{Body: &peerpb.Message_WaitList{WaitList: waits}}, nil
	case *peerpb.Message_ReadIndex:
		l := r.Leadership()
		if !l.Local || body.ReadIndex.GetTerm() > l.Term {
			return nil, ErrNotLeader
		}
		ctx, cancel := context.WithTimeout(r.connected, r.config.controlTimeout()/2)
		defer cancel()
		index, err := r.confirmIndex(ctx, l, in.From)
		return &peerpb.Message{Body: &peerpb.Message_ReadIndex{ReadIndex: &peerpb.ReadIndex{Index: index}}}, err
	default:
		reply, err := r.answerRaft(in, request)
		return &peerpb.Message{Body: &peerpb.Message_RaftReply{RaftReply: reply}}, err
	}
}

func (r receiver) answerRaft(in *transport.Inbound, request *peerpb.Message) (*peerpb.RaftReply, error) {
	switch body := request.GetBody().(type) {
	case *peerpb.Message_Append:
		if isHeartbeat(body.Append) {
			return r.receiveHeartbeat(in.From, body.Append.GetTerm())
		}
		return r.afterVoteSync(r.receiveAppend(in.From, body.Append))
	case *peerpb.Message_Vote:
		return r.receiveVote(in.From, body.Vote)
	case *peerpb.Message_TimeoutNow:
		return &peerpb.RaftReply{}, r.Campaign()
	case *peerpb.Message_InstallSnapshot:
		// Raft's main loop reads the snapshot, and can neither vote nor campaign until the sender ends or times out.
		s := body.InstallSnapshot
		defer r.LatestRoster()
		return r.deliver(&raft.InstallSnapshotRequest{
			RPCHeader: header(in.From), SnapshotVersion: raft.SnapshotVersion(s.GetVersion()), Term: s.GetTerm(),
			LastLogIndex: s.GetLastIndex(), LastLogTerm: s.GetLastTerm(), Size: s.GetSize(),
			Configuration: s.GetConfiguration(), ConfigurationIndex: s.GetConfigurationIndex(),
		}, io.LimitReader(in, s.GetSize()))
	default:
		return nil, fmt.Errorf("%s does not know this request", r.self.Name)
	}
}

// receiveVote hides the candidate's id. Given an id, raft refuses a candidate that it does not know
// for a voter, so a member that missed a promotion could keep the only fit candidate from winning.
func (n *Node) receiveVote(candidate uint64, v *peerpb.Vote) (*peerpb.RaftReply, error) {
	if err := n.awaitRightToVote(); err != nil {
		return nil, err
	}
	anonymous := header(candidate)
	anonymous.ID = nil
	if v.GetPreVote() {
		// For a pre-vote raft insists on an id, and checks only that it is a voter's.
		for _, member := range n.LatestRoster().Members {
			if !member.Learner {
				anonymous.ID = header(member.ID).ID
			}
		}
		return n.deliver(&raft.RequestPreVoteRequest{
			RPCHeader: anonymous, Term: v.GetTerm(), LastLogIndex: v.GetLastIndex(), LastLogTerm: v.GetLastTerm(),
		}, nil)
	}
	if v.GetTerm() > n.raft.CurrentTerm() {
		defer n.follower.beginVote(candidate)()
	}
	return n.afterVoteSync(n.deliver(&raft.RequestVoteRequest{
		RPCHeader: anonymous, Term: v.GetTerm(), LastLogIndex: v.GetLastIndex(), LastLogTerm: v.GetLastTerm(),
		LeadershipTransfer: v.GetLeadershipTransfer(),
	}, nil))
}

// afterVoteSync holds back a positive reply until the term and vote that it was made in are on disk.
func (n *Node) afterVoteSync(reply *peerpb.RaftReply, err error) (*peerpb.RaftReply, error) {
	if err == nil && reply.GetSuccess() {
		err = n.disk.SyncVote()
	}
	return reply, err
}

// header gives the id for an address too. Raft remembers its vote and its leader
// by address, and a member's record can change.
func header(from uint64) raft.RPCHeader {
	id := []byte(serverID(from))
	return raft.RPCHeader{ProtocolVersion: raft.ProtocolVersionMax, ID: id, Addr: id}
}

// deliver hands an RPC to raft's main loop and waits for its answer.
func (n *Node) deliver(command any, data io.Reader) (*peerpb.RaftReply, error) {
	responses := make(chan raft.RPCResponse, 1)
	select {
	case n.rpcs <- raft.RPC{Command: command, Reader: data, RespChan: responses}:
	case <-n.connected.Done():
		return nil, raft.ErrTransportShutdown
	}
	select {
	case response := <-responses:
		return raftReply(response.Response), response.Error
	case <-n.connected.Done():
		return nil, raft.ErrTransportShutdown
	}
}

func raftReply(response any) *peerpb.RaftReply {
	switch r := response.(type) {
	case *raft.AppendEntriesResponse:
		return &peerpb.RaftReply{
			Term: r.Term, Success: r.Success, LastIndex: r.LastLog, NoRetryBackoff: r.NoRetryBackoff,
		}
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

// AwaitIdle returns once raft's main loop is done with what it had begun, such as a sync. It fails only at shutdown.
func (n *Node) AwaitIdle() error {
	// Raft refuses an append of no term, and does nothing else.
	_, err := n.deliver(&raft.AppendEntriesRequest{RPCHeader: header(n.self.ID)}, nil)
	return err
}
