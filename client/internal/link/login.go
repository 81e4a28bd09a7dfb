package link

import (
	"context"
	"sync"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/session"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

// For loginRetryDelay after a failed login, calls fail without another attempt.
const loginRetryDelay = 2 * time.Second

// login supplies a link with a token. It logs in only after a call has been rejected, so a cluster without
// authentication never sees the password.
type login struct {
	link     *Link
	user     string
	password func() (string, error)

	mu    sync.Mutex
	token string
	// attempt is closed when the login under way ends. It is nil if there is none.
	attempt   chan struct{}
	refusal   *pb.Error
	refusedAt time.Time
}

// LogInAs makes the link act as a user for calls that have no credential of their own. Call it before any other method,
// and send calls through the link that it returns.
func (l *Link) LogInAs(user string, password func() (string, error)) session.Link {
	// With an empty token, the member would identify the user by the client certificate.
	l.login = &login{link: l, user: user, password: password, token: auth.Nobody}
	return l.login
}

func unauthenticated(err *pb.Error) bool { return err.GetCode() == pb.Code_CODE_UNAUTHENTICATED }

func (l *login) Trouble() *pb.Error { return l.link.Trouble() }

func (l *login) state() (token string, refusal *pb.Error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.refusal != nil && time.Since(l.refusedAt) > loginRetryDelay {
		l.refusal = nil
	}
	return l.token, l.refusal
}

// Send turns a rejected token into a retry. That rejection uses no sequence number, so pipelined writes keep their
// order across a login.
func (l *login) Send(ctx context.Context, call *pb.Call, reply func(*pb.Reply)) {
	req := call.GetRequest()
	if req.GetCredential() != "" || (req == nil && call.GetKind() != pb.Call_KIND_OPEN_SESSION) {
		l.link.Send(ctx, call, reply)
		return
	}
	token, refusal := l.state()
	if refusal == nil {
		call.Credential = token
	} else { // still send the call, to use up its sequence number or learn its outcome
		call.Request = backend.Envelope(req)
		call.Request.Credential = token
	}
	l.link.Send(ctx, call, func(answer *pb.Reply) {
		switch {
		case !unauthenticated(answer.GetError()):
			reply(answer)
		case refusal != nil:
			reply(&pb.Reply{Error: refusal})
		default:
			go func() {
				_ = l.renew(ctx, token) // the retry reports a failed login
				reply(session.Retry(false, "logging in"))
			}()
		}
	})
}

// renew waits until the stale token is replaced, the login fails, or ctx ends.
func (l *login) renew(ctx context.Context, stale string) *pb.Error {
	l.mu.Lock()
	if l.attempt == nil && l.token == stale && (l.refusal == nil || time.Since(l.refusedAt) > loginRetryDelay) {
		l.attempt = make(chan struct{})
		go l.logIn()
	}
	attempt := l.attempt
	l.mu.Unlock()
	if attempt != nil {
		select {
		case <-attempt:
		case <-ctx.Done():
		}
	}
	_, refusal := l.state()
	return refusal
}

func (l *login) logIn() {
	var response *pb.Response
	password, err := l.password()
	if err == nil {
		response, err = session.Repeat(l.link.ctx, l.link, auth.Login(l.user, password))
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	close(l.attempt)
	l.attempt, l.refusal = nil, nil
	switch reason := pb.AsError(err).GetAuthFailure(); {
	case err == nil:
		l.token = response.GetAuth().GetToken()
	case reason != pb.AuthFailure_AUTH_FAILURE_NOT_ENABLED:
		l.refusal = pb.Errorf(pb.Code_CODE_UNAUTHENTICATED, "cannot log in as %q: %v", l.user, err)
		l.refusedAt = time.Now()
		l.refusal.AuthFailure = reason
	}
}

// ownToken returns the link's token, for a stream that has no credential. It is empty without a login.
func (l *Link) ownToken() string {
	if l.login == nil {
		return ""
	}
	token, _ := l.login.state()
	return token
}

// afterRefusal returns nil if a stream that failed with ownToken's token should be reopened, and otherwise the final
// error.
func (l *Link) afterRefusal(ctx context.Context, token string, failure *pb.Error) *pb.Error {
	if token == "" || !unauthenticated(failure) {
		return failure
	}
	return l.login.renew(ctx, token)
}
