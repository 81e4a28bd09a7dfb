package server

import (
	"cmp"
	"context"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

// checkCall returns why a call must not enter the log, or else the work that it is expected to take there.
func (s *Server) checkCall(ctx context.Context, call *pb.Call) (work int64, err *pb.Error) {
	req := call.GetRequest()
	// The request of a call that opens a session gives only a credential.
	if req != nil && (call.GetKind() == pb.Call_KIND_REQUEST || req.GetBody() != nil) {
		if err := request.Validate(req); err != nil {
			return 0, err
		}
	}
	if err := cmp.Or(s.checkKnown(call), s.vetoEnabling(req)); err != nil {
		return 0, err
	}
	if work, err = s.machine.Forecast(req); err != nil {
		// The refusal tells of the keys. One who may not use them gets Apply's answer, which costs no work.
		guard := s.machine.Guard(s.principal(ctx, cmp.Or(req.GetCredential(), call.GetCredential())), req)
		if guard.Check() != nil {
			return 0, nil
		}
	}
	return work, err
}

// checkKnown refuses a call that this member, or any other, would not understand.
func (s *Server) checkKnown(call *pb.Call) *pb.Error {
	need, err := fsm.NeedOf(call)
	if err != nil {
		return err
	}
	return s.requireVersion(need.Version, need.Feature)
}

// refuse answers a call without proposing it. If the call has a sequence number, a no-op takes that, since the
// session's later writes would otherwise wait for it.
func (s *Server) refuse(call *pb.Call, refusal *pb.Error, reply func(*pb.Reply)) (noOp *pb.Call, _ func(*pb.Reply)) {
	resent := refusal.GetCode() == pb.Code_CODE_RETRY || refusal.GetCode() == pb.Code_CODE_BUSY
	if call.GetSequence() == 0 || call.GetSession() == nil || resent {
		go reply(&pb.Reply{Error: s.metrics.calls.Failed(refusal)})
		return nil, nil
	}
	session := &pb.Token{Incarnation: call.GetSession().GetIncarnation(), Serial: call.GetSession().GetSerial()}
	noOp = &pb.Call{Session: session, Sequence: call.GetSequence(), Acknowledged: call.GetAcknowledged()}
	return noOp, func(outcome *pb.Reply) {
		// Any other outcome is that of an earlier attempt, or says that the number was not taken.
		if outcome.GetError() == nil && outcome.GetResponse() == nil {
			outcome = &pb.Reply{Error: s.metrics.calls.Failed(refusal)}
		}
		reply(outcome)
	}
}
