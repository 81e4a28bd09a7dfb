package txn

import (
	"bytes"
	"slices"

	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/fsm/internal/keyspace"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// One unit of work is about the cost of visiting one key in a scan. Steps on a single key are free unless its value is
// large, because the size of the request limits their number.
//
// Apply uses these costs, so changing one changes how old logs replay.
const (
	KeyWork  = 8
	seekWork = 128
	// bytesPerUnit is how many bytes can be compared or copied for one unit.
	bytesPerUnit = 256
)

// Estimate is an upper bound on a transaction's work. It counts both branches.
type Estimate struct {
	Total int64
	// Largest is the part of Total that the costliest step takes.
	Largest int64
	// RollbackWork is the cost of copying values and queues in order to grow them. That cost is normally amortised over
	// later writes, so it is charged only if the transaction is rolled back.
	RollbackWork int64
}

// Exceeds ignores the costliest step, so that a single range or delete of any size is always allowed.
func (e Estimate) Exceeds(limit int64) bool { return e.Total-e.Largest > limit }

// EstimateWork stops counting once the estimate exceeds limit.
func EstimateWork(view *keyspace.View, scope keyrange.Scope, txn *pb.Txn, limit int64) Estimate {
	e := estimator{view: view, scope: scope, limit: limit, whole: txn}
	e.txn(txn)
	return e.Estimate
}

type estimator struct {
	Estimate
	view  *keyspace.View
	scope keyrange.Scope
	limit int64
	// writes counts the steps so far that may have added a key or queue item, which a later step may then visit.
	writes int64
	// writtenBytes is the size of their values.
	writtenBytes int64
	// written has the sorted keys of all such steps in whole, the outermost transaction. It is built on first use.
	whole   *pb.Txn
	written [][]byte
}

// writesWithin is an upper bound on the steps so far that may have added a key to a range.
func (e *estimator) writesWithin(key, end []byte) int64 {
	if e.writes == 0 {
		return 0
	}
	if e.written == nil {
		checks.AnyOp(e.whole, func(op *pb.Op) bool {
			if key, adds := checks.AddedKey(op); adds {
				e.written = append(e.written, key)
			}
			return false
		})
		slices.SortFunc(e.written, bytes.Compare)
	}
	from, _ := slices.BinarySearchFunc(e.written, key, bytes.Compare)
	to := len(e.written)
	if string(end) != keyrange.ToEnd {
		to, _ = slices.BinarySearchFunc(e.written, end, bytes.Compare)
	}
	return min(e.writes, int64(max(to-from, 0)))
}

func (e *estimator) step(work int64) {
	e.Total += work
	e.Largest = max(e.Largest, work)
}

func (e *estimator) txn(txn *pb.Txn) {
	for _, compare := range txn.GetCompares() {
		if len(compare.GetEnd()) > 0 && !e.Exceeds(e.limit) {
			r := e.scope.Range(compare.GetKey(), compare.GetEnd())
			e.step(seekWork + int64(e.view.Count(r))*(visitWork(r)+int64(len(compare.GetValue()))/bytesPerUnit))
		}
	}
	e.ops(txn.GetSuccess())
	e.ops(txn.GetFailure())
}

func (e *estimator) ops(ops []*pb.Op) {
	for _, op := range ops {
		if e.Exceeds(e.limit) {
			return
		}
		switch op := op.GetOp().(type) {
		case *pb.Op_Range:
			e.step(e.rangeWork(op.Range))
		case *pb.Op_Lost:
			e.step(e.lostWork(op.Lost))
		case *pb.Op_Delete:
			e.step(e.deleteWork(op.Delete))
		case *pb.Op_Put:
			e.writes++
			e.writtenBytes += int64(len(op.Put.GetValue()))
		case *pb.Op_Add:
			e.writes++
			e.step(e.valueWork(op.Add.GetKey()) * KeyWork) // the value must be parsed
		case *pb.Op_Append:
			e.writes++
			e.writtenBytes += int64(len(op.Append.GetValue()))
			e.RollbackWork += e.valueWork(op.Append.GetKey())
		case *pb.Op_Push:
			e.writes++
			e.RollbackWork += e.queueWork(op.Push.GetKey())
		case *pb.Op_Txn:
			e.txn(op.Txn)
		}
	}
}

// visitWork is the cost of visiting one key of a range, which includes comparing it with the range's bounds.
func visitWork(r keyrange.Range) int64 { return 1 + int64(len(r.Start)+len(r.End))/bytesPerUnit }

func (e *estimator) valueWork(key []byte) int64 {
	if current := e.view.Get(e.scope.Key(key)); current != nil {
		return int64(len(current.Value())) / bytesPerUnit
	}
	return 0
}

// valuesWork is the cost of sorting a range by value. For a large range it uses the size of the whole store instead of
// reading the values.
func (e *estimator) valuesWork(r keyrange.Range, keys int64) (work int64) {
	work = e.writtenBytes / bytesPerUnit
	if keys*KeyWork > e.limit {
		return work + e.view.DataBytes()/bytesPerUnit
	}
	for version := range e.view.Ascend(r) {
		work += int64(len(version.Value())) / bytesPerUnit
	}
	return work
}

func (e *estimator) queueWork(name []byte) int64 {
	return int64(e.view.QueueLen(e.scope.Key(name))) / KeyWork
}

func (e *estimator) rangeWork(op *pb.RangeOp) (work int64) {
	if len(op.GetEnd()) == 0 && op.GetRevision() <= 0 {
		return 0
	}
	r := e.scope.Range(op.GetKey(), op.GetEnd())
	// A past revision is read by undoing all the changes since.
	var changes int64
	if revision := op.GetRevision(); revision > 0 && revision <= e.view.Revision {
		changes = int64(len(e.view.From(revision+1))) + e.writes
	}
	if r.Single {
		return changes * visitWork(r)
	}
	work = seekWork + changes*(visitWork(r)+KeyWork)
	if op.GetCountOnly() {
		return work
	}
	keys := int64(e.view.Count(r)) + e.writesWithin(op.GetKey(), op.GetEnd()) + changes
	returned := keys
	if op.GetLimit() > 0 {
		returned = min(keys, op.GetLimit())
	}
	filtered := op.GetMinModRevision()|op.GetMaxModRevision()|op.GetMinCreateRevision()|op.GetMaxCreateRevision() != 0
	switch {
	case op.GetSortBy() == pb.RangeOp_SORT_BY_VALUE:
		work += keys*KeyWork + e.valuesWork(r, keys)
	case op.GetSortBy() != pb.RangeOp_SORT_BY_KEY || op.GetDescending():
		work += keys * KeyWork
	case !filtered:
		keys = returned
	}
	return work + keys*visitWork(r) + returned*KeyWork
}

func (e *estimator) lostWork(op *pb.LostOp) int64 {
	if len(op.GetEnd()) == 0 {
		return 0
	}
	r := e.scope.Range(op.GetKey(), op.GetEnd())
	return seekWork + int64(e.view.CountLost(r))*(visitWork(r)+KeyWork)
}

func (e *estimator) deleteWork(op *pb.DeleteOp) int64 {
	if len(op.GetEnd()) == 0 {
		if op.GetQueues() {
			e.RollbackWork += e.queueWork(op.GetKey())
		}
		return 0
	}
	r := e.scope.Range(op.GetKey(), op.GetEnd())
	toDelete := int64(e.view.Count(r)) + e.writesWithin(op.GetKey(), op.GetEnd())
	if op.GetQueues() {
		toDelete += int64(e.view.CountQueues(r))
		e.RollbackWork += e.view.QueueItems() / KeyWork
	}
	return seekWork + toDelete*(visitWork(r)+KeyWork)
}
