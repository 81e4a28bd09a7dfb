package txn

import (
	"bytes"
	"cmp"
	"slices"

	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/fsm/internal/keyspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

// keyOverheadBytes is what a key in a result costs beyond its name and value.
const keyOverheadBytes = 64

func (e *evaluation) readRange(op *pb.RangeOp, result *pb.OpResult) *pb.Error {
	revision := op.GetRevision()
	switch {
	case revision <= 0:
		revision = e.view.Revision
	case revision > e.startRevision:
		return keyspace.FutureError(revision, e.startRevision)
	case revision < e.view.Compacted:
		return e.view.CompactedError(revision)
	}
	versions, count := e.view.At(e.scope.Range(op.GetKey(), op.GetEnd()), revision)
	result.Count = int64(count)
	if op.GetCountOnly() {
		return nil
	}

	inOrder := op.GetSortBy() == pb.RangeOp_SORT_BY_KEY && !op.GetDescending()
	overLimit := func(n int) bool { return op.GetLimit() > 0 && int64(n) > op.GetLimit() }
	var chosen []*keyspace.Version
	for version := range versions {
		if passesFilters(version, op) {
			chosen = append(chosen, version)
		}
		if inOrder && overLimit(len(chosen)) {
			break
		}
	}
	if !inOrder {
		slices.SortStableFunc(chosen, func(a, b *keyspace.Version) int {
			if op.GetDescending() {
				a, b = b, a
			}
			return sortOrder(a, b, op.GetSortBy())
		})
	}
	if overLimit(len(chosen)) {
		chosen = chosen[:op.GetLimit()]
		result.More = true
	}
	return e.addToResult(result, op.GetKeysOnly(), chosen...)
}

func (e *evaluation) readLost(op *pb.LostOp, result *pb.OpResult) *pb.Error {
	for lost := range e.view.LostIn(e.scope.Range(op.GetKey(), op.GetEnd())) {
		kv := lost.Last.KeyValue(e.scope)
		if err := e.charge(keyOverheadBytes + len(kv.GetKey()) + len(kv.GetValue())); err != nil {
			return err
		}
		result.Lost = append(result.Lost, &pb.LostKey{Kv: kv, Revision: lost.Revision, UnixMs: lost.UnixMillis})
	}
	return nil
}

func passesFilters(version *keyspace.Version, op *pb.RangeOp) bool {
	within := func(n, low, high int64) bool { return n >= low && (high == 0 || n <= high) }
	return within(version.ModRevision, op.GetMinModRevision(), op.GetMaxModRevision()) &&
		within(version.CreateRevision, op.GetMinCreateRevision(), op.GetMaxCreateRevision())
}

func sortOrder(a, b *keyspace.Version, by pb.RangeOp_SortBy) int {
	switch by {
	case pb.RangeOp_SORT_BY_VERSION:
		return cmp.Compare(a.Number, b.Number)
	case pb.RangeOp_SORT_BY_CREATE_REVISION:
		return cmp.Compare(a.CreateRevision, b.CreateRevision)
	case pb.RangeOp_SORT_BY_MOD_REVISION:
		return cmp.Compare(a.ModRevision, b.ModRevision)
	case pb.RangeOp_SORT_BY_VALUE:
		return bytes.Compare(a.Value(), b.Value())
	default:
		return cmp.Compare(a.Key(), b.Key())
	}
}

// addToResult appends versions to a result, within the limit on its size.
func (e *evaluation) addToResult(result *pb.OpResult, keysOnly bool, versions ...*keyspace.Version) *pb.Error {
	result.Kvs = slices.Grow(result.Kvs, len(versions))
	for _, version := range versions {
		kv := version.KeyValue(e.scope)
		if keysOnly {
			kv.Value = nil
		}
		if err := e.charge(keyOverheadBytes + len(kv.GetKey()) + len(kv.GetValue())); err != nil {
			return err
		}
		result.Kvs = append(result.Kvs, kv)
	}
	return nil
}

func (e *evaluation) charge(size int) *pb.Error {
	if e.resultBytes += size; e.resultBytes > checks.MaxResultBytes {
		return checks.ResultTooLarge()
	}
	return nil
}
