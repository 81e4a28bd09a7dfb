package transport

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"testing"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport/greeting"
)

// scriptedConn reads from a script, and writes to out.
type scriptedConn struct {
	net.Conn
	script io.Reader
	out    io.Writer
}

func (c *scriptedConn) Read(p []byte) (int, error)     { return c.script.Read(p) }
func (c *scriptedConn) Write(p []byte) (int, error)    { return c.out.Write(p) }
func (*scriptedConn) LocalAddr() net.Addr              { return nil }
func (*scriptedConn) Close() error                     { return nil }
func (*scriptedConn) SetDeadline(time.Time) error      { return nil }
func (*scriptedConn) SetReadDeadline(time.Time) error  { return nil }
func (*scriptedConn) SetWriteDeadline(time.Time) error { return nil }

type idleHandler struct{}

func (idleHandler) Forward(_ []byte, refuse func(error))                      { refuse(errors.New("no leader")) }
func (idleHandler) ReadIndex(context.Context, uint64, uint64) (uint64, error) { return 1, nil }
func (idleHandler) Standing() *peerpb.PeerStatus                              { return &peerpb.PeerStatus{} }
func (idleHandler) ListWaits([]byte, uint32) *pb.WaitList                     { return &pb.WaitList{} }
func (idleHandler) Members(context.Context, *pb.MemberChange) (*pb.MemberList, error) {
	return &pb.MemberList{}, nil
}

// FuzzPeerConnection covers all from the greeting to the requests that raft is
// handed. Raft itself trusts members, so here it is handed nothing.
func FuzzPeerConnection(f *testing.F) {
	for _, message := range []*peerpb.Message{
		{Body: &peerpb.Message_Append{Append: &peerpb.Append{Term: 1}}},
		{Body: &peerpb.Message_Append{Append: &peerpb.Append{Term: 2, CommitIndex: 1, Entries: []*peerpb.LogEntry{{Term: 2, Data: []byte("x")}}}}},
		{Body: &peerpb.Message_Committed{Committed: &peerpb.Committed{Term: 2, Index: 1}}},
		{Body: &peerpb.Message_Vote{Vote: &peerpb.Vote{Term: 3, PreVote: true}}},
		{Body: &peerpb.Message_TimeoutNow{TimeoutNow: &peerpb.TimeoutNow{}}},
		{Body: &peerpb.Message_InstallSnapshot{InstallSnapshot: &peerpb.InstallSnapshot{Term: 2, Size: 3}}},
		{Body: &peerpb.Message_Forward{Forward: []byte("batch")}},
		{Body: &peerpb.Message_ReadIndex{ReadIndex: &peerpb.ReadIndex{Term: 2}}},
		{Body: &peerpb.Message_Status{Status: &peerpb.PeerStatus{}}},
		{Body: &peerpb.Message_Term{}},
		{Body: &peerpb.Message_Members{Members: &peerpb.Members{Change: &pb.MemberChange{Id: 1}}}},
		{Id: 1, Error: "a reply in place of a request"},
	} {
		var stream bytes.Buffer
		require.NoError(f, greeting.Hello{Protocol: greeting.Protocol, Cluster: 7, From: 1, To: 2}.Write(&stream))
		for range 2 {
			require.NoError(f, newFramedConn(&scriptedConn{out: &stream}).send(message))
		}
		f.Add(stream.Bytes())
	}
	f.Add([]byte("GET / HTTP/1.1\r\nHost: localhost\r\n\r\n\r\n"))

	self, logger := Member{ID: 2, Name: "b", Addrs: []string{"127.0.0.1:0"}}, hclog.NewNullLogger()
	member := New(Config{
		Cluster: 7, Self: self, Peers: []Member{{ID: 1, Name: "a", Addrs: self.Addrs}}, Logger: logger,
		SyncVote: func() error { return nil },
	})
	config, store := raft.DefaultConfig(), raft.NewInmemStore()
	config.LocalID, config.Logger = self.Server().ID, logger
	_, unconnected := raft.NewInmemTransport("")
	r, err := raft.NewRaft(config, &raft.MockFSM{}, store, store, raft.NewInmemSnapshotStore(), unconnected)
	require.NoError(f, err)
	member.Serve(r, idleHandler{})
	member.goroutines.Go(func() {
		for {
			select {
			case rpc := <-member.rpcs:
				if rpc.Reader != nil {
					_, _ = io.Copy(io.Discard, rpc.Reader)
				}
				rpc.Respond(&raft.AppendEntriesResponse{Success: true}, nil)
			case <-member.ctx.Done():
				return
			}
		}
	})
	f.Cleanup(func() { require.NoError(f, errors.Join(member.Close(), r.Shutdown().Error())) })

	f.Fuzz(func(t *testing.T, stream []byte) {
		require.Error(t, member.serveConn(&scriptedConn{script: bytes.NewReader(stream), out: io.Discard}))
		require.Empty(t, member.inbound, "the connection was not forgotten")
	})
}

func (idleHandler) Files(context.Context, uint64, *peerpb.FilesCall) *peerpb.FilesReply { return nil }
