package server

import (
	"context"
	"time"

	"github.com/muster/muster/internal/backend"
	"github.com/muster/muster/internal/pb/logpb"
	"github.com/muster/muster/internal/request"
	"github.com/muster/muster/internal/session"
	pb "github.com/muster/muster/proto/muster/v1"
)

// holdLimit is how long Do holds a call for want of a quorum.
const holdLimit = 7 * time.Second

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
		return nil, err
	}
	held, release := s.hold(ctx)
	defer release()
	if kind == request.Renewal {
		response, err := session.Repeat(held, memberLink{s}, req)
		if err != nil && held.Err() != nil {
			err = s.interrupted(held)
		}
		return response, err
	}
	return s.read(ctx, held, req, func(int64) {})
}

// Start begins a write. Writes are applied in the order they were started. The
// caller must call wait, once.
func (s *Server) Start(ctx context.Context, req *pb.Request) (wait func() (*pb.Response, error)) {
	if err := request.ValidateWrite(req); err != nil {
		return backend.Failed(err)
	}
	held, release := context.WithTimeout(ctx, holdLimit) // Close fails the writer's calls
	finish := s.writer.Start(held, req)
	return func() (*pb.Response, error) {
		defer release()
		return finish()
	}
}

// Relay proposes a call for a client that owns its session, after those relayed
// before it. It does not block, and reply, which is called once, must not either.
func (s *Server) Relay(ctx context.Context, call *pb.Call, reply func(*pb.Reply)) {
	logged := &pb.Call{
		Kind: call.GetKind(), Request: call.GetRequest(),
		Session: call.GetSession(), Sequence: call.GetSequence(), Acknowledged: call.GetAcknowledged(),
	}
	if call.GetRequest().GetCredential() != "" {
		logged.Request = backend.Envelope(call.GetRequest())
		logged.Request.Credential = ""
	}
	s.proposals.add(ctx, &logpb.Command{Body: &logpb.Command_Call{Call: logged}}, reply)
}

// Read is Do for a client that decides for itself how long to stay. If a wait
// has to park, it first calls parked, which must not block.
func (s *Server) Read(ctx context.Context, req *pb.Request, parked func(revision int64)) (*pb.Response, error) {
	if err := request.Validate(req); err != nil {
		return nil, err
	}
	held, release := s.untilClosed(ctx)
	defer release()
	return s.read(ctx, held, req, parked)
}

// read waits for a quorum until held ends, and for the state until ctx does.
func (s *Server) read(ctx, held context.Context, req *pb.Request, parked func(int64)) (*pb.Response, error) {
	switch body := req.GetBody().(type) {
	case *pb.Request_GetStatus:
		return s.status(held, body.GetStatus)
	case *pb.Request_ListWaits:
		return s.listWaits(held, req.GetPrefix(), body.ListWaits.GetLimit()), nil
	}
	if !req.GetSerializable() && !s.catchUp(held) {
		return nil, s.interrupted(held)
	}
	if req.GetWait() == nil && req.GetRendezvousQuery() == nil {
		response, _, err := s.machine.Read(req)
		return s.outcome(held, response, err)
	}
	ctx, release := s.untilClosed(ctx)
	defer release()
	if req.GetWait() != nil {
		response, err := s.hub.Wait(ctx, req, parked)
		return s.outcome(ctx, response, err)
	}
	response, err := s.hub.Query(ctx, req)
	return s.outcome(ctx, response, err)
}

func (s *Server) outcome(ctx context.Context, response *pb.Response, err *pb.Error) (*pb.Response, error) {
	switch {
	case err != nil:
		return nil, err
	case response == nil:
		return nil, s.interrupted(ctx)
	}
	return response, nil
}

func (s *Server) untilClosed(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(s.ctx, cancel)
	return ctx, func() { stop(); cancel() }
}

func (s *Server) hold(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithTimeout(ctx, holdLimit)
	stop := context.AfterFunc(s.ctx, cancel)
	return ctx, func() { stop(); cancel() }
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
	l.Relay(ctx, call, reply)
}

func (l memberLink) Trouble() *pb.Error {
	if trouble := l.quorumTrouble(); trouble != "" {
		return &pb.Error{Code: pb.Code_CODE_NO_QUORUM, Message: trouble}
	}
	return nil
}
