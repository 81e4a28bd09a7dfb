package server

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/origin"
	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/jobfiles"
)

// maxUnauthenticatedBytes is the most of an unknown caller's request that enters the log.
const maxUnauthenticatedBytes = 256

// access finds out who is calling. The rules themselves are in fsm.
type access struct {
	// ctx ends when the member stops.
	ctx     context.Context
	config  *Config
	node    *consensus.Node
	machine *fsm.Machine
	files   *jobfiles.Service

	// staleUntil is the last entry that may change the rules, among those that were not applied when search ran.
	search     sync.Once
	staleUntil atomic.Uint64
}

// AuthEnabled reports whether access control is on, as far as this member has applied the log.
func (s *Server) AuthEnabled() bool { return s.machine.AuthEnabled() }

// principal is nil for a caller that offers no proof. A token comes before a certificate.
func (a *access) principal(ctx context.Context, credential string) *logpb.Principal {
	principal := auth.Principal(ctx, credential)
	if principal == nil && a.config.CertificateName != nil {
		if name := a.config.CertificateName(ctx); name != "" {
			return &logpb.Principal{CertificateName: strings.ToValidUTF8(name, "?")}
		}
	}
	return principal
}

func (a *access) guard(ctx context.Context, credential string, req *pb.Request) fsm.Guard {
	return a.machine.Guard(a.principal(ctx, credential), req)
}

// command is a call as the log may hold it: with a principal, and no secret.
func (a *access) command(ctx context.Context, call *pb.Call) *logpb.Command {
	req := call.GetRequest()
	// A job whose code may not be on a majority is marked, so that Apply refuses it. Refusing it here
	// would stall its session, and would also refuse the repeat of a submission that has been applied.
	if code := req.GetJobCommand().GetSubmit().GetCode(); code != nil && !a.files.IsReplicated(code) {
		req = proto.CloneOf(req)
		req.GetJobCommand().GetSubmit().Code.Unstored = true
	}
	logged := &pb.Call{
		Kind: call.GetKind(), Request: req,
		Session: call.GetSession(), Sequence: call.GetSequence(), Acknowledged: call.GetAcknowledged(),
	}
	principal := a.principal(ctx, cmp.Or(req.GetCredential(), call.GetCredential()))
	if req.GetCredential() != "" {
		logged.Request = backend.Envelope(req)
		logged.Request.Credential = ""
	} else if call.GetCredential() != "" {
		principal.Renewable = true
	}
	switch hash := req.GetAuthCommand().GetPasswordHash(); {
	case req.GetLogin() != nil, len(hash) > 0 && !auth.IsHash(hash):
		logged.Request = &pb.Request{} // A password that is sent by mistake is refused as an empty request.
	case a.machine.AuthEnabled() && logged.Request.SizeVT() > maxUnauthenticatedBytes && !a.machine.Knows(principal):
		principal = cmp.Or(principal, &logpb.Principal{})
		principal.Withheld = true
		logged.Request = &pb.Request{}
	}
	command := &logpb.Command{Principal: principal, Body: &logpb.Command_Call{Call: logged}}
	if call.GetKind() == pb.Call_KIND_OPEN_SESSION {
		var secret [8]byte
		rand.Read(secret[:])
		command.SessionSecret = binary.BigEndian.Uint64(secret[:])
	}
	return command
}

// checkRead is a read's first check. A member that has not caught up may not know
// of a login or a grant, so it tries to before it refuses.
func (a *access) checkRead(ctx context.Context, guard *fsm.Guard, caughtUp bool) *pb.Error {
	err := guard.Check()
	if err == nil || caughtUp {
		return err
	}
	limit, cancel := context.WithTimeout(a.ctx, consensus.StallTimeout)
	defer cancel()
	a.node.CatchUp(ctx, limit)
	return guard.Check()
}

// checkEnabling refuses a request that would turn access control on against Config.CanEnableAuth.
func (a *access) checkEnabling(req *pb.Request) *pb.Error {
	if req.GetAuthCommand().GetAction() != pb.AuthCommand_ACTION_ENABLE || a.config.CanEnableAuth == nil {
		return nil
	}
	if err := a.config.CanEnableAuth(); err != nil {
		return pb.Errorf(pb.Code_CODE_CONFLICT, "access control stays off: on member %s, %v", a.config.Name, err)
	}
	return nil
}

// isStale reports whether the member must catch up before it judges any read, even one that needs no quorum.
//
// A restarted member has only its last snapshot's state until a leader says how much of its log has committed. If that
// log turned access control on or took a permission away, the old state would show keys to callers whom this member
// has already refused.
func (a *access) isStale() bool {
	a.search.Do(func() {
		index := a.lastAccessChange()
		a.staleUntil.Store(index)
		if index > 0 {
			go func() {
				// The entry may never commit, and an idle cluster may never reach its index.
				if a.node.CatchUp(a.ctx, a.ctx) {
					a.staleUntil.Store(0)
				}
			}()
		}
	})
	index := a.staleUntil.Load()
	return index > 0 && a.node.AppliedIndex() < index
}

// lastAccessChange searches the entries that are not applied. It returns 0 if
// there is none, or if access control is off throughout them.
func (a *access) lastAccessChange() (found uint64) {
	applied, enabled := a.node.AppliedIndex(), a.machine.AuthEnabled()
	for index := a.node.LastIndex(); index > applied && (found == 0 || !enabled); index-- {
		commands, err := a.authCommandsAt(index)
		if err != nil { // it may just have been removed, so assume the worst
			return max(found, index)
		}
		for _, command := range commands {
			found = max(found, index)
			enabled = enabled || command.GetAction() == pb.AuthCommand_ACTION_ENABLE
		}
	}
	if !enabled {
		return 0
	}
	return found
}

func (a *access) authCommandsAt(index uint64) (commands []*pb.AuthCommand, _ error) {
	data, err := a.node.Entry(index)
	if err != nil || len(data) == 0 {
		return nil, err
	}
	var entry logpb.Entry
	if err := entry.UnmarshalVT(data[1:]); err != nil { // the first byte is the format
		return nil, err
	}
	for _, encoded := range entry.GetBatches() {
		var batch logpb.Batch
		if err := batch.UnmarshalVT(encoded); err != nil {
			return nil, err
		}
		for _, command := range batch.GetCommands() {
			if change := command.GetCall().GetRequest().GetAuthCommand(); change != nil {
				commands = append(commands, change)
			}
		}
	}
	return commands, nil
}

// login checks a password on this member, and puts only the token's digest in the log.
func (s *Server) login(ctx, limit context.Context, req *pb.Request) (*pb.Response, error) {
	user, password := req.GetLogin().GetUser(), req.GetLogin().GetPassword()
	held, release := wake.Either(ctx, limit)
	defer release()
	if err := s.catchUp(ctx, limit); err != nil {
		return nil, err
	}
	if !s.machine.AuthEnabled() {
		return nil, request.ErrAuthOff
	}
	hash, revision := s.machine.Password(user)
	if err := s.passwords.Verify(held, origin.Of(ctx).Remote, user, hash, password); err != nil {
		if held.Err() != nil {
			return nil, s.health.interrupted(wake.Ended(ctx, limit))
		}
		if errors.Is(err, request.ErrWrongPassword) && len(hash) > 0 && len(password) <= auth.MaxPasswordBytes {
			// An unknown name is often a password typed too soon. A password that is too
			// long costs no hash, which is all that paces these lines.
			s.config.Logger.Warn("wrong password", "user", user)
		}
		return nil, err
	}
	now := time.Now()
	expires := now.Add(s.config.TokenTTL)
	token, digest := auth.NewToken(expires)
	issued := &logpb.IssuedToken{
		User: user, PasswordRevision: revision, Digest: digest, IssuedUnix: now.Unix(), ExpiresUnix: expires.Unix(),
	}
	issue := issueLink{memberLink{s}, &logpb.Command{Body: &logpb.Command_IssueToken{IssueToken: issued}}}
	if _, err := s.repeat(ctx, limit, issue, nil); err != nil {
		if pb.AsError(err).GetAuthFailure() == pb.AuthFailure_AUTH_FAILURE_WRONG_PASSWORD {
			return s.login(ctx, limit, req) // it was set again meanwhile, perhaps to the same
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
	l.proposals.add(ctx, l.command, 0, reply)
}
