package server

import (
	"context"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
)

const (
	// holdTime is how long Do holds a call while there is no quorum.
	holdTime = 7 * time.Second
	// Calls that arrive within holdSharing share a deadline: a timer for each would be a tenth of what a call costs.
	holdSharing = 50 * time.Millisecond
)

type hold struct {
	began time.Time
	limit context.Context
	// release is never needed: the limit ends by itself, or with the server.
	release context.CancelFunc
}

// holdLimit returns a context that ends when a call that arrives now has been held long enough.
func (s *Server) holdLimit() context.Context {
	h := s.hold.Load()
	if h == nil || time.Since(h.began) > holdSharing {
		h = &hold{began: time.Now()}
		h.limit, h.release = context.WithTimeout(s.ctx, holdTime)
		s.hold.Store(h)
	}
	return h.limit
}

// Do runs a request for a caller without a session; the member lends its own. Through an election
// the call is held, for seven seconds at most. A wait that has parked lasts until ctx ends.
func (s *Server) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	kind := request.KindOf(req)
	if kind == request.Write {
		return s.Start(ctx, req)()
	}
	if err := request.Validate(req); err != nil {
		return nil, s.metrics.calls.Failed(err)
	}
	if err := s.health.refuseIfCorrupt(req); err != nil {
		return nil, err
	}
	limit := s.holdLimit()
	if kind != request.Read {
		return s.repeat(ctx, limit, memberLink{s}, req)
	}
	response, err := s.read(ctx, limit, req, func(int64) {})
	// A member that has just started learns of its alarm while the read catches up.
	if refusal := s.health.refuseIfCorrupt(req); refusal != nil {
		return nil, refusal
	}
	return response, err
}

// repeat sends a request that needs no session until it is answered, or ctx or limit ends.
func (s *Server) repeat(ctx, limit context.Context, link session.Link, req *pb.Request) (*pb.Response, error) {
	held, release := wake.Either(ctx, limit)
	defer release()
	response, err := session.Repeat(held, link, req)
	if err != nil && held.Err() != nil {
		err = s.health.interrupted(wake.Ended(ctx, limit))
	}
	return response, err
}

// Read is Do for a client that decides for itself how long to stay. If a wait
// has to park, it first calls parked, which must not block.
func (s *Server) Read(ctx context.Context, req *pb.Request, parked func(revision int64)) (*pb.Response, error) {
	if err := request.Validate(req); err != nil {
		return nil, s.metrics.calls.Failed(err)
	}
	refusal := s.health.refuseIfCorrupt(req)
	if refusal == nil {
		response, err := s.read(ctx, s.ctx, req, parked)
		if refusal = s.health.refuseIfCorrupt(req); refusal == nil { // as in Do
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
		if err := s.directory.checkKnown(&pb.Call{Request: req}); err != nil {
			return nil, s.metrics.calls.Failed(err)
		}
	}
	local := answeredLocally(req) && (req.GetGetStatus() != nil || !s.access.isStale())
	if req.GetTxn() != nil {
		defer s.metrics.readEnded(metering.Now())
	}
	if !local {
		if err := s.catchUp(ctx, limit); err != nil {
			return nil, err
		}
	}
	guard := s.access.guard(ctx, req.GetCredential(), req)
	if err := s.access.checkRead(ctx, &guard, !local); err != nil {
		return nil, s.metrics.calls.Failed(err)
	}
	response, err := s.answer(ctx, limit, req, guard, parked)
	if refusal := guard.Release(response); refusal != nil {
		return nil, refusal
	}
	return response, err
}

// catchUp makes a caller's read linearizable, unless it is shed.
func (s *Server) catchUp(ctx, limit context.Context) error {
	done, refusal := s.limiter.AdmitRead()
	if refusal != nil {
		return s.metrics.calls.Failed(refusal)
	}
	defer done()
	if !s.node.CatchUp(ctx, limit) {
		return s.health.interrupted(wake.Ended(ctx, limit))
	}
	return nil
}

// answeredLocally reports whether a read may skip the quorum, and so be judged by old permissions: a member that is cut
// off may not even know that access control is on. That is safe only for what shows no more than the same old state.
func answeredLocally(req *pb.Request) bool {
	switch req.GetBody().(type) {
	case *pb.Request_GetStatus, *pb.Request_ListWaits: // see listWaits
		return true
	case *pb.Request_ChangeMembers, *pb.Request_ListMembers, *pb.Request_ReadBackup:
		return false
	}
	return req.GetSerializable()
}

func (s *Server) answer(
	ctx, limit context.Context, req *pb.Request, guard fsm.Guard, parked func(int64),
) (*pb.Response, error) {
	switch body := req.GetBody().(type) {
	case *pb.Request_GetStatus:
		return s.status(ctx, body.GetStatus), nil
	case *pb.Request_ListWaits:
		return s.listWaits(ctx, req.GetPrefix(), body.ListWaits.GetLimit()), nil
	case *pb.Request_ListMembers, *pb.Request_ChangeMembers:
		return s.changeMembers(ctx, limit, req.GetChangeMembers())
	case *pb.Request_ReadBackup:
		return s.backups.read(body.ReadBackup)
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
		return nil, s.health.interrupted(ctx)
	}
	return response, nil
}

// changeMembers has the leader make a change, or none, and list the members.
// It tries until ctx or limit ends: every change may be repeated.
func (s *Server) changeMembers(ctx, limit context.Context, change *pb.MemberChange) (*pb.Response, error) {
	held, release := wake.Either(ctx, limit)
	defer release()
	for again := held.Err() == nil; again; again = wake.After(held, consensus.RetryPause) {
		list, err := s.node.ChangeMembers(held, change)
		if err == nil {
			return &pb.Response{Revision: s.machine.History().Revision, Members: list}, nil
		}
		if refusal := pb.AsError(err); refusal != nil {
			return nil, refusal
		}
	}
	if change == nil || s.ctx.Err() != nil {
		return nil, s.health.interrupted(wake.Ended(ctx, limit))
	}
	return nil, backend.Interrupted(wake.Ended(ctx, limit), s.health.noQuorum(), true)
}
