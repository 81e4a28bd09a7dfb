// Package request classifies native requests and holds them to their limits.
// Clients use it, and members before they propose. The state machine has a frozen
// copy of its own, so a rule here may become stricter at any time, but not looser.
package request

import (
	"slices"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Kind says which path a request takes.
type Kind int

const (
	// Read is answered from a member's state, at once or after parking.
	Read Kind = iota
	// Write goes through the log under a session, to be applied once.
	Write
	// Renewal goes through the log without a session: a repeat does no harm.
	Renewal
)

// KindOf classifies req.
func KindOf(req *pb.Request) Kind {
	switch body := req.GetBody().(type) {
	case *pb.Request_Txn:
		if AnyOp(body.Txn, mutates) {
			return Write
		}
	case *pb.Request_Compact, *pb.Request_LeaseGrant, *pb.Request_LeaseRevoke, *pb.Request_Import,
		*pb.Request_RendezvousCommand, *pb.Request_JobCommand, *pb.Request_AuthCommand, *pb.Request_SetAlarm:
		return Write
	case *pb.Request_LeaseRenew:
		return Renewal
	}
	return Read
}

// Scans reports whether a read's result can have any number of items.
func Scans(req *pb.Request) bool {
	return req.GetListLeases() != nil || req.GetListWaits() != nil || AnyOp(req.GetTxn(), func(op *pb.Op) bool {
		return op.GetLost() != nil || (len(op.GetRange().GetEnd()) > 0 && !op.GetRange().GetCountOnly())
	})
}

func mutates(op *pb.Op) bool {
	return op.GetRange() == nil && op.GetQueueLength() == nil && op.GetLost() == nil
}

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
