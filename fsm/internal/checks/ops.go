// Package checks is the state machine's own, frozen copy of the rules for requests. Members check a request with
// api/request before they propose it, and those rules are free to change. These are part of what a log means:
// a change to which requests they refuse, or with which code, needs a new cluster version.
//
// So they rest on nothing that differs between Go versions or settings, such as net/url and the Unicode tables,
// nor on the generated lists of an enum's values, which grow.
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
