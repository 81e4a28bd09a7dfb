package fsm

import (
	"sync"

	"github.com/muster/muster/fsm/internal/checks"
	"github.com/muster/muster/fsm/internal/schema"
	pb "github.com/muster/muster/proto/muster/v1"
)

// This file has what a member asks before it proposes a call.

// Need is the cluster version that a call needs, and the field or value that needs it.
type Need = schema.Need

var encodings = sync.Pool{New: func() any { return new([]byte) }}

// NeedOf refuses a call that holds anything unknown to this build. In the log, that would stop every member.
func NeedOf(call *pb.Call) (Need, *pb.Error) {
	buffer, size := encodings.Get().(*[]byte), call.SizeVT()
	defer encodings.Put(buffer)
	if cap(*buffer) < size {
		*buffer = make([]byte, size)
	}
	data, need := (*buffer)[:size], Need{}
	_, err := call.MarshalToSizedBufferVT(data)
	if err == nil {
		need, err = schema.CheckCall(data)
	}
	if err != nil {
		return need, pb.Errorf(pb.Code_CODE_INVALID, "%v; if the client is newer than the members, upgrade them", err)
	}
	return need, nil
}

// Forecast stands in for the rules that Apply has only from version 2. It judges a valid write by the present state,
// so it misses those that are on their way. A batch should end once the work of its requests reaches EntryWork.
func (m *Machine) Forecast(req *pb.Request) (work int64, err *pb.Error) {
	if m.Version() > 1 {
		return 0, nil
	}
	if req.GetCompact() != nil {
		return compactionWork(m.History()), nil
	}
	if req.GetFence() != nil && checks.AnyOp(req.GetTxn(), addsData) {
		m.mu.Lock()
		share := m.state.roundShare(req.GetFence())
		m.mu.Unlock()
		if share.limit > 0 && share.size+int64(req.GetTxn().SizeVT()) > share.limit {
			return 0, share.exceeded()
		}
	}
	if req.GetTxn() == nil || brief(req.GetTxn()) {
		return 0, nil
	}
	m.mu.Lock()
	view := m.state.keys.Freeze()
	m.mu.Unlock()
	estimate, err := estimateWork(view, req, 1)
	return estimate.Total, err
}

func addsData(op *pb.Op) bool {
	return op.GetPut() != nil || op.GetAdd() != nil || op.GetAppend() != nil || op.GetPush() != nil
}
