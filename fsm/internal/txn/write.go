package txn

import (
	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/fsm/internal/keyspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (e *evaluation) put(op *pb.PutOp, result *pb.OpResult) *pb.Error {
	key := e.scope.Key(op.GetKey())
	lease := op.GetLease()
	// A missing lease is reported before a missing key, as etcd's clients expect.
	if lease != 0 && !op.GetKeepLease() {
		if err := e.checkLease(lease); err != nil {
			return err
		}
	}
	if op.GetKeepValue() || op.GetKeepLease() {
		current := e.view.Get(key)
		if current == nil {
			return pb.Errorf(pb.Code_CODE_KEY_NOT_FOUND,
				"key %.100q does not exist, so it has no value or lease to keep", op.GetKey())
		}
		if op.GetKeepLease() {
			lease = current.Lease()
		}
	}
	var previous *keyspace.Version
	if op.GetKeepValue() {
		previous = e.store.Touch(key, lease)
	} else {
		previous = e.store.Put(key, op.GetValue(), lease)
	}
	if previous != nil && op.GetReturnPrevious() {
		return e.addToResult(result, false, previous)
	}
	return nil
}

func (e *evaluation) delete(op *pb.DeleteOp, result *pb.OpResult) *pb.Error {
	r := e.scope.Range(op.GetKey(), op.GetEnd())
	deleted := e.store.Delete(r)
	result.Count = int64(len(deleted))
	if op.GetQueues() {
		e.store.DeleteQueues(r)
	}
	if op.GetReturnPrevious() {
		return e.addToResult(result, false, deleted...)
	}
	return nil
}

func (e *evaluation) append(op *pb.AppendOp, result *pb.OpResult) *pb.Error {
	key := e.scope.Key(op.GetKey())
	length := len(op.GetValue())
	if current := e.view.Get(key); current != nil {
		length += len(current.Value())
	}
	if length > checks.MaxAppendedBytes {
		return pb.Errorf(pb.Code_CODE_TOO_LARGE,
			"the append would make the value of %.100q %d bytes, over the limit of %d",
			op.GetKey(), length, checks.MaxAppendedBytes)
	}
	e.store.Append(key, op.GetValue())
	result.Count = int64(length)
	return nil
}
