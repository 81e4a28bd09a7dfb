package server

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"strings"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/origin"
	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// DefaultTokenTTL is how long a login lasts.
	DefaultTokenTTL = 24 * time.Hour
	// strangerBytes is the most of an unknown caller's request that enters the log.
	strangerBytes = 256
)

// principal is nil for a caller that offers no proof. A token comes before a certificate.
func (s *Server) principal(ctx context.Context, credential string) *logpb.Principal {
	principal := auth.Principal(ctx, credential)
	if principal == nil && s.config.CertificateName != nil {
		if name := s.config.CertificateName(ctx); name != "" {
			return &logpb.Principal{CertificateName: strings.ToValidUTF8(name, "?")}
		}
	}
	return principal
}

// command is a call as the log may hold it: with a principal, and no secret.
func (s *Server) command(ctx context.Context, call *pb.Call) *logpb.Command {
	req := s.screenCode(call.GetRequest())
	logged := &pb.Call{
		Kind: call.GetKind(), Request: req,
		Session: call.GetSession(), Sequence: call.GetSequence(), Acknowledged: call.GetAcknowledged(),
	}
	principal := s.principal(ctx, cmp.Or(req.GetCredential(), call.GetCredential()))
	if req.GetCredential() != "" {
		logged.Request = backend.Envelope(req)
		logged.Request.Credential = ""
	} else if call.GetCredential() != "" {
		principal.Renewable = true
	}
	switch hash := req.GetAuthCommand().GetPasswordHash(); {
	case req.GetLogin() != nil, len(hash) > 0 && !auth.IsHash(hash): // a password, sent by mistake, is refused as empty
		logged.Request = &pb.Request{}
	case s.machine.AuthEnabled() && logged.Request.SizeVT() > strangerBytes && !s.machine.Knows(principal):
		principal = cmp.Or(principal, &logpb.Principal{})
		logged.Request, principal.Withheld = &pb.Request{}, true
	}
	command := &logpb.Command{Principal: principal, Body: &logpb.Command_Call{Call: logged}}
	if call.GetKind() == pb.Call_KIND_OPEN_SESSION {
		var secret [8]byte
		rand.Read(secret[:])
		command.SessionSecret = binary.BigEndian.Uint64(secret[:])
	}
	return command
}

// admit is a read's first check. A member that has not caught up may not know
// of a login or a grant, so it tries to before it refuses.
func (s *Server) admit(ctx context.Context, guard *fsm.Guard, caughtUp bool) *pb.Error {
	err := guard.Check()
	if err == nil || caughtUp {
		return err
	}
	limit, cancel := context.WithTimeout(s.ctx, patience)
	defer cancel()
	s.catchUp(ctx, limit)
	return guard.Check()
}

// watchGuard treats a watch as a read of its range that never ends.
func (s *Server) watchGuard(ctx context.Context, req *pb.WatchRequest) fsm.Guard {
	read := ops.Batch(ops.Range(&pb.RangeOp{Key: req.GetKey(), End: req.GetEnd()}))
	read.Prefix, read.Confined = req.GetPrefix(), req.GetConfined()
	return s.machine.Guard(s.principal(ctx, req.GetCredential()), read)
}

// login checks a password on this member, and puts only the token's digest in the log.
func (s *Server) login(ctx, limit context.Context, req *pb.Request) (*pb.Response, error) {
	login := req.GetLogin()
	held, release := wake.Either(ctx, limit)
	defer release()
	if err := s.catchUpFor(ctx, limit); err != nil {
		return nil, err
	}
	if !s.machine.AuthEnabled() {
		return nil, request.ErrAuthOff
	}
	hash, revision := s.machine.Password(login.GetUser())
	if err := s.passwords.Verify(held, origin.Of(ctx).Remote, login.GetUser(), hash, login.GetPassword()); err != nil {
		if held.Err() != nil {
			return nil, s.interrupted(wake.Ended(ctx, limit))
		}
		if errors.Is(err, request.ErrWrongPassword) && len(hash) > 0 && len(login.GetPassword()) <= auth.MaxPasswordBytes {
			// An unknown name is often a password typed too soon. A password that is too
			// long costs no hash, which is all that paces these lines.
			s.logger.Warn("wrong password", "user", login.GetUser())
		}
		return nil, err
	}
	now := time.Now()
	expires := now.Add(cmp.Or(s.config.TokenTTL, DefaultTokenTTL))
	token, digest := auth.NewToken(expires)
	issue := issueLink{memberLink{s}, &logpb.Command{Body: &logpb.Command_IssueToken{IssueToken: &logpb.IssuedToken{
		User: login.GetUser(), PasswordRevision: revision, Digest: digest, IssuedUnix: now.Unix(), ExpiresUnix: expires.Unix(),
	}}}}
	if _, err := session.Repeat(held, issue, nil); err != nil {
		if pb.AsError(err).GetAuthFailure() == pb.AuthFailure_AUTH_FAILURE_WRONG_PASSWORD {
			return s.login(ctx, limit, req) // it was set anew meanwhile, perhaps to the same
		}
		if held.Err() != nil {
			err = s.interrupted(wake.Ended(ctx, limit))
		}
		return nil, err
	}
	return &pb.Response{Revision: s.machine.History().Revision, Auth: &pb.AuthResult{Enabled: true, Token: token}}, nil
}

// issueLink proposes one command, whatever it is given to send.
type issueLink struct {
	memberLink
	command *logpb.Command
}

func (l issueLink) Send(ctx context.Context, _ *pb.Call, reply func(*pb.Reply)) {
	l.proposals.add(ctx, l.command, reply)
}
