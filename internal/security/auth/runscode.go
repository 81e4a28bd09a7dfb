package auth

import (
	"strings"

	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// jobKeys is the prefix of the keys of jobs' rounds. Ranks unpickle what they read there.
const jobKeys = "muster/jobs/"

// CanRunCode reports whether a request could be used to run code on an agent's node. That includes enabling access
// control, since the caller could make itself root.
func CanRunCode(req *pb.Request) bool {
	switch body := req.GetBody().(type) {
	case *pb.Request_JobCommand:
		return true
	case *pb.Request_AuthCommand:
		return body.AuthCommand.GetAction() == pb.AuthCommand_ACTION_ENABLE
	case *pb.Request_RendezvousCommand:
		// A run's keys are under the prefix followed by the run's id.
		scope := keyrange.ScopeOf(req.GetPrefix())
		return strings.HasPrefix(scope.Key([]byte(body.RendezvousCommand.GetJoin().GetId()+"/")), jobKeys)
	case *pb.Request_Txn:
		return checks.AnyOp(body.Txn, func(op *pb.Op) bool {
			key, adds := checks.AddedKey(op)
			return adds && isJobKey(req.GetPrefix(), key)
		})
	}
	return false
}

// isJobKey runs for every write, so it joins only the first bytes of prefix and key, without allocating.
func isJobKey(prefix, key []byte) bool {
	const n = len(jobKeys)
	stored := append(make([]byte, 0, 2*n+1), prefix[:min(len(prefix), n)]...)
	if len(prefix) > 0 {
		stored = append(stored, '/')
	}
	stored = append(stored, key[:min(len(key), n)]...)
	return len(stored) >= n && string(stored[:n]) == jobKeys
}
