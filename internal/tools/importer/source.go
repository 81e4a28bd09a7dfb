package importer

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/util/wake"
)

const (
	maxResponseBytes = 128 << 20
	retryPause       = 200 * time.Millisecond
)

// ErrSourceDown marks the failure of every endpoint of the source.
var ErrSourceDown = errors.New("etcd does not answer")

// Source says how to reach an etcd.
type Source struct {
	// Endpoints are host:port.
	Endpoints []string
	// TLS is nil for plain connections.
	TLS *tls.Config
	// User is empty if etcd asks for none.
	User, Password string
}

// source is a connection for etcd's stubs that logs in, and moves between
// members. It may repeat any call, since an import only reads.
type source struct {
	// Only Invoke is used.
	grpc.ClientConnInterface
	Source
	timeout time.Duration
	conns   []*grpc.ClientConn

	mu      sync.Mutex
	current int
	token   string
	cluster uint64
}

func dial(cfg Source, timeout time.Duration) (*source, error) {
	s := &source{Source: cfg, timeout: timeout}
	security := insecure.NewCredentials()
	if cfg.TLS != nil {
		security = credentials.NewTLS(cfg.TLS)
	}
	for _, endpoint := range cfg.Endpoints {
		conn, err := grpc.NewClient("passthrough:///"+endpoint, grpc.WithTransportCredentials(security),
			grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponseBytes)))
		if err != nil {
			s.close()
			return nil, fmt.Errorf("etcd endpoint %q: %w", endpoint, err)
		}
		s.conns = append(s.conns, conn)
	}
	return s, nil
}

func (s *source) close() {
	for _, conn := range s.conns {
		_ = conn.Close()
	}
}

// Invoke tries the members in turn until its timeout passes.
func (s *source) Invoke(ctx context.Context, method string, req, reply any, _ ...grpc.CallOption) error {
	for began := time.Now(); ; {
		s.mu.Lock()
		member, token := s.current, s.token
		s.mu.Unlock()

		token, err := s.attempt(ctx, s.conns[member], token, method, req, reply)
		spent := s.timeout > 0 && time.Since(began) >= s.timeout
		switch code := status.Code(err); {
		case err == nil:
			return s.settle(member, token, reply)
		case ctx.Err() != nil:
			return ctx.Err()
		case !spent && isAny(err, rpctypes.ErrInvalidAuthToken, rpctypes.ErrAuthOldRevision):
			s.moveTo(member)
		case code != codes.Unavailable && code != codes.DeadlineExceeded:
			return s.explain(err)
		case spent:
			return fmt.Errorf("%w at %s: %s\nCheck --from, and whether etcd needs TLS",
				ErrSourceDown, strings.Join(s.Endpoints, ","), status.Convert(err).Message())
		default:
			s.moveTo((member + 1) % len(s.conns))
		}
		wake.After(ctx, retryPause)
	}
}

// attempt makes one call on one member, after logging in if there is no token.
func (s *source) attempt(
	ctx context.Context, conn *grpc.ClientConn, token, method string, req, reply any,
) (string, error) {
	// A member that does not answer must not use up the whole timeout.
	ctx, cancel := bound(ctx, s.timeout/time.Duration(len(s.conns)))
	defer cancel()
	if s.User != "" && token == "" {
		login, err := etcdserverpb.NewAuthClient(conn).Authenticate(ctx,
			&etcdserverpb.AuthenticateRequest{Name: s.User, Password: s.Password})
		if err != nil && !isAny(err, rpctypes.ErrAuthNotEnabled) {
			return "", err
		}
		token = login.GetToken()
	}
	if token != "" {
		ctx = metadata.AppendToOutgoingContext(ctx, rpctypes.TokenFieldNameGRPC, token)
	}
	return token, conn.Invoke(ctx, method, req, reply)
}

// moveTo drops the token too, since a member may not accept another member's.
func (s *source) moveTo(member int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.current, s.token = member, ""
}

// settle keeps using a member that has answered, if it belongs to the same cluster as the first one.
func (s *source) settle(member int, token string, reply any) error {
	cluster := reply.(interface {
		GetHeader() *etcdserverpb.ResponseHeader
	}).GetHeader().GetClusterId()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.cluster != 0 && cluster != 0 && cluster != s.cluster {
		return fmt.Errorf("%s belongs to another etcd cluster than the rest of --from", s.Endpoints[member])
	}
	s.current, s.token, s.cluster = member, token, max(s.cluster, cluster)
	return nil
}

func (s *source) explain(err error) error {
	advice := ""
	switch {
	case s.User == "" && isAny(err, rpctypes.ErrUserEmpty, rpctypes.ErrPermissionDenied):
		advice = "; it wants a user, so give --from-user"
	case isAny(err, rpctypes.ErrPermissionDenied):
		advice = "; --from-user must be allowed to read every key, as root is"
	}
	return fmt.Errorf("etcd refused: %w%s", rpctypes.Error(err), advice)
}

// isAny reports whether a gRPC error is one of these errors of etcd's.
func isAny(err error, known ...error) bool {
	return slices.ContainsFunc(known, func(target error) bool { return errors.Is(rpctypes.Error(err), target) })
}

// bound is context.WithTimeout, for which zero means never.
func bound(ctx context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	if timeout <= 0 {
		return context.WithCancel(ctx)
	}
	return context.WithTimeout(ctx, timeout)
}
