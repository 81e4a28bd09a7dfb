package check

import (
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

var (
	key, other = []byte("k"), []byte("other")
	unknown    = &pb.Error{Code: pb.Code_CODE_TIMEOUT, OutcomeUnknown: true}
	notApplied = &pb.Error{Code: pb.Code_CODE_NO_QUORUM}
	resultLost = &pb.Error{Code: pb.Code_CODE_RESULT_LOST}
)

func answered(op *pb.Op, result *pb.OpResult) Operation {
	return Operation{Request: ops.Batch(op), Response: &pb.Response{Txn: &pb.TxnResult{Succeeded: true, Results: []*pb.OpResult{result}}}}
}

func set(value string) Operation { return answered(ops.Put(key, []byte(value), 0), &pb.OpResult{}) }

func get(value string, version int64) Operation {
	return answered(ops.Get(key), &pb.OpResult{Count: 1, Kvs: []*pb.KeyValue{{Key: key, Value: []byte(value), Version: version}}})
}

func missing() Operation { return answered(ops.Get(key), &pb.OpResult{}) }

func add(sum int64) Operation {
	return answered(ops.Add(key, 1, pb.AddOp_ENCODING_DECIMAL), &pb.OpResult{Sum: sum})
}

func push(item string, length int64) Operation {
	return answered(ops.Push(key, []byte(item)), &pb.OpResult{Count: length})
}

func pop(item string, length int64) Operation {
	return answered(ops.Pop(key), &pb.OpResult{Item: []byte(item), Count: length})
}

func done(req *pb.Request) Operation { return Operation{Request: req, Response: &pb.Response{}} }

func failed(o Operation, err error) Operation { return Operation{Request: o.Request, Err: err} }

// inTurn makes each operation return before the next is called.
func inTurn(operations ...Operation) []Operation {
	for i := range operations {
		operations[i].Called, operations[i].Returned = time.Duration(10*i), time.Duration(10*i+5)
	}
	return operations
}

// firstOverlaps is inTurn, but the first operation returns last.
func firstOverlaps(operations ...Operation) []Operation {
	inTurn(operations...)[0].Returned = time.Hour
	return operations
}

var (
	grant, revoke = done(ops.Grant(&pb.LeaseGrant{Id: 7})), done(ops.Revoke(7))
	leased        = answered(ops.Put(key, nil, 7), &pb.OpResult{})
	waitForBoth   = done(ops.Wait(&pb.Wait{Keys: [][]byte{key, other}}))
)

func TestLinearizableAccepts(t *testing.T) {
	for name, history := range map[string][]Operation{
		"a fresh read":                       inTurn(set("a"), set("b"), get("b", 2)),
		"an old value during a write":        firstOverlaps(set("a"), missing(), get("a", 1)),
		"an unknown add that never lands":    inTurn(failed(add(0), unknown), add(1)),
		"an unknown add that lands late":     inTurn(failed(add(0), unknown), add(1), add(3)),
		"a refusal that the state explains":  inTurn(set("text"), failed(add(0), pb.Errorf(pb.Code_CODE_NOT_A_NUMBER, "no"))),
		"a revoke that takes its key":        inTurn(grant, leased, revoke, missing()),
		"a wait for keys that never coexist": firstOverlaps(waitForBoth, set("a"), answered(ops.Delete(key), &pb.OpResult{Count: 1}), answered(ops.Put(other, nil, 0), &pb.OpResult{})),
	} {
		assert.NoError(t, Linearizable(history, time.Minute), name)
	}
}

func TestLinearizableRejects(t *testing.T) {
	for name, history := range map[string][]Operation{
		"a stale read":                     inTurn(set("a"), set("b"), get("a", 1)),
		"a value that is then unseen":      firstOverlaps(set("a"), get("a", 1), missing()),
		"a lost write":                     inTurn(set("a"), missing()),
		"a double add":                     inTurn(add(1), add(3)),
		"a double set":                     inTurn(set("a"), get("a", 2)),
		"an unknown add that lands twice":  inTurn(failed(add(0), unknown), add(3)),
		"a refused add that lands":         inTurn(failed(add(0), notApplied), add(2)),
		"an applied add that does not":     inTurn(failed(add(0), resultLost), add(1)),
		"a refusal that nothing explains":  inTurn(failed(add(0), pb.Errorf(pb.Code_CODE_INVALID, "no"))),
		"an item popped twice":             inTurn(push("a", 1), push("b", 2), pop("a", 2), pop("a", 1)),
		"a put under a revoked lease":      inTurn(grant, revoke, leased),
		"a wait released before both keys": firstOverlaps(waitForBoth, set("a")),
	} {
		t.Run(name, func(t *testing.T) {
			requireViolation(t, Linearizable(history, time.Minute), "no order explains")
		})
	}
}

func TestRunningOutOfTimeIsNoPass(t *testing.T) {
	var history []Operation
	for i := range 30 {
		history = append(history, failed(answered(ops.Append(key, []byte(strconv.Itoa(i))), nil), unknown))
	}
	history = inTurn(append(history, get("never written", 1))...)
	require.ErrorIs(t, Linearizable(history, 20*time.Millisecond), ErrInconclusive)
	require.ErrorIs(t, Linearizable(inTurn(set("a")), 0), ErrInconclusive)
}

func TestTooFewOperationsIsNoPass(t *testing.T) {
	history := []Operation{{Name: "get"}, {Name: "get"}, {Name: "add"}, {Name: "add", Err: unknown}}
	require.NoError(t, Enough(history, []string{"get"}, 2))
	require.ErrorIs(t, Enough(history, []string{"get", "add"}, 2), ErrInconclusive)
	require.ErrorIs(t, Linearizable(inTurn(failed(set("a"), notApplied)), time.Minute), ErrInconclusive)
	require.ErrorIs(t, Watches(&History{}), ErrInconclusive)
}

func TestRevisionsAdvance(t *testing.T) {
	at := func(revision int64) Operation {
		o := missing()
		o.Response.Revision = revision
		return o
	}
	require.NoError(t, RevisionsAdvance(inTurn(at(2), at(2), failed(at(0), unknown), at(3))))
	require.NoError(t, RevisionsAdvance(firstOverlaps(at(3), at(2))))
	require.ErrorContains(t, RevisionsAdvance(inTurn(at(2), at(4), at(3))), "from 4 to 3")
}

func TestWatches(t *testing.T) {
	put := func(key, value string, revision, version int64) *pb.Event {
		return &pb.Event{Kv: &pb.KeyValue{Key: []byte(key), Value: []byte(value), ModRevision: revision, Version: version}}
	}
	upTo := func(revision int64, events ...*pb.Event) *pb.WatchResponse {
		return &pb.WatchResponse{Revision: revision, Events: events}
	}
	a2, a3, b3, a4 := put("p/a", "x", 2, 1), put("p/a", "y", 3, 2), put("p/b", "z", 3, 1), put("p/a", "w", 4, 3)
	b4 := &pb.Event{Deleted: true, Kv: &pb.KeyValue{Key: []byte("p/b"), ModRevision: 4}}
	read := answered(ops.Get([]byte("a")), &pb.OpResult{Kvs: []*pb.KeyValue{put("a", "y", 3, 2).GetKv()}})
	read.Request.Prefix = []byte("p")

	for name, tc := range map[string]struct {
		responses []*pb.WatchResponse
		complaint string
	}{
		"sound":             {[]*pb.WatchResponse{upTo(3, a2, a3, b3), upTo(3), upTo(4, a4, b4)}, ""},
		"dropped revision":  {[]*pb.WatchResponse{upTo(4, a2, a4, b4)}, "gap between revisions 2 and 4"},
		"dropped put":       {[]*pb.WatchResponse{upTo(4, a2, b3, a4, b4)}, "cannot follow"},
		"dropped last put":  {[]*pb.WatchResponse{upTo(4, a2, a3, b3, b4)}, "the events end in"},
		"dropped delete":    {[]*pb.WatchResponse{upTo(4, a2, a3, b3, a4)}, "leave 2 keys"},
		"repeated revision": {[]*pb.WatchResponse{upTo(2, a2), upTo(4, a2, a3, b3, a4, b4)}, "repeated"},
		"repeated event":    {[]*pb.WatchResponse{upTo(4, a2, a2, a3, b3, a4, b4)}, "cannot follow"},
		"split revision":    {[]*pb.WatchResponse{upTo(3, a2, a3), upTo(4, b3, a4, b4)}, "repeated or late"},
		"early progress":    {[]*pb.WatchResponse{upTo(3, a2), upTo(4, a3, b3, a4, b4)}, "progress to revision 3"},
		"stalled":           {[]*pb.WatchResponse{upTo(2, a2)}, "short of 4"},
		"wrong value":       {[]*pb.WatchResponse{upTo(4, a2, put("p/a", "?", 3, 2), b3, a4, b4)}, "no event matches"},
	} {
		t.Run(name, func(t *testing.T) {
			err := Watches(&History{
				Operations: []Operation{read},
				Watches:    []Watch{{Responses: slices.Insert(tc.responses, 0, &pb.WatchResponse{Created: true})}},
				Before:     Snapshot{Revision: 1},
				After:      Snapshot{Revision: 4, KVs: []*pb.KeyValue{a4.GetKv()}},
			})
			if tc.complaint == "" {
				require.NoError(t, err)
			} else {
				require.ErrorContains(t, err, tc.complaint)
			}
		})
	}
}

func requireViolation(t *testing.T, err error, says string) {
	t.Helper()
	finding := Judge("a promise", err, "")
	require.Equal(t, Fail, finding.Verdict, "%s", finding)
	assert.Contains(t, finding.Detail, says)
	assert.True(t, slices.ContainsFunc(finding.History, func(s Step) bool { return s.Offending }), "%s", finding)
}
