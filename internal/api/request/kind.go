// Package request classifies native requests and validates them. Clients use it before they send a request, and
// members before they propose one.
package request

import (
	"github.com/muster/muster/fsm/checks"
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
		if checks.AnyOp(body.Txn, mutates) {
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
	return req.GetListLeases() != nil || req.GetListWaits() != nil || checks.AnyOp(req.GetTxn(), func(op *pb.Op) bool {
		return op.GetLost() != nil || (len(op.GetRange().GetEnd()) > 0 && !op.GetRange().GetCountOnly())
	})
}

func mutates(op *pb.Op) bool {
	return op.GetRange() == nil && op.GetQueueLength() == nil && op.GetLost() == nil
}

// ConcernsAlarms reports whether a request is needed to see or clear an alarm,
// so that even a member whose state is corrupt must accept it.
func ConcernsAlarms(req *pb.Request) bool {
	return req.GetGetStatus() != nil || req.GetSetAlarm() != nil || req.GetLogin() != nil
}
