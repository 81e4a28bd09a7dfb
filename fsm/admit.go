package fsm

import (
	"sync"

	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/fsm/internal/schema"
	pb "github.com/muster/muster/proto/muster/v1"
)

// This file has the checks that a member runs before it proposes a call.

// Need is the minimum cluster version of a call, and the field or enum value that requires it.
type Need = schema.Need

var encodings = sync.Pool{New: func() any { return new([]byte) }}

// NeedOf returns the cluster version that a call requires. It rejects a call with a field or enum value that this build
// does not know, because every member would stop at such a log entry.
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

// Forecast checks a valid write, before it is proposed, against the rules that Apply enforces only from version 2. It
// sees the current state, not writes that are still in flight. The caller should end a batch once the work of its
// requests reaches EntryWork.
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
	if req.GetTxn() == nil || isSmallTxn(req.GetTxn()) {
		return 0, nil
	}
	m.mu.Lock()
	view := m.state.keys.Freeze()
	m.mu.Unlock()
	estimate, err := estimateWork(view, req, 1)
	return estimate.Total, err
}

func addsData(op *pb.Op) bool {
	_, adds := checks.AddedKey(op)
	return adds
}
