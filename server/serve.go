package server

import (
	"context"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

var _ backend.Backend = (*Server)(nil)

// Do runs a request for a caller without a session; the member lends its own.
// Through an election the call is held, for seven seconds at most. A wait that
// has parked lasts until ctx ends.
func (s *Server) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	kind := request.KindOf(req)
	if kind == request.Write {
		return s.Start(ctx, req)()
	}
	if err := request.Validate(req); err != nil {
		return nil, s.metrics.calls.Failed(err)
	}
	if err := s.refuseIfCorrupt(req); err != nil {
		return nil, err
	}
	limit := s.holdLimit()
	if kind == request.Read {
		response, err := s.read(ctx, limit, req, func(int64) {})
		// A member that has just started learns of its alarm while the read catches up.
		if refusal := s.refuseIfCorrupt(req); refusal != nil {
			return nil, refusal
		}
		return response, err
	}
	held, release := wake.Either(ctx, limit)
	defer release()
	response, err := session.Repeat(held, memberLink{s}, req)
	if err != nil && held.Err() != nil {
		err = s.interrupted(wake.Ended(ctx, limit))
	}
	return response, err
}

// Start begins a write. Writes are applied in the order they were started. The
// caller must call wait, once.
func (s *Server) Start(ctx context.Context, req *pb.Request) (wait func() (*pb.Response, error)) {
	if err := request.ValidateWrite(req); err != nil {
		return backend.Failed(s.metrics.calls.Failed(err))
	}
	if err := s.refuseIfCorrupt(req); err != nil {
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
	if refusal := s.limiter.admitWrite(call.GetRequest()); refusal != nil {
		if call, reply = s.refuse(call, refusal, reply); call == nil {
			return
		}
	}
	s.relayAdmitted(ctx, call, reply)
}

// relayAdmitted sheds no load. The member's own session uses it, since those writes hold memory until they are applied.
func (s *Server) relayAdmitted(ctx context.Context, call *pb.Call, reply func(*pb.Reply)) {
	if err := s.refuseIfCorrupt(call.GetRequest()); err != nil {
		go reply(session.Retry(false, err.GetMessage()))
		return
	}
	work, refusal := s.checkCall(ctx, call)
	if refusal != nil {
		if call, reply = s.refuse(call, refusal, reply); call == nil {
			return
		}
	}
	s.announceGuard(ctx, call)
	s.proposals.addWithWork(ctx, s.command(ctx, call), work, reply)
}

// Read is Do for a client that decides for itself how long to stay. If a wait
// has to park, it first calls parked, which must not block.
func (s *Server) Read(ctx context.Context, req *pb.Request, parked func(revision int64)) (*pb.Response, error) {
	if err := request.Validate(req); err != nil {
		return nil, s.metrics.calls.Failed(err)
	}
	refusal := s.refuseIfCorrupt(req)
	if refusal == nil {
		response, err := s.read(ctx, s.ctx, req, parked)
		if refusal = s.refuseIfCorrupt(req); refusal == nil { // as in Do
			return response, err
		}
	}
	return nil, session.Retry(false, refusal.GetMessage()).GetError() // the client is about to move
}

// read waits for a quorum until ctx or limit ends, and for the state until ctx does.
func (s *Server) read(ctx, limit context.Context, req *pb.Request, parked func(int64)) (*pb.Response, error) {
	if req.GetLogin() != nil {
		return s.login(ctx, limit, req)
	}
	if req.GetChangeMembers() != nil { // the one request beside writes that other members must understand
		if err := s.checkKnown(&pb.Call{Request: req}); err != nil {
			return nil, s.metrics.calls.Failed(err)
		}
	}
	local := answeredLocally(req) && (req.GetGetStatus() != nil || !s.accessIsStale())
	if req.GetTxn() != nil {
		defer s.metrics.readEnded(metering.Now())
	}
	if !local {
		if err := s.catchUpFor(ctx, limit); err != nil {
			return nil, err
		}
	}
	guard := s.machine.Guard(s.principal(ctx, req.GetCredential()), req)
	if err := s.admit(ctx, &guard, !local); err != nil {
		_ = s.metrics.calls.Failed(pb.AsError(err))
		return nil, err
	}
	response, err := s.answer(ctx, limit, req, guard, parked)
	if refusal := guard.Release(response); refusal != nil {
		return nil, refusal
	}
	return response, err
}

// catchUpFor is catchUp for a caller's read, which may be shed.
func (s *Server) catchUpFor(ctx, limit context.Context) error {
	done, refusal := s.limiter.AdmitRead()
	if refusal != nil {
		return s.metrics.calls.Failed(refusal)
	}
	defer done()
	if !s.catchUp(ctx, limit) {
		return s.interrupted(wake.Ended(ctx, limit))
	}
	return nil
}

// answeredLocally reports whether a read may skip the quorum, and so be judged by
// old permissions: a member that is cut off may not even know that access
// control is on. That is safe only for what shows no more than the same old state.
func answeredLocally(req *pb.Request) bool {
	switch req.GetBody().(type) {
	case *pb.Request_GetStatus, *pb.Request_ListWaits: // see listWaits
		return true
	case *pb.Request_ChangeMembers, *pb.Request_ListMembers, *pb.Request_ReadBackup:
		return false
	}
	return req.GetSerializable()
}

func (s *Server) answer(ctx, limit context.Context, req *pb.Request, guard fsm.Guard, parked func(int64)) (*pb.Response, error) {
	switch body := req.GetBody().(type) {
	case *pb.Request_GetStatus:
		return s.status(ctx, body.GetStatus)
	case *pb.Request_ListMembers, *pb.Request_ChangeMembers:
		return s.members(ctx, limit, req.GetChangeMembers())
	case *pb.Request_ListWaits:
		return s.listWaits(ctx, req.GetPrefix(), body.ListWaits.GetLimit()), nil
	}
	if req.GetReadBackup() != nil {
		return s.readBackup(req.GetReadBackup())
	}
	if req.GetWait() == nil && req.GetRendezvousQuery() == nil && !fsm.JobQueryParks(req) {
		response, err := s.limiter.read(ctx, limit, req)
		return s.outcome(wake.Ended(ctx, limit), response, err)
	}
	ctx, release := wake.Either(ctx, s.ctx)
	defer release()
	if req.GetWait() != nil {
		response, err := s.hub.Wait(ctx, req, guard, parked)
		return s.outcome(ctx, response, err)
	}
	response, err := s.hub.Query(ctx, req, guard)
	return s.outcome(ctx, response, err)
}

func (s *Server) outcome(ctx context.Context, response *pb.Response, err *pb.Error) (*pb.Response, error) {
	switch {
	case err != nil:
		return nil, s.metrics.calls.Failed(err)
	case response == nil:
		return nil, s.interrupted(ctx)
	}
	return response, nil
}

func (s *Server) interrupted(ctx context.Context) error {
	if s.ctx.Err() != nil {
		return pb.Errorf(pb.Code_CODE_CLOSED, "member %s has shut down", s.self.Name)
	}
	return backend.Interrupted(ctx, memberLink{s}.Trouble(), false)
}

// memberLink is the way to the log for the member's own session.
type memberLink struct{ *Server }

func (l memberLink) Send(ctx context.Context, call *pb.Call, reply func(*pb.Reply)) {
	if call.GetKind() == pb.Call_KIND_OPEN_SESSION {
		ctx, call = auth.AsMember(ctx), &pb.Call{Kind: call.GetKind()}
	}
	l.relayAdmitted(ctx, call, reply)
}

func (l memberLink) Trouble() *pb.Error {
	if trouble := l.quorumTrouble(); trouble != "" {
		return &pb.Error{Code: pb.Code_CODE_NO_QUORUM, Message: trouble}
	}
	return nil
}
