package fsm_test

import (
	"pgregory.net/rapid"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// generator draws from small sets, so that requests meet each other's keys.
type generator struct {
	t        *rapid.T
	revision int64
}

func pick[T any](g generator, choices ...T) T { return rapid.SampledFrom(choices).Draw(g.t, "choice") }

func (g generator) number(low, high int64) int64 {
	return rapid.Int64Range(low, high).Draw(g.t, "number")
}
func (g generator) sometimes() bool { return pick(g, false, false, false, true) }
func (g generator) key() []byte     { return []byte(pick(g, "a", "b", "c", "p/a", "p0", "p1/a", "\xff")) }
func (g generator) end() []byte     { return []byte(pick(g, "", "", "\x00", "c", "p0", "a")) }
func (g generator) value() []byte   { return []byte(pick(g, "", "1", "7", "x")) }
func (g generator) lease() int64    { return pick[int64](g, 1, 2, -3) }

// recent is now and then a revision near the present one, and otherwise zero.
func (g generator) recent() int64 {
	if g.sometimes() {
		return g.number(max(g.revision-8, 1), g.revision+1)
	}
	return 0
}

func (g generator) request() *pb.Request {
	switch g.number(0, 15) {
	case 8, 9:
		return ops.Grant(&pb.LeaseGrant{Id: g.lease(), TtlMs: g.number(500, 3000)})
	case 10:
		return ops.Renew(g.lease())
	case 11:
		return ops.Revoke(g.lease())
	case 12:
		return &pb.Request{Body: &pb.Request_Compact{Compact: &pb.Compact{Revision: max(g.recent(), 1)}}}
	}
	req := ops.Txn(g.txn(2))
	req.Prefix = []byte(pick(g, "", "", "p", "p1"))
	return req
}

func (g generator) txn(depth int) *pb.Txn {
	txn := &pb.Txn{}
	for g.sometimes() {
		txn.Compares = append(txn.Compares, g.compare())
		txn.Failure = append(txn.Failure, g.op(depth))
	}
	for range g.number(1, 4) {
		txn.Success = append(txn.Success, g.op(depth))
	}
	return txn
}

func (g generator) compare() *pb.Compare {
	c := &pb.Compare{Key: g.key(), End: g.end(), Relation: pb.Compare_Relation(g.number(0, 3))}
	switch g.number(0, 5) {
	case 0:
		c.Target = &pb.Compare_Value{Value: g.value()}
	case 1:
		c.Target = &pb.Compare_Version{Version: g.number(0, 3)}
	case 2:
		c.Target = &pb.Compare_CreateRevision{CreateRevision: g.recent()}
	case 3:
		c.Target = &pb.Compare_ModRevision{ModRevision: g.recent()}
	case 4:
		c.Target = &pb.Compare_Lease{Lease: g.number(0, 2)}
	default:
		c.Target, c.End = &pb.Compare_Present{Present: g.sometimes()}, nil
	}
	return c
}

func (g generator) op(depth int) *pb.Op {
	switch pick(g, "put", "range", "append", "put", "add", "range", "delete", "push", "pop", "length", "txn") {
	case "put":
		put := &pb.PutOp{Key: g.key(), Value: g.value(), ReturnPrevious: g.sometimes()}
		if g.sometimes() {
			put.Lease, put.KeepValue, put.KeepLease = g.lease(), g.sometimes(), g.sometimes()
		}
		return &pb.Op{Op: &pb.Op_Put{Put: put}}
	case "append":
		return ops.Append(g.key(), g.value())
	case "add":
		return ops.Add(g.key(), g.number(-5, 5), pb.AddOp_ENCODING_DECIMAL)
	case "delete":
		return &pb.Op{Op: &pb.Op_Delete{Delete: &pb.DeleteOp{Key: g.key(), End: g.end(), ReturnPrevious: g.sometimes(), Queues: g.sometimes()}}}
	case "push":
		return ops.Push(g.key(), g.value())
	case "pop":
		return ops.Pop(g.key())
	case "length":
		return ops.QueueLength(g.key())
	case "txn":
		if depth > 0 {
			return ops.Nested(g.txn(depth - 1))
		}
	}
	return ops.Range(&pb.RangeOp{
		Key: g.key(), End: g.end(), Limit: g.number(0, 3), Revision: g.recent(), KeysOnly: g.sometimes(), CountOnly: g.sometimes(),
		SortBy: pb.RangeOp_SortBy(g.number(0, 4)), Descending: g.sometimes(), MinModRevision: g.recent(), MaxCreateRevision: g.recent(),
	})
}
