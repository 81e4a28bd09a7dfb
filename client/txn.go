package client

import (
	"bytes"
	"context"
	"slices"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Txn describes a transaction; see If. Its methods return a changed copy, so a
// Txn can be shared, extended and run many times. The zero Txn has no conditions.
type Txn struct {
	conds           []Cond
	then, otherwise []Op
}

// If begins a transaction whose Then branch runs when all conds hold, as they do if there are none.
func If(conds ...Cond) Txn { return Txn{conds: slices.Clone(conds)} }

// Then adds steps to run when every condition holds. Each sees the ones before it.
func (t Txn) Then(steps ...Op) Txn {
	t.then = slices.Concat(t.then, steps)
	return t
}

// Else adds steps to run when a condition fails.
func (t Txn) Else(steps ...Op) Txn {
	t.otherwise = slices.Concat(t.otherwise, steps)
	return t
}

func (t Txn) message() *pb.Txn {
	unwrap := func(step Op) *pb.Op { return step.op }
	return &pb.Txn{
		Compares: convertAll(t.conds, func(cond Cond) *pb.Compare { return cond.compare }),
		Success:  convertAll(t.then, unwrap),
		Failure:  convertAll(t.otherwise, unwrap),
	}
}

// TxnResult is the outcome of a transaction.
type TxnResult struct {
	// Succeeded says that the conditions held, so that Then ran and not Else.
	Succeeded bool
	// Revision is the store's once the transaction had run.
	Revision int64
	// Results has an entry for each step of the branch that ran.
	Results []OpResult
}

// OpResult is the outcome of one step. Each field names the steps that set it.
type OpResult struct {
	KV    KeyValue   // OpGet; see KeyValue.Exists
	Sum   int64      // OpAdd
	Count int64      // OpDelete and OpDeletePrefix: keys removed; OpAppend: the new length
	Txn   *TxnResult // OpTxn
}

// Txn runs a transaction whole or not at all, in at most one new revision. A
// condition that fails is no error: see TxnResult.Succeeded.
func (c *Client) Txn(ctx context.Context, txn Txn) (TxnResult, error) {
	resp, err := c.Do(ctx, ops.Txn(txn.message()))
	return txnResultOf(resp.GetTxn(), resp.GetRevision()), err
}

func txnResultOf(txn *pb.TxnResult, revision int64) TxnResult {
	results := convertAll(txn.GetResults(), func(step *pb.OpResult) OpResult {
		result := OpResult{KV: keyValueOf(ops.Found(step)), Sum: step.GetSum(), Count: step.GetCount()}
		if step.GetTxn() != nil {
			result.Txn = new(txnResultOf(step.GetTxn(), revision))
		}
		return result
	})
	return TxnResult{Succeeded: txn.GetSucceeded(), Revision: revision, Results: results}
}

// Op is one step of a transaction.
type Op struct{ op *pb.Op }

// OpGet is Client.Get as a step, except that a missing key is no error.
func OpGet(key string) Op { return Op{ops.Get([]byte(key))} }

// OpSet is Client.Set as a step.
func OpSet(key string, value []byte, opts ...SetOption) Op {
	// The request is sent again after a failover, perhaps when its caller has given up and moved on.
	return Op{ops.Put([]byte(key), bytes.Clone(value), chosenLease(opts))}
}

// OpAdd is Client.Add as a step.
func OpAdd(key string, delta int64) Op {
	return Op{ops.Add([]byte(key), delta, pb.AddOp_ENCODING_DECIMAL)}
}

// OpAppend is Client.Append as a step.
func OpAppend(key string, value []byte) Op { return Op{ops.Append([]byte(key), bytes.Clone(value))} }

// OpDelete is Client.Delete as a step.
func OpDelete(key string) Op { return Op{ops.Delete([]byte(key))} }

// OpDeletePrefix is Client.DeletePrefix as a step.
func OpDeletePrefix(path string) Op { return Op{ops.DeleteBelow([]byte(path))} }

// OpTxn nests a transaction. Its conditions see the state before the outermost one.
func OpTxn(txn Txn) Op { return Op{ops.Nested(txn.message())} }

// Cond is a condition of a transaction.
type Cond struct{ compare *pb.Compare }

// Exists holds if the key exists.
func Exists(key string) Cond { return VersionOf(key).Greater(0) }

// Absent holds if the key does not exist.
func Absent(key string) Cond { return Cond{ops.Absent([]byte(key))} }

// Field is one part of a key's KeyValue, about to be compared. A missing key
// has zero for every number, and fails every comparison of its value.
type Field[T any] struct {
	key    string
	target func(*pb.Compare, T)
}

// ValueOf compares a key's value, byte by byte.
func ValueOf(key string) Field[[]byte] {
	return Field[[]byte]{key, func(c *pb.Compare, v []byte) { c.Target = &pb.Compare_Value{Value: bytes.Clone(v)} }}
}

// VersionOf compares a key's Version.
func VersionOf(key string) Field[int64] {
	return Field[int64]{key, func(c *pb.Compare, v int64) { c.Target = &pb.Compare_Version{Version: v} }}
}

// CreateRevisionOf compares a key's CreateRevision.
func CreateRevisionOf(key string) Field[int64] {
	return Field[int64]{key, func(c *pb.Compare, v int64) { c.Target = &pb.Compare_CreateRevision{CreateRevision: v} }}
}

// ModRevisionOf compares a key's ModRevision.
func ModRevisionOf(key string) Field[int64] {
	return Field[int64]{key, func(c *pb.Compare, v int64) { c.Target = &pb.Compare_ModRevision{ModRevision: v} }}
}

// LeaseOf compares a key's Lease.
func LeaseOf(key string) Field[LeaseID] {
	return Field[LeaseID]{key, func(c *pb.Compare, v LeaseID) { c.Target = &pb.Compare_Lease{Lease: int64(v)} }}
}

// Equal holds if the field is v.
func (f Field[T]) Equal(v T) Cond { return f.cond(pb.Compare_RELATION_EQUAL, v) }

// NotEqual holds if the field is not v.
func (f Field[T]) NotEqual(v T) Cond { return f.cond(pb.Compare_RELATION_NOT_EQUAL, v) }

// Less holds if the field is below v.
func (f Field[T]) Less(v T) Cond { return f.cond(pb.Compare_RELATION_LESS, v) }

// Greater holds if the field is above v.
func (f Field[T]) Greater(v T) Cond { return f.cond(pb.Compare_RELATION_GREATER, v) }

func (f Field[T]) cond(relation pb.Compare_Relation, v T) Cond {
	compare := &pb.Compare{Key: []byte(f.key), Relation: relation}
	f.target(compare, v)
	return Cond{compare}
}
