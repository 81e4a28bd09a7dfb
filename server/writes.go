package server

import (
	"cmp"
	"context"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Start begins a write. Writes are applied in the order they were started. The caller must call wait, once.
func (s *Server) Start(ctx context.Context, req *pb.Request) (wait func() (*pb.Response, error)) {
	if err := request.ValidateWrite(req); err != nil {
		return backend.Failed(s.metrics.calls.Failed(err))
	}
	if err := s.health.refuseIfCorrupt(req); err != nil {
		return backend.Failed(err)
	}
	if err := s.limiter.admitWrite(req); err != nil {
		return backend.Failed(s.metrics.calls.Failed(err))
	}
	return s.writer.Start(ctx, s.holdLimit(), req)
}

// Relay proposes a call for a client that owns its session, after those relayed
// before it. It does not block, and reply, which is called once, must not either.
func (s *Server) Relay(ctx context.Context, call *pb.Call, reply func(*pb.Reply)) {
	if err := s.limiter.admitWrite(call.GetRequest()); err != nil {
		s.Refuse(ctx, call, err, reply)
	} else {
		s.relayAdmitted(ctx, call, reply)
	}
}

// relayAdmitted sheds no load. The member's own session uses it, since those writes hold memory until they are applied.
func (s *Server) relayAdmitted(ctx context.Context, call *pb.Call, reply func(*pb.Reply)) {
	if err := s.health.refuseIfCorrupt(call.GetRequest()); err != nil {
		go reply(session.Retry(false, err.GetMessage()))
		return
	}
	work, err := s.checkCall(ctx, call)
	if err != nil {
		s.Refuse(ctx, call, err, reply)
		return
	}
	// A job must not slip in ahead of the publication of a member that has just started.
	if s.config.GuardsJobs && call.GetRequest().GetJobCommand() != nil && !s.machine.AuthEnabled() {
		s.proposals.add(ctx, s.directory.publication(), 0, func(*pb.Reply) {})
	}
	s.proposals.add(ctx, s.access.command(ctx, call), work, reply)
}

// checkCall returns why a call must not enter the log, or else the work that it is expected to take there.
func (s *Server) checkCall(ctx context.Context, call *pb.Call) (work int64, err *pb.Error) {
	req := call.GetRequest()
	// The request of a call that opens a session gives only a credential.
	if req != nil && (call.GetKind() == pb.Call_KIND_REQUEST || req.GetBody() != nil) {
		if err := request.Validate(req); err != nil {
			return 0, err
		}
	}
	if err := cmp.Or(s.directory.checkKnown(call), s.access.checkEnabling(req)); err != nil {
		return 0, err
	}
	if work, err = s.machine.Forecast(req); err != nil {
		// The refusal tells of the keys. A caller who may not use them gets Apply's answer, which costs no work.
		guard := s.access.guard(ctx, cmp.Or(req.GetCredential(), call.GetCredential()), req)
		if guard.Check() != nil {
			return 0, nil
		}
	}
	return work, err
}

// Refuse is Relay for a call that is answered with err and not proposed. If the call has a sequence number and will
// not be sent again, a no-op takes the number, since the session's later writes would otherwise wait for it.
func (s *Server) Refuse(ctx context.Context, call *pb.Call, err *pb.Error, reply func(*pb.Reply)) {
	resent := err.GetCode() == pb.Code_CODE_RETRY || err.GetCode() == pb.Code_CODE_BUSY
	if call.GetSequence() == 0 || call.GetSession() == nil || resent {
		go reply(&pb.Reply{Error: s.metrics.calls.Failed(err)})
		return
	}
	token := &pb.Token{Incarnation: call.GetSession().GetIncarnation(), Serial: call.GetSession().GetSerial()}
	noOp := &pb.Call{Session: token, Sequence: call.GetSequence(), Acknowledged: call.GetAcknowledged()}
	s.proposals.add(ctx, s.access.command(ctx, noOp), 0, func(outcome *pb.Reply) {
		// Any other outcome is that of an earlier attempt, or says that the number was not taken.
		if outcome.GetError() == nil && outcome.GetResponse() == nil {
			outcome = &pb.Reply{Error: s.metrics.calls.Failed(err)}
		}
		reply(outcome)
	})
}

// memberLink is the way to the log for the member's own session.
type memberLink struct{ *Server }

func (l memberLink) Trouble() *pb.Error { return l.health.noQuorum() }

func (l memberLink) Send(ctx context.Context, call *pb.Call, reply func(*pb.Reply)) {
	if call.GetKind() == pb.Call_KIND_OPEN_SESSION {
		ctx, call = auth.AsMember(ctx), &pb.Call{Kind: call.GetKind()}
	}
	l.relayAdmitted(ctx, call, reply)
}
