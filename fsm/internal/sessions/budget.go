package sessions

import (
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/fsm/internal/canon"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Apply enforces these limits, so changing one changes how old logs replay.
const (
	sessionBudgetBytes = 64 << 20
	tableBudgetBytes   = 256 << 20
	// A session may keep this much even when others have filled the table, so that unacknowledged results in other
	// sessions cannot block small writes.
	allowanceBytes = 1 << 10
	// A scan's result above this size is returned once and not kept for retries.
	largeScanBytes = 1 << 20
)

func (t *Table) overBudget(s *session, req *pb.Request) bool {
	if t.bytes >= tableBudgetBytes {
		return s.bytes >= allowanceBytes || checks.AnyOp(req.GetTxn(), returnsData)
	}
	return s.bytes >= sessionBudgetBytes
}

func returnsData(op *pb.Op) bool {
	return op.GetRange() != nil || op.GetLost() != nil || op.GetPop() != nil || op.GetPut().GetReturnPrevious() ||
		op.GetDelete().GetReturnPrevious()
}

func scans(op *pb.Op) bool {
	return len(op.GetRange().GetEnd()) > 0 || op.GetLost() != nil ||
		(len(op.GetDelete().GetEnd()) > 0 && op.GetDelete().GetReturnPrevious())
}

// unrepeatable reports whether an op has a result that no later read could recover.
func unrepeatable(op *pb.Op) bool { return op.GetAdd() != nil || op.GetPop() != nil }

// resultForRetry returns the result to keep for a retry of req.
func resultForRetry(req *pb.Request, reply *pb.Reply) result {
	// An error's text is charged as ProseBytes, so it must not be longer.
	if text := reply.GetError().GetMessage(); len(text) > canon.ProseBytes {
		reply = proto.CloneOf(reply)
		reply.Error.Message = strings.ToValidUTF8(text[:canon.ProseBytes], "") + "..."
	}
	r := measure(reply)
	if r.bytes > largeScanBytes && checks.AnyOp(req.GetTxn(), scans) && !checks.AnyOp(req.GetTxn(), unrepeatable) {
		return measure(errorReply(pb.Code_CODE_RESULT_LOST,
			"the transaction ran at revision %d, but its reply was lost and was too large to keep",
			reply.GetResponse().GetRevision()))
	}
	return r
}

func measure(reply *pb.Reply) result {
	const overhead = 256
	if reply.GetResponse().GetTxn() != nil { // a txn result has no prose, and is too common to measure by reflection
		return result{reply, overhead + reply.SizeVT()}
	}
	return result{reply, overhead + canon.Size(reply)}
}
