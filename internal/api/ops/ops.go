// Package ops builds the transactions that the store's named operations stand
// for, so that the client and every front end mean the same by them. Builders
// keep the slices they are given, and return messages that the caller may adjust.
package ops

import (
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Below returns the key and end that select what lies below path: "a" selects
// "a/b", and neither "a" nor "ab". The empty path selects the request's whole prefix.
func Below(path []byte) (key, end []byte) {
	key = []byte(keyrange.ScopeOf(path))
	return key, keyrange.End(key)
}

// Range wraps a read that has options.
func Range(read *pb.RangeOp) *pb.Op { return &pb.Op{Op: &pb.Op_Range{Range: read}} }

// Get reads one key; see Found.
func Get(key []byte) *pb.Op { return Range(&pb.RangeOp{Key: key}) }

// Stat is Get without the value.
func Stat(key []byte) *pb.Op { return Range(&pb.RangeOp{Key: key, KeysOnly: true}) }

// Count counts the keys below the request's prefix.
func Count() *pb.Op {
	return Range(&pb.RangeOp{End: []byte(keyrange.ToEnd), CountOnly: true})
}

// Put writes a key, under a lease unless that is zero.
func Put(key, value []byte, lease int64) *pb.Op {
	return &pb.Op{Op: &pb.Op_Put{Put: &pb.PutOp{Key: key, Value: value, Lease: lease}}}
}

// Delete removes one key.
func Delete(key []byte) *pb.Op {
	return &pb.Op{Op: &pb.Op_Delete{Delete: &pb.DeleteOp{Key: key}}}
}

// DeleteBelow removes the keys and queues that Below selects.
func DeleteBelow(path []byte) *pb.Op {
	key, end := Below(path)
	return &pb.Op{Op: &pb.Op_Delete{Delete: &pb.DeleteOp{Key: key, End: end, Queues: true}}}
}

// LostBelow reads the lost keys that Below selects.
func LostBelow(path []byte) *pb.Op {
	key, end := Below(path)
	return &pb.Op{Op: &pb.Op_Lost{Lost: &pb.LostOp{Key: key, End: end}}}
}

// Add adds to a counter.
func Add(key []byte, delta int64, encoding pb.AddOp_Encoding) *pb.Op {
	return &pb.Op{Op: &pb.Op_Add{Add: &pb.AddOp{Key: key, Delta: delta, Encoding: encoding}}}
}

// Append extends a value.
func Append(key, value []byte) *pb.Op {
	return &pb.Op{Op: &pb.Op_Append{Append: &pb.AppendOp{Key: key, Value: value}}}
}

// Push adds an item to a queue.
func Push(key, item []byte) *pb.Op {
	return &pb.Op{Op: &pb.Op_Push{Push: &pb.PushOp{Key: key, Item: item}}}
}

// Pop takes a queue's oldest item.
func Pop(key []byte) *pb.Op { return &pb.Op{Op: &pb.Op_Pop{Pop: &pb.PopOp{Key: key}}} }

// QueueLength counts a queue's items.
func QueueLength(key []byte) *pb.Op {
	return &pb.Op{Op: &pb.Op_QueueLength{QueueLength: &pb.QueueLengthOp{Key: key}}}
}

// Nested makes a transaction a step of another.
func Nested(txn *pb.Txn) *pb.Op { return &pb.Op{Op: &pb.Op_Txn{Txn: txn}} }

// ValueIs holds if the key exists and has that value.
func ValueIs(key, value []byte) *pb.Compare {
	return &pb.Compare{Key: key, Target: &pb.Compare_Value{Value: value}}
}

// Absent holds if there is no such key, whether or not there is such a queue.
func Absent(key []byte) *pb.Compare {
	return &pb.Compare{Key: key, Target: &pb.Compare_Version{}}
}
