package sessions

import (
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm/internal/canon"
	"github.com/muster/muster/fsm/internal/checks"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Apply enforces these, so changing one changes what an old log means.
const (
	sessionBudgetBytes = 64 << 20
	tableBudgetBytes   = 256 << 20
	// A session may keep this much even when others have filled the table, so
	// that results nobody collects cannot stop plain writes.
	allowanceBytes = 1 << 10
	// A scan's result above this size is answered once and not kept.
	largeScanBytes = 1 << 20
)

func (t *Table) overBudget(s *session, req *pb.Request) bool {
	if t.bytes >= tableBudgetBytes {
		return s.bytes >= allowanceBytes || checks.AnyOp(req.GetTxn(), returnsData)
	}
	return s.bytes >= sessionBudgetBytes
}

func returnsData(op *pb.Op) bool {
	return op.GetRange() != nil || op.GetLost() != nil || op.GetPop() != nil || op.GetPut().GetReturnPrevious() || op.GetDelete().GetReturnPrevious()
}

func scans(op *pb.Op) bool {
	return len(op.GetRange().GetEnd()) > 0 || op.GetLost() != nil || (len(op.GetDelete().GetEnd()) > 0 && op.GetDelete().GetReturnPrevious())
}

// unrepeatable ops have results that no later read could recover.
func unrepeatable(op *pb.Op) bool { return op.GetAdd() != nil || op.GetPop() != nil }

// keepable is what a retry of req will be told.
func keepable(req *pb.Request, reply *pb.Reply) result {
	if words := reply.GetError().GetMessage(); len(words) > canon.ProseBytes { // it must not outgrow what it counts for
		reply = proto.CloneOf(reply)
		reply.Error.Message = strings.ToValidUTF8(words[:canon.ProseBytes], "") + "..."
	}
	r := measure(reply)
	if r.bytes > largeScanBytes && checks.AnyOp(req.GetTxn(), scans) && !checks.AnyOp(req.GetTxn(), unrepeatable) {
		return measure(refusal(pb.Code_CODE_RESULT_LOST,
			"the transaction ran at revision %d, but its reply was lost and was too large to keep", reply.GetResponse().GetRevision()))
	}
	return r
}

func measure(reply *pb.Reply) result {
	const overhead = 256
	if reply.GetResponse().GetTxn() != nil { // it has no prose, and no time for reflection
		return result{reply, overhead + reply.SizeVT()}
	}
	return result{reply, overhead + canon.Size(reply)}
}
