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

// refusalLasts is how long after a failed login calls fail without another.
const refusalLasts = 2 * time.Second

// login keeps a link supplied with a token. It logs in only once a call has
// been refused, so a cluster without authentication never sees the password.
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

// LogInAs has the link act as a user, for whatever has no credential of its own.
// It must be called before any other method, and its result used for calls.
func (l *Link) LogInAs(user string, password func() (string, error)) session.Link {
	// With an empty token, a client certificate would be taken for the user.
	l.login = &login{link: l, user: user, password: password, token: auth.Nobody}
	return l.login
}

func unauthenticated(err *pb.Error) bool { return err.GetCode() == pb.Code_CODE_UNAUTHENTICATED }

func (l *login) Trouble() *pb.Error { return l.link.Trouble() }

func (l *login) state() (token string, refusal *pb.Error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.refusal != nil && time.Since(l.refusedAt) > refusalLasts {
		l.refusal = nil
	}
	return l.token, l.refusal
}

// Send turns the refusal of a token into a retry. Such a refusal uses no
// sequence number, so pipelined writes keep their order through a login.
func (l *login) Send(ctx context.Context, call *pb.Call, reply func(*pb.Reply)) {
	req := call.GetRequest()
	if req.GetCredential() != "" || (req == nil && call.GetKind() != pb.Call_KIND_OPEN_SESSION) {
		l.link.Send(ctx, call, reply)
		return
	}
	token, refusal := l.state()
	if refusal == nil {
		call.Credential = token
	} else { // the call must still go, to use up its number or learn its outcome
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
				_ = l.renew(ctx, token) // the retry meets the refusal
				reply(session.Retry(false, "logging in"))
			}()
		}
	})
}

// renew waits, until ctx ends, for a token other than stale or a refusal.
func (l *login) renew(ctx context.Context, stale string) *pb.Error {
	l.mu.Lock()
	if l.attempt == nil && l.token == stale && (l.refusal == nil || time.Since(l.refusedAt) > refusalLasts) {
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
		l.refusal, l.refusedAt = pb.Errorf(pb.Code_CODE_UNAUTHENTICATED, "cannot log in as %q: %v", l.user, err), time.Now()
		l.refusal.AuthFailure = reason
	}
}

// ownToken is the credential for a stream that has none: empty without a login.
func (l *Link) ownToken() string {
	if l.login == nil {
		return ""
	}
	token, _ := l.login.state()
	return token
}

// afterRefusal returns nil if a stream that failed under ownToken's token is
// worth opening again, and else the error to give up with.
func (l *Link) afterRefusal(ctx context.Context, token string, failure *pb.Error) *pb.Error {
	if token == "" || !unauthenticated(failure) {
		return failure
	}
	return l.login.renew(ctx, token)
}
