package fsm_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/fsmtest"
	pb "github.com/muster/muster/proto/muster/v1"
)

const roundQuota = 128 << 10

// formRound returns what makes a request of the round's ranks, and the prefix that those have.
func formRound(log *fsmtest.Log, prefix string, lease int64) (inRound func(...*pb.Op) *pb.Request, below string) {
	req := join("run", lease)
	req.Prefix = []byte(prefix)
	req.GetRendezvousCommand().GetJoin().Settings = &pb.RunSettings{MinNodes: 1, MaxNodes: 1, JoinTimeoutMs: 60_000}
	round := log.Must(grant(lease), req).GetRendezvous().GetView().GetAssignment()
	below = prefix + "/" + round.GetNamespace()
	return func(steps ...*pb.Op) *pb.Request {
		req := ops.Batch(steps...)
		req.Prefix, req.Fence = []byte(below), round.GetFence()
		return req
	}, below
}

func TestOneRoundCannotFillTheStore(t *testing.T) {
	value := make([]byte, 500)
	for name, write := range map[string]func(i int) *pb.Op{
		"empty keys": func(i int) *pb.Op { return ops.Put(fmt.Append(nil, i), nil, 0) },
		"appends":    func(int) *pb.Op { return ops.Append(key, value) },
		"items":      func(int) *pb.Op { return ops.Push(key, value) },
		"one value":  func(int) *pb.Op { return ops.Put(key, make([]byte, roundQuota), 0) },
	} {
		t.Run(name, func(t *testing.T) {
			machine, log := start(t)
			log.Quota = roundQuota
			greedy, _ := formRound(log, "a", 1)
			modest, _ := formRound(log, "b", 2)
			before := machine.Status().GetUsedBytes()
			fill(t, log, func(i int) *pb.Request { return greedy(write(i)) })
			require.LessOrEqual(t, machine.Status().GetUsedBytes()-before, int64(roundQuota/4))
			require.ErrorContains(t, log.Write(greedy(ops.Put([]byte("more"), make([]byte, roundQuota/4), 0))).GetError(), "the round's store is full")

			log.Must(modest(ops.Put(key, value, 0)))
			log.Must(ops.Batch(ops.Put(key, value, 0)))
			log.Must(greedy(&pb.Op{Op: &pb.Op_Delete{Delete: &pb.DeleteOp{End: []byte{0}, Queues: true}}}))
			log.Must(greedy(ops.Put(key, value, 0)))
		})
	}
}

func TestAtVersion1ARoundsShareIsOnlyForecast(t *testing.T) {
	machine, log := startAt(t, 1)
	log.Quota = roundQuota
	inRound, _ := formRound(log, "a", 1)
	forecast := func(op *pb.Op) pb.Code {
		_, err := machine.Forecast(inRound(op))
		return err.GetCode()
	}
	large := ops.Put(key, make([]byte, roundQuota/2), 0)
	require.Zero(t, forecast(ops.Put(key, nil, 0)))
	require.Equal(t, pb.Code_CODE_NO_SPACE, forecast(large))
	log.Must(inRound(large))
	require.Equal(t, pb.Code_CODE_NO_SPACE, forecast(ops.Push(key, nil)))
	require.Zero(t, forecast(ops.Delete(key)))
}

// A replica that has just loaded a snapshot measures a round again, and must find what the others have kept count of.
func TestReplicasAgreeOnWhatARoundHolds(t *testing.T) {
	rapid.Check(t, func(rt *rapid.T) {
		machine := fsm.New()
		log := fsmtest.New(rt, machine)
		log.Quota = roundQuota
		outer, below := formRound(log, "a", 1)
		inner, _ := formRound(log, below, 2)
		unfenced := func(steps ...*pb.Op) *pb.Request {
			req := inner(steps...)
			req.Fence = nil
			return req
		}
		var replica *fsm.Machine
		for step := range 20 {
			name, value := []byte(rapid.SampledFrom([]string{"a", "b", "c/d"}).Draw(rt, "key")), make([]byte, rapid.IntRange(0, 12).Draw(rt, "size")<<10)
			steps := rapid.SliceOfN(rapid.SampledFrom([]*pb.Op{
				ops.Put(name, value, 0), ops.Append(name, value), ops.Push(name, value), ops.Pop(name), ops.Delete(name), ops.Add(name, 1, 0),
			}), 1, 3).Draw(rt, "steps")
			if step%10 == 0 {
				replica = restore(t, save(rt, machine))
			}
			log.Write([]func(...*pb.Op) *pb.Request{outer, inner, unfenced}[rapid.IntRange(0, 2).Draw(rt, "writer")](steps...))
			entry := log.Entries[len(log.Entries)-1]
			_, err := replica.Apply(entry.Index, entry.Term, entry.Data)
			require.NoError(rt, err)
			require.Equal(rt, machine.Status().GetUsedBytes(), replica.Status().GetUsedBytes())
		}
	})
}
