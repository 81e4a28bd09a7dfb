package native_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

func field(number protowire.Number, contents []byte) []byte {
	return protowire.AppendBytes(protowire.AppendTag(nil, number, protowire.BytesType), contents)
}

// with has a message sent with more bytes after its own.
func with[M proto.Message](message M, raw []byte) M {
	message.ProtoReflect().SetUnknown(raw)
	return message
}

func TestWritesThatMustNotEnterTheLogAreRefusedInTheirTurn(t *testing.T) {
	cluster, ctx := membertest.Start(t, 3), membertest.Context(t)
	leader := cluster.Leader()
	stream, err := musterrpc.NewStreamServiceClient(membertest.Dial(t, cluster.Endpoints()[leader])).Calls(ctx)
	require.NoError(t, err)
	send := func(call *pb.Call) *pb.Reply {
		for {
			require.NoError(t, stream.Send(&pb.CallBatch{Calls: []*pb.Call{call}}))
			batch, err := stream.Recv()
			require.NoError(t, err)
			if reply := batch.GetReplies()[0]; reply.GetError().GetCode() != pb.Code_CODE_RETRY {
				return reply
			}
		}
	}
	session := send(&pb.Call{Kind: pb.Call_KIND_OPEN_SESSION}).GetResponse().GetSession()

	// A list of 25.9 MB of job states, each a -1 in five bytes that takes ten when it is encoded again.
	growing := field(46, field(2, field(3, bytes.Repeat([]byte{0xff, 0xff, 0xff, 0xff, 0x0f}, 5_180_000))))
	key := []byte("k")
	count := ops.Batch(ops.Add(key, 1, pb.AddOp_ENCODING_DECIMAL))
	sequence := uint64(0)
	for i, c := range []struct {
		request *pb.Request
		code    pb.Code
		reason  string
	}{
		{with(&pb.Request{}, growing), pb.Code_CODE_TOO_LARGE, "over the limit"},
		{with(&pb.Request{}, field(999, nil)), pb.Code_CODE_INVALID, "does not know"},
		{ops.Batch(&pb.Op{Op: &pb.Op_Put{Put: with(&pb.PutOp{Key: key}, field(999, nil))}}), pb.Code_CODE_INVALID, "PutOp has a field 999"},
		{with(ops.Batch(ops.Delete(key)), []byte{0x08, 0x01}), pb.Code_CODE_INVALID, "malformed"}, // a number for a prefix
		{&pb.Request{Body: &pb.Request_AuthCommand{AuthCommand: &pb.AuthCommand{Action: 999}}}, pb.Code_CODE_INVALID, "the value 999"},
	} {
		sequence += 2
		for range 2 { // as if the first reply was lost
			refusal := send(&pb.Call{Session: session, Sequence: sequence - 1, Request: c.request}).GetError()
			assert.Equal(t, c.code, refusal.GetCode())
			assert.Contains(t, refusal.GetMessage(), c.reason)
		}
		assert.Equal(t, c.code, send(&pb.Call{Kind: pb.Call_KIND_OPEN_SESSION, Request: c.request}).GetError().GetCode())
		reply := send(&pb.Call{Session: session, Sequence: sequence, Request: count})
		require.EqualValues(t, i+1, ops.First(reply.GetResponse()).GetSum(), "%v", reply)
	}
	require.Equal(t, leader, cluster.Leader())
}
