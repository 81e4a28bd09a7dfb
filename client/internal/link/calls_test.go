package link

import (
	"context"
	"net"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestRenewalsGoAheadAndWritesKeepTheirOrder(t *testing.T) {
	l := &Link{calls: callTable{byID: map[uint64]*call{}}}
	large := ops.Batch(ops.Put([]byte("k"), make([]byte, batchBytes), 0))
	for _, message := range []*pb.Call{{Request: large, Sequence: 1}, {Request: large, Sequence: 2}, {Request: ops.Renew(7)}} {
		l.Send(context.Background(), message, func(*pb.Reply) {})
	}
	var sequences []uint64
	for more := true; more; {
		batch := &pb.CallBatch{}
		more = l.calls.fill(batch)
		require.Len(t, batch.GetCalls(), 1)
		sequences = append(sequences, batch.GetCalls()[0].GetSequence())
	}
	require.Equal(t, []uint64{0, 1, 2}, sequences)
}

func TestPartOfAMessageIsASignOfLife(t *testing.T) {
	near, far := net.Pipe()
	go func() { _, _ = far.Write([]byte{0}) }()
	var heard atomic.Bool
	_, err := activityConn{near, &heard}.Read(make([]byte, 100))
	require.NoError(t, err)
	require.True(t, heard.Load())
}
