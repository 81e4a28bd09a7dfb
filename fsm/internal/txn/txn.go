// Package txn evaluates transactions against the keyspace.
package txn

import (
	"github.com/muster/muster/fsm/internal/keyspace"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Read evaluates a valid transaction that has no writes.
func Read(view *keyspace.View, scope keyrange.Scope, txn *pb.Txn) (*pb.TxnResult, *pb.Error) {
	e := evaluation{view: view, scope: scope}
	return e.evaluate(txn)
}

// Write evaluates a valid transaction. The caller commits it, or on an error rolls it back.
func Write(store *keyspace.Store, scope keyrange.Scope, txn *pb.Txn,
	checkLease func(id int64) *pb.Error) (*pb.TxnResult, *pb.Error) {
	e := evaluation{view: &store.View, store: store, scope: scope, checkLease: checkLease}
	return e.evaluate(txn)
}

type evaluation struct {
	view       *keyspace.View
	store      *keyspace.Store
	scope      keyrange.Scope
	checkLease func(id int64) *pb.Error

	startRevision int64
	// nestedSucceeded has the outcome of the compares of each nested transaction that will run, in order.
	nestedSucceeded []bool
	resultBytes     int
}

func (e *evaluation) evaluate(txn *pb.Txn) (*pb.TxnResult, *pb.Error) {
	e.startRevision = e.view.Revision
	succeeded := e.allHold(txn)
	e.evaluateCompares(branch(txn, succeeded))
	return e.run(txn, succeeded)
}

func branch(txn *pb.Txn, succeeded bool) []*pb.Op {
	if succeeded {
		return txn.GetSuccess()
	}
	return txn.GetFailure()
}

func (e *evaluation) allHold(txn *pb.Txn) bool {
	for _, compare := range txn.GetCompares() {
		if !e.holds(compare) {
			return false
		}
	}
	return true
}

// evaluateCompares evaluates the compares of all nested transactions before any op runs, as etcd does.
func (e *evaluation) evaluateCompares(ops []*pb.Op) {
	for _, op := range ops {
		if nested := op.GetTxn(); nested != nil {
			succeeded := e.allHold(nested)
			e.nestedSucceeded = append(e.nestedSucceeded, succeeded)
			e.evaluateCompares(branch(nested, succeeded))
		}
	}
}

func (e *evaluation) run(txn *pb.Txn, succeeded bool) (*pb.TxnResult, *pb.Error) {
	ops := branch(txn, succeeded)
	result := newResult(len(ops))
	result.Succeeded = succeeded
	for i, op := range ops {
		if err := e.runOp(op, result.Results[i]); err != nil {
			return nil, err
		}
		result.Results[i].Revision = e.view.Revision
	}
	return result, nil
}

// newResult takes one allocation for the usual transaction, which has one op.
func newResult(ops int) *pb.TxnResult {
	if ops == 1 {
		var all struct {
			txn  pb.TxnResult
			list [1]*pb.OpResult
			op   pb.OpResult
		}
		all.txn.Results, all.list[0] = all.list[:], &all.op
		return &all.txn
	}
	list, results := make([]*pb.OpResult, ops), make([]pb.OpResult, ops)
	for i := range list {
		list[i] = &results[i]
	}
	return &pb.TxnResult{Results: list}
}

func (e *evaluation) runOp(op *pb.Op, result *pb.OpResult) (err *pb.Error) {
	switch op := op.GetOp().(type) {
	case *pb.Op_Range:
		return e.readRange(op.Range, result)
	case *pb.Op_Lost:
		return e.readLost(op.Lost, result)
	case *pb.Op_QueueLength:
		result.Count = int64(e.view.QueueLen(e.scope.Key(op.QueueLength.GetKey())))
	case *pb.Op_Put:
		return e.put(op.Put, result)
	case *pb.Op_Delete:
		return e.delete(op.Delete, result)
	case *pb.Op_Add:
		return e.add(op.Add, result)
	case *pb.Op_Append:
		return e.append(op.Append, result)
	case *pb.Op_Push:
		result.Count = int64(e.store.Push(e.scope.Key(op.Push.GetKey()), op.Push.GetItem()))
	case *pb.Op_Pop:
		item, length := e.store.Pop(e.scope.Key(op.Pop.GetKey()))
		result.Item, result.Count = item, int64(length)
		return e.charge(len(item))
	case *pb.Op_Txn:
		succeeded := e.nestedSucceeded[0]
		e.nestedSucceeded = e.nestedSucceeded[1:]
		result.Txn, err = e.run(op.Txn, succeeded)
	}
	return err
}
