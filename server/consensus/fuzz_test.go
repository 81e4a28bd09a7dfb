package consensus

import (
	"context"
	"net"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport"
)

// FuzzPeerMessage covers all from a decoded message to the request that raft is
// handed. Raft itself trusts members, so here it is handed nothing.
func FuzzPeerMessage(f *testing.F) {
	for _, message := range []*peerpb.Message{
		{Body: &peerpb.Message_Append{Append: &peerpb.Append{Term: 1}}},
		{Body: &peerpb.Message_Append{Append: &peerpb.Append{Term: 2, CommitIndex: 1,
			Entries: []*peerpb.LogEntry{{}}}}},
		{Body: &peerpb.Message_Committed{Committed: &peerpb.Committed{Term: 2, Index: 1}}},
		{Body: &peerpb.Message_Vote{Vote: &peerpb.Vote{Term: 3, PreVote: true}}},
		{Body: &peerpb.Message_TimeoutNow{TimeoutNow: &peerpb.TimeoutNow{}}},
		{Body: &peerpb.Message_InstallSnapshot{InstallSnapshot: &peerpb.InstallSnapshot{Term: 2, Size: 3}}},
		{Body: &peerpb.Message_Forward{Forward: []byte("batch")}},
		{Body: &peerpb.Message_ReadIndex{ReadIndex: &peerpb.ReadIndex{Term: 2}}},
		{Body: &peerpb.Message_Status{Status: &peerpb.PeerStatus{}}},
		{Body: &peerpb.Message_Members{Members: &peerpb.Members{Change: &pb.MemberChange{Id: 1}}}},
		{Error: "a reply in place of a request"},
	} {
		encoded, err := message.MarshalVT()
		require.NoError(f, err)
		f.Add(encoded)
	}

	// The listener is served here, by a receiver that shares the Node's raft but not its queue of RPCs.
	h := start(f)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(f, err)
	config := h.config
	config.Network.Listeners = []net.Listener{listener}
	deaf, err := New(f.Context(), config, h.store)
	require.NoError(f, err)
	deaf.raft, deaf.callbacks = h.raft, h.callbacks
	close(deaf.admission.greeted)
	deaf.transport.Serve(receiver{deaf})
	defer deaf.transport.Close()
	defer deaf.stop()
	go func() {
		for {
			select {
			case rpc := <-deaf.rpcs:
				rpc.Respond(&raft.AppendEntriesResponse{Success: true}, nil)
			case <-deaf.ctx.Done():
				return
			}
		}
	}()
	link := h.m2.transport.Link(1, "m1", []string{listener.Addr().String()})

	f.Fuzz(func(t *testing.T, encoded []byte) {
		message := &peerpb.Message{}
		if message.UnmarshalVT(encoded) != nil {
			return
		}
		message.ReachedIndex = 0 // which would expel the member
		ctx, cancel := context.WithTimeout(t.Context(), testTimeout)
		defer cancel()
		conn, err := link.Connect(ctx, transport.LaneLog)
		require.NoError(t, err)
		conn.Send(message)
		_, err = conn.Start(&peerpb.Message{Body: &peerpb.Message_Term{}})(ctx)
		require.NoError(t, err, "the member no longer answers")
	})
}
