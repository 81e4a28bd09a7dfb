package entries

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/ops"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

func commandOf(req *pb.Request) *logpb.Command {
	return &logpb.Command{Body: &logpb.Command_Call{Call: &pb.Call{
		Request: req, Session: &pb.Token{Incarnation: 7, Serial: 9}, Sequence: 3, Acknowledged: 2,
	}}}
}

func entryOf(t testing.TB, commands ...*logpb.Command) []byte {
	batch, err := (&logpb.Batch{Origin: 1, Id: 2, Commands: commands}).MarshalVT()
	require.NoError(t, err)
	data, err := (&logpb.Entry{Stamp: &logpb.Stamp{Term: 4}, Batches: [][]byte{batch, batch}, HistoryLimitBytes: 5}).MarshalVT()
	require.NoError(t, err)
	return data
}

func FuzzDecodeAgreesWithGeneratedCode(f *testing.F) {
	key, long := []byte("key"), bytes.Repeat([]byte("k"), 300)
	fenced := ops.Batch(ops.Put(long, long, 5))
	fenced.Prefix, fenced.Fence = long, &pb.Token{Serial: 1}
	sessionless := commandOf(ops.Batch(ops.Put(key, key, 0)))
	sessionless.GetCall().Session = nil
	var all []*logpb.Command
	for _, command := range []*logpb.Command{
		{}, commandOf(nil), commandOf(fenced), sessionless,
		commandOf(ops.Batch(ops.Put(key, key, 0))),
		commandOf(ops.Batch(ops.Put(key, nil, 0))),
		commandOf(ops.Batch(ops.Add(key, -1, pb.AddOp_ENCODING_BIG_ENDIAN))),
		commandOf(ops.Batch(&pb.Op{})),
		commandOf(ops.Batch(ops.Put(key, key, 0), ops.Delete(key))),
		commandOf(ops.Txn(&pb.Txn{Compares: []*pb.Compare{{Key: key}}, Success: []*pb.Op{ops.Put(key, key, 0)}, Failure: []*pb.Op{ops.Get(key)}})),
		commandOf(&pb.Request{Body: &pb.Request_Compact{Compact: &pb.Compact{Revision: 1}}}),
	} {
		all = append(all, command)
		f.Add(entryOf(f, command))
	}
	f.Add(entryOf(f, all...))

	var decoder Decoder // shared, so that one input could leave traces in the next
	f.Fuzz(func(t *testing.T, data []byte) {
		defer decoder.Release()
		entry, batches, err := decoder.Decode(data)
		// The generated code passes over some malformed fields that protobuf's own refuses.
		var want logpb.Entry
		if proto.Unmarshal(data, &logpb.Entry{}) != nil || want.UnmarshalVT(data) != nil {
			return
		}
		wantBatches := make([]logpb.Batch, len(want.GetBatches()))
		for i, encoded := range want.GetBatches() {
			if proto.Unmarshal(encoded, &logpb.Batch{}) != nil || wantBatches[i].UnmarshalVT(encoded) != nil {
				return
			}
		}
		require.NoError(t, err)
		want.Batches = nil
		require.True(t, proto.Equal(&want, entry))
		require.Len(t, batches, len(wantBatches))
		for i, batch := range batches {
			require.True(t, proto.Equal(&wantBatches[i], batch), "got %v, want %v", batch, &wantBatches[i])
		}
	})
}

func TestAPutIsDecodedWithoutAllocating(t *testing.T) {
	data, err := commandOf(ops.Batch(ops.Put([]byte("key"), []byte("value"), 0))).MarshalVT()
	require.NoError(t, err)
	var decoder Decoder
	require.Zero(t, testing.AllocsPerRun(10, func() {
		_, err = decoder.command(data)
		decoder.Release()
	}))
	require.NoError(t, err)
}
