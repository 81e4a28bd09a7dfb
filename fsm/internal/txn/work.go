package txn

import (
	"bytes"
	"slices"

	"github.com/muster/muster/fsm/internal/keyspace"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Work is counted in units of about what it takes to look at one key in a scan. Steps on a single key count for
// nothing unless it is large: there are only as many as the request is long.
//
// Apply enforces these, so changing one changes what an old log means.
const (
	// KeyWork is for a key that is returned, deleted or sorted.
	KeyWork = 8
	// seekWork is for finding and counting a range.
	seekWork = 128
	// bytesPerUnit is for comparing or copying.
	bytesPerUnit = 256
)

// Estimate is the most work that a transaction can take. Both branches count.
type Estimate struct {
	Total int64
	// Largest is the part of Total that the costliest step takes.
	Largest int64
	// IfUndone is for the values and queues that the transaction may have to copy to make them longer. That is spread
	// over many later writes, unless it is rolled back.
	IfUndone int64
}

// Exceeds leaves out the costliest step, so that one range or delete of any size is always allowed.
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
	// writes counts the steps so far that may have added a key or an item, which a later step may meet.
	writes int64
	// writtenBytes is the size of their values.
	writtenBytes int64
	// written has the key of each such step of the whole transaction, sorted. It is made when first needed.
	whole   *pb.Txn
	written [][]byte
}

// writesWithin bounds the steps so far that may have added to a range.
func (e *estimator) writesWithin(key, end []byte) int64 {
	if e.writes == 0 {
		return 0
	}
	if e.written == nil {
		e.written = appendWritten(nil, e.whole)
		slices.SortFunc(e.written, bytes.Compare)
	}
	from, _ := slices.BinarySearchFunc(e.written, key, bytes.Compare)
	to := len(e.written)
	if string(end) != keyrange.ToEnd {
		to, _ = slices.BinarySearchFunc(e.written, end, bytes.Compare)
	}
	return min(e.writes, int64(max(to-from, 0)))
}

func appendWritten(keys [][]byte, txn *pb.Txn) [][]byte {
	for _, op := range slices.Concat(txn.GetSuccess(), txn.GetFailure()) {
		switch op := op.GetOp().(type) {
		case *pb.Op_Put:
			keys = append(keys, op.Put.GetKey())
		case *pb.Op_Add:
			keys = append(keys, op.Add.GetKey())
		case *pb.Op_Append:
			keys = append(keys, op.Append.GetKey())
		case *pb.Op_Push:
			keys = append(keys, op.Push.GetKey())
		case *pb.Op_Txn:
			keys = appendWritten(keys, op.Txn)
		}
	}
	return keys
}

func (e *estimator) step(work int64) {
	e.Total, e.Largest = e.Total+work, max(e.Largest, work)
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
			e.step(e.valueWork(op.Add.GetKey()) * KeyWork) // it is parsed
		case *pb.Op_Append:
			e.writes++
			e.writtenBytes += int64(len(op.Append.GetValue()))
			e.IfUndone += e.valueWork(op.Append.GetKey())
		case *pb.Op_Push:
			e.writes++
			e.IfUndone += e.queueWork(op.Push.GetKey())
		case *pb.Op_Txn:
			e.txn(op.Txn)
		}
	}
}

// visitWork is for each key of a range, which is compared with the range's bounds.
func visitWork(r keyrange.Range) int64 { return 1 + int64(len(r.Start)+len(r.End))/bytesPerUnit }

func (e *estimator) valueWork(key []byte) int64 {
	if current := e.view.Get(e.scope.Key(key)); current != nil {
		return int64(len(current.Value())) / bytesPerUnit
	}
	return 0
}

// valuesWork is for sorting a range by its values. It looks at them only if there are few.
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
			e.IfUndone += e.queueWork(op.GetKey())
		}
		return 0
	}
	r := e.scope.Range(op.GetKey(), op.GetEnd())
	doomed := int64(e.view.Count(r)) + e.writesWithin(op.GetKey(), op.GetEnd())
	if op.GetQueues() {
		doomed += int64(e.view.CountQueues(r))
		e.IfUndone += e.view.QueueItems() / KeyWork
	}
	return seekWork + doomed*(visitWork(r)+KeyWork)
}
