package fsm_test

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm/internal/sessions"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/fsmtest"
	pb "github.com/muster/muster/proto/muster/v1"
)

var increment = ops.Batch(ops.Add(key, 1, pb.AddOp_ENCODING_DECIMAL))

func send(log *fsmtest.Log, session *pb.Token, sequence, acknowledged uint64, req *pb.Request) *pb.Reply {
	return log.Call(&pb.Call{Session: session, Sequence: sequence, Acknowledged: acknowledged, Request: req})[0]
}

func sum(reply *pb.Reply) int64    { return ops.First(reply.GetResponse()).GetSum() }
func code(reply *pb.Reply) pb.Code { return reply.GetError().GetCode() }

func TestOnlyTheNextNumberIsApplied(t *testing.T) {
	machine, log := start(t)
	s := log.Open()
	require.Equal(t, pb.Code_CODE_RETRY, code(send(log, s, 2, 0, increment)))
	require.EqualValues(t, 1, sum(send(log, s, 1, 0, increment)))
	require.EqualValues(t, 2, sum(send(log, s, 2, 0, increment)))
	require.EqualValues(t, 1, sum(send(log, s, 1, 0, increment)), "a repeat gets the first answer")

	require.Nil(t, send(log, s, 3, 2, nil).GetError())
	require.Nil(t, send(log, s, 3, 2, increment).GetResponse(), "the no-op took the slot")
	require.Equal(t, pb.Code_CODE_RESULT_LOST, code(send(log, s, 1, 0, increment)))
	require.Equal(t, pb.Code_CODE_INVALID, code(send(log, s, 0, 0, increment)))
	require.Equal(t, pb.Code_CODE_INVALID, code(send(log, nil, 4, 0, increment)))
	require.Equal(t, "2", string(current(t, machine).GetValue()))
}

func TestResultsSurviveASnapshot(t *testing.T) {
	machine, log := start(t)
	s := log.Open()
	send(log, s, 1, 0, increment)
	restored := restore(t, save(t, machine))
	send(log, s, 1, 0, increment)
	retry := log.Entries[len(log.Entries)-1]
	applied, err := restored.Apply(retry.Index, retry.Term, retry.Data)
	require.NoError(t, err)
	require.EqualValues(t, 1, sum(applied.Batches[0].Replies[0]))
	require.Empty(t, applied.Changes)
}

func TestEndedSessionsApplyNothing(t *testing.T) {
	machine, log := start(t)
	idle, busy, closed := log.Open(), log.Open(), log.Open()
	log.Call(&pb.Call{Kind: pb.Call_KIND_CLOSE_SESSION, Session: closed})
	log.Advance(sessions.IdleMillis - 1)
	send(log, busy, 1, 0, increment)
	log.Advance(1)

	foreign := &pb.Token{Incarnation: busy.GetIncarnation() + 1, Serial: busy.GetSerial()}
	for _, s := range []*pb.Token{idle, closed, foreign} {
		require.Equal(t, pb.Code_CODE_SESSION_EXPIRED, code(send(log, s, 1, 0, increment)))
	}
	require.EqualValues(t, 2, sum(send(log, busy, 2, 1, increment)))
	require.False(t, machine.Position().HasDeadlines, "sessions alone set no timer going")
}

func TestAFullBudgetPushesBackAndDropsNothing(t *testing.T) {
	_, log := start(t)
	log.Must(ops.Batch(ops.Put(key, make([]byte, request.MaxValueBytes), 0)))
	failedSwap := ops.CompareAndSet(ops.Absent(key), nil, 0)
	fill := func(s *pb.Token) (refused uint64) {
		for refused = 1; code(send(log, s, refused, 0, failedSwap)) != pb.Code_CODE_BUSY; refused++ {
			require.Less(t, refused, uint64(100))
		}
		return refused
	}
	first := log.Open()
	refused := fill(first)
	kept, _ := ops.Swapped(send(log, first, 1, 0, failedSwap).GetResponse(), nil)
	require.Len(t, kept.GetValue(), request.MaxValueBytes)

	// Once the whole table is full, only writes with small results go on.
	for fill(log.Open()) > 1 {
	}
	log.Must(ops.Batch(ops.Put([]byte("plain"), nil, 0)))
	require.Nil(t, send(log, first, refused, refused-1, failedSwap).GetError())
}

func TestALargeScanInAWriteIsAnsweredOnce(t *testing.T) {
	_, log := start(t)
	log.Must(ops.Batch(ops.Put(key, make([]byte, 2<<20), 0)))
	s, scan := log.Open(), []*pb.Op{ops.Range(&pb.RangeOp{End: []byte{0}})}

	write := ops.Batch(slices.Concat(scan, []*pb.Op{ops.Put([]byte("a"), nil, 0)})...)
	require.Len(t, ops.First(send(log, s, 1, 0, write).GetResponse()).GetKvs(), 1)
	require.Equal(t, pb.Code_CODE_RESULT_LOST, code(send(log, s, 1, 0, write)))

	pop := ops.Batch(slices.Concat(scan, []*pb.Op{ops.Pop(key)})...)
	requireSame(t, send(log, s, 2, 0, pop), send(log, s, 2, 0, pop))
}
