package fsm_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/testkit/fsmtest"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

const manyKeys = 100_000

var firstKey, pastKeys = ops.Below([]byte("p"))

func putMany(n int, lease int64) []*pb.Op {
	puts := make([]*pb.Op, n)
	for i := range puts {
		puts[i] = ops.Put(fmt.Appendf(nil, "p/%06d", i), nil, lease)
	}
	return puts
}

// compareAll writes a key if all the others exist, which it checks n times.
func compareAll(n int) *pb.Request {
	exist := &pb.Compare{Key: firstKey, End: pastKeys, Relation: pb.Compare_RELATION_GREATER, Target: &pb.Compare_Version{}}
	return ops.Txn(&pb.Txn{Compares: slices.Repeat([]*pb.Compare{exist}, n), Success: []*pb.Op{ops.Put(key, nil, 0)}})
}

func writeAfter(n int, op *pb.Op) *pb.Request {
	return ops.Batch(append(slices.Repeat([]*pb.Op{op}, n), ops.Put(key, nil, 0))...)
}

func TestATransactionsWorkIsBounded(t *testing.T) {
	machine, log := start(t)
	old, oldLog := startAt(t, 1)
	for _, l := range []*fsmtest.Log{log, oldLog} {
		l.Must(ops.Batch(putMany(manyKeys, 0)...))
	}
	all := &pb.RangeOp{Key: firstKey, End: pastKeys}
	for name, req := range map[string]*pb.Request{
		"compares":        compareAll(1000),
		"nested compares": writeAfter(1000, ops.Nested(compareAll(1).GetTxn())),
		"ranges":          writeAfter(100, ops.Range(all)),
		"filtered ranges": writeAfter(1000, ops.Range(&pb.RangeOp{Key: firstKey, End: pastKeys, Limit: 1, MinModRevision: 99})),
		"sorted ranges":   writeAfter(1000, ops.Range(&pb.RangeOp{Key: firstKey, End: pastKeys, Limit: 1, SortBy: pb.RangeOp_SORT_BY_VALUE})),
		"counts":          writeAfter(200_000, ops.Count()),
		"past revisions":  writeAfter(1000, ops.Range(&pb.RangeOp{Key: key, Revision: 1})),
		"the other branch": ops.Txn(&pb.Txn{
			Compares: []*pb.Compare{ops.ValueIs(key, key)}, Failure: writeAfter(100, ops.Range(all)).GetTxn().GetSuccess(),
		}),
		"sorting its own values": ops.Batch(slices.Concat(
			[]*pb.Op{ops.Put([]byte("q/1"), make([]byte, 7<<20), 0), ops.Put([]byte("q/2"), make([]byte, 7<<20), 0)},
			slices.Repeat([]*pb.Op{ops.Range(&pb.RangeOp{
				Key: []byte("q/"), End: []byte("q0"), Limit: 1, KeysOnly: true, SortBy: pb.RangeOp_SORT_BY_VALUE,
			})}, 1000))...),
		"ranges of its own writes": ops.Batch(slices.Concat(
			slices.Repeat([]*pb.Op{ops.Put([]byte("q/"), nil, 0)}, manyKeys),
			slices.Repeat([]*pb.Op{ops.Range(&pb.RangeOp{Key: []byte("q/"), End: []byte("q0")})}, 100))...),
	} {
		assert.Equal(t, pb.Code_CODE_TOO_LARGE, log.Write(req).GetError().GetCode(), name)
		_, err := old.Forecast(req)
		assert.Equal(t, pb.Code_CODE_TOO_LARGE, err.GetCode(), "%s, at version 1", name)
	}
	require.Nil(t, current(t, machine))
	oldLog.Must(compareAll(50)) // one that got into a log of version 1 keeps its result
	require.NotNil(t, log.Write(compareAll(50)).GetError())

	read := compareAll(100_000)
	read.GetTxn().Success = nil
	_, _, err := machine.Read(read)
	require.Equal(t, pb.Code_CODE_TOO_LARGE, err.GetCode())

	everything := compareAll(1)
	everything.GetTxn().Success = []*pb.Op{ops.Range(all), ops.DeleteBelow([]byte("p")), ops.Put(key, nil, 0)}
	for name, req := range map[string]*pb.Request{"pages": writeAfter(128, ops.Range(&pb.RangeOp{Key: firstKey, End: pastKeys, Limit: 500})), "all": everything} {
		_, err := old.Forecast(req)
		assert.Nil(t, err, name)
		assert.Nil(t, log.Write(req).GetError(), name)
	}
	require.EqualValues(t, 1, machine.Status().GetKeys())
}

func TestWritesCountOnlyAgainstTheRangesThatHoldThem(t *testing.T) {
	machine, log := start(t)
	var steps []*pb.Op
	for i := range 2000 {
		folder := fmt.Sprint("d", i)
		steps = append(steps, ops.DeleteBelow([]byte(folder)), ops.Put([]byte(folder+"/a"), nil, 0), ops.Put([]byte(folder+"/b"), nil, 0))
	}
	log.Must(ops.Batch(steps...))
	require.EqualValues(t, 4000, machine.Status().GetKeys())
}

func TestScansGetBusyOnceTheEntrysWorkBudgetIsSpent(t *testing.T) {
	machine, log := start(t)
	log.Must(grant(1), ops.Batch(putMany(manyKeys, 0)...))
	scanner, other := log.Open(), log.Open()
	var scans []*pb.Call
	for i := range uint64(30) {
		scans = append(scans, &pb.Call{Session: scanner, Sequence: i + 1, Request: compareAll(1)})
	}
	plain := &pb.Call{Session: other, Sequence: 1, Request: ops.Batch(ops.Add([]byte("n"), 1, 0))}
	replies := log.Call(append(scans, plain, &pb.Call{Request: ops.Renew(1)})...)
	putOff := slices.IndexFunc(replies, func(r *pb.Reply) bool { return r.GetError() != nil })
	require.Positive(t, putOff)
	require.Equal(t, pb.Code_CODE_BUSY, replies[putOff].GetError().GetCode())
	for _, reply := range replies[len(scans):] {
		require.Nil(t, reply.GetError(), "a call that scans nothing was held up")
	}
	for _, reply := range log.Call(scans...) {
		require.Nil(t, reply.GetError())
	}
	require.EqualValues(t, len(scans), current(t, machine).GetVersion(), "each is applied once")
}

func TestEveryKindOfRequestThatScansSpendsTheEntrysWork(t *testing.T) {
	missing := &pb.Op{Op: &pb.Op_Put{Put: &pb.PutOp{Key: []byte("missing"), KeepValue: true}}}
	for name, req := range map[string]*pb.Request{
		"a delete that is undone":  ops.Batch(ops.DeleteBelow([]byte("p")), missing),
		"an append that is undone": ops.Batch(ops.Append(key, key), missing),
		"an add to a long value":   ops.Batch(ops.Add(key, 1, 0)),
		"a compaction":             {Body: &pb.Request_Compact{Compact: &pb.Compact{Revision: 1}}},
		"a job that fits no node":  ops.SubmitJob(&pb.JobSpec{Command: "true", Resources: &pb.JobResources{InstanceCount: 1}}),
		"a lease of no user's":     ops.Renew(1),
	} {
		machine, log := start(t)
		log.Must(grant(1), ops.Batch(append(putMany(10_000, 1), ops.Put(key, make([]byte, 2<<20), 0))...))
		principal := &logpb.Principal{Member: true}
		if req.GetLeaseRenew() != nil {
			principal = &logpb.Principal{CertificateName: "ana"}
			for _, command := range []*pb.AuthCommand{
				{Action: pb.AuthCommand_ACTION_ADD_USER, User: "ana"}, {Action: pb.AuthCommand_ACTION_ADD_USER, User: "root"},
				{Action: pb.AuthCommand_ACTION_GRANT_ROLE, User: "root", Role: "root"},
			} {
				log.Must(auth.Command(command))
			}
		}
		session := log.Open()
		if req.GetLeaseRenew() != nil {
			log.Must(auth.Command(&pb.AuthCommand{Action: pb.AuthCommand_ACTION_ENABLE}))
		}
		var commands []*logpb.Command
		for i := range uint64(300) {
			call := &pb.Call{Session: session, Sequence: i + 1, Request: req}
			commands = append(commands, &logpb.Command{Principal: principal, Body: &logpb.Command_Call{Call: call}})
		}
		applied, err := applyCommands(t, machine, fsm.MaxVersion, commands...)
		require.NoError(t, err)
		busy := func(reply *pb.Reply) bool { return reply.GetError().GetCode() == pb.Code_CODE_BUSY }
		assert.Positive(t, slices.IndexFunc(applied.Batches[0].Replies, busy), name)
	}
}
