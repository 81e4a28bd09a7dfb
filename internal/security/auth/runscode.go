package auth

import (
	"slices"
	"strings"

	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// jobKeys begins the keys of jobs' rounds, whose ranks unpickle what they read.
const jobKeys = "muster/jobs/"

// CanRunCode reports whether a request is a way to run code through an agent. Turning
// access control on is one, since the caller could make itself root.
func CanRunCode(req *pb.Request) bool {
	switch body := req.GetBody().(type) {
	case *pb.Request_JobCommand:
		return true
	case *pb.Request_AuthCommand:
		return body.AuthCommand.GetAction() == pb.AuthCommand_ACTION_ENABLE
	case *pb.Request_RendezvousCommand:
		// A run's id is one more segment of its keys.
		scope := keyrange.ScopeOf(req.GetPrefix())
		return strings.HasPrefix(scope.Key([]byte(body.RendezvousCommand.GetJoin().GetId()+"/")), jobKeys)
	case *pb.Request_Txn:
		return setsJobKey(req.GetPrefix(), body.Txn)
	}
	return false
}

func setsJobKey(prefix []byte, txn *pb.Txn) bool {
	sets := func(op *pb.Op) bool {
		switch op := op.GetOp().(type) {
		case *pb.Op_Put:
			return isJobKey(prefix, op.Put.GetKey())
		case *pb.Op_Append:
			return isJobKey(prefix, op.Append.GetKey())
		case *pb.Op_Add:
			return isJobKey(prefix, op.Add.GetKey())
		case *pb.Op_Push:
			return isJobKey(prefix, op.Push.GetKey())
		case *pb.Op_Txn:
			return setsJobKey(prefix, op.Txn)
		}
		return false
	}
	return slices.ContainsFunc(txn.GetSuccess(), sets) || slices.ContainsFunc(txn.GetFailure(), sets)
}

// isJobKey is on every write's path, so it joins only the first bytes, on the stack.
func isJobKey(prefix, key []byte) bool {
	const n = len(jobKeys)
	stored := append(make([]byte, 0, 2*n+1), prefix[:min(len(prefix), n)]...)
	if len(prefix) > 0 {
		stored = append(stored, '/')
	}
	stored = append(stored, key[:min(len(key), n)]...)
	return len(stored) >= n && string(stored[:n]) == jobKeys
}
