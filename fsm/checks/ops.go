// Package checks holds the rules for requests. Apply enforces them, and clients and members apply the same rules
// earlier, through internal/api/request. It imports no other part of the state machine, and is not a public API.
//
// The rules are frozen, because they are part of what a log means: changing which requests they refuse, or with which
// code, needs a new cluster version. For that reason they use nothing that differs between Go versions or settings,
// such as net/url and the Unicode tables, nor the generated lists of an enum's values, which grow.
package checks

import (
	"slices"

	pb "github.com/muster/muster/proto/muster/v1"
)

// AnyOp reports whether match holds for an op in either branch, at any depth.
// Nested transactions are searched, not matched.
func AnyOp(txn *pb.Txn, match func(*pb.Op) bool) bool {
	search := func(op *pb.Op) bool {
		if nested := op.GetTxn(); nested != nil {
			return AnyOp(nested, match)
		}
		return match(op)
	}
	return slices.ContainsFunc(txn.GetSuccess(), search) || slices.ContainsFunc(txn.GetFailure(), search)
}

// AddedKey returns the key or queue to which an op adds data, if it is one that does.
func AddedKey(op *pb.Op) (key []byte, adds bool) {
	switch op := op.GetOp().(type) {
	case *pb.Op_Put:
		return op.Put.GetKey(), true
	case *pb.Op_Add:
		return op.Add.GetKey(), true
	case *pb.Op_Append:
		return op.Append.GetKey(), true
	case *pb.Op_Push:
		return op.Push.GetKey(), true
	}
	return nil, false
}
