package etcd

import (
	"cmp"
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/muster/muster/proto/muster/v1"
)

// etcdErrors maps muster's error codes to etcd's errors. Clients recognise those by their text, so muster's own message
// has to be dropped.
var etcdErrors = map[pb.Code]error{
	pb.Code_CODE_KEY_NOT_FOUND:     rpctypes.ErrGRPCKeyNotFound,
	pb.Code_CODE_LEASE_NOT_FOUND:   rpctypes.ErrGRPCLeaseNotFound,
	pb.Code_CODE_LEASE_EXISTS:      rpctypes.ErrGRPCLeaseExist,
	pb.Code_CODE_COMPACTED:         rpctypes.ErrGRPCCompacted,
	pb.Code_CODE_FUTURE_REVISION:   rpctypes.ErrGRPCFutureRev,
	pb.Code_CODE_NO_QUORUM:         rpctypes.ErrGRPCTimeout,
	pb.Code_CODE_UNREACHABLE:       rpctypes.ErrGRPCTimeout,
	pb.Code_CODE_TIMEOUT:           rpctypes.ErrGRPCTimeout,
	pb.Code_CODE_CLOSED:            rpctypes.ErrGRPCStopped,
	pb.Code_CODE_NO_SPACE:          rpctypes.ErrGRPCNoSpace,
	pb.Code_CODE_TOO_MANY:          rpctypes.ErrGRPCRequestTooManyRequests,
	pb.Code_CODE_CORRUPT:           rpctypes.ErrGRPCCorrupt,
	pb.Code_CODE_PERMISSION_DENIED: rpctypes.ErrGRPCPermissionDenied,
	pb.Code_CODE_BUSY:              rpctypes.ErrGRPCRequestTooManyRequests,
}

// authErrors takes precedence over etcdErrors. The first two make clients log in again.
var authErrors = map[pb.AuthFailure]error{
	pb.AuthFailure_AUTH_FAILURE_NO_CREDENTIAL:       rpctypes.ErrGRPCUserEmpty,
	pb.AuthFailure_AUTH_FAILURE_BAD_TOKEN:           rpctypes.ErrGRPCInvalidAuthToken,
	pb.AuthFailure_AUTH_FAILURE_UNKNOWN_NAME:        rpctypes.ErrGRPCPermissionDenied,
	pb.AuthFailure_AUTH_FAILURE_WRONG_PASSWORD:      rpctypes.ErrGRPCAuthFailed,
	pb.AuthFailure_AUTH_FAILURE_NOT_ENABLED:         rpctypes.ErrGRPCAuthNotEnabled,
	pb.AuthFailure_AUTH_FAILURE_USER_EXISTS:         rpctypes.ErrGRPCUserAlreadyExist,
	pb.AuthFailure_AUTH_FAILURE_NO_SUCH_USER:        rpctypes.ErrGRPCUserNotFound,
	pb.AuthFailure_AUTH_FAILURE_ROLE_EXISTS:         rpctypes.ErrGRPCRoleAlreadyExist,
	pb.AuthFailure_AUTH_FAILURE_NO_SUCH_ROLE:        rpctypes.ErrGRPCRoleNotFound,
	pb.AuthFailure_AUTH_FAILURE_ROLE_NOT_HELD:       rpctypes.ErrGRPCRoleNotGranted,
	pb.AuthFailure_AUTH_FAILURE_PERMISSION_NOT_HELD: rpctypes.ErrGRPCPermissionNotGranted,
	pb.AuthFailure_AUTH_FAILURE_NO_ROOT_USER:        rpctypes.ErrGRPCRootUserNotExist,
	pb.AuthFailure_AUTH_FAILURE_NO_ROOT_ROLE:        rpctypes.ErrGRPCRootRoleNotExist,
	pb.AuthFailure_AUTH_FAILURE_ROOT_NEEDED:         rpctypes.ErrGRPCInvalidAuthMgmt,
	pb.AuthFailure_AUTH_FAILURE_EMPTY_USER:          rpctypes.ErrGRPCUserEmpty,
	pb.AuthFailure_AUTH_FAILURE_EMPTY_ROLE:          rpctypes.ErrGRPCRoleEmpty,
	pb.AuthFailure_AUTH_FAILURE_BAD_PERMISSION:      rpctypes.ErrGRPCInvalidAuthMgmt,
}

// errOutcomeUnknown is the error for a write that may have been applied, or may still be. It has etcd's text for that
// case, but a code that clients do not retry. clientv3 retries any call after DeadlineExceeded or Canceled. After
// Unavailable, which etcd uses, clientv3 retries grants and revocations, and gRPC's retry policies retry any write.
var errOutcomeUnknown = status.Error(codes.Unknown, rpctypes.ErrTimeoutDueToConnectionLost.Error())

// errStaleStream makes a client open a new stream, which is its only way to present a new token.
var errStaleStream = status.Error(codes.Unavailable, "muster: the stream's credential is no longer valid")

// The errors of the Lock and Election services. Their gRPC code is Unknown.
var (
	errLockLost    = errors.New("mutex: session is expired")
	errNotLeader   = errors.New("election: not leader")
	errNoLeader    = errors.New("election: no leader")
	errNoLeaderKey = errors.New(`"leader" field must be provided`)
)

// The errors of etcd's RangeStream.
var (
	errStreamSorted   = status.Error(codes.Unimplemented, "RangeStream does not support custom sort orders")
	errStreamFiltered = status.Error(codes.Unimplemented, "RangeStream does not support revision filters")
)

// toStatus converts a backend's error to etcd's gRPC status. It returns other errors unchanged.
func toStatus(err error) error {
	failure := pb.AsError(err)
	if failure == nil {
		return err
	}
	known := cmp.Or(authErrors[failure.GetAuthFailure()], etcdErrors[failure.GetCode()])
	switch {
	case failure.GetOutcomeUnknown():
		return errOutcomeUnknown
	case errors.Is(err, context.Canceled):
		return rpctypes.ErrGRPCCanceled
	case known != nil:
		return known
	case failure.GetCode() == pb.Code_CODE_UNAUTHENTICATED:
		return status.Error(codes.Unauthenticated, "muster: "+err.Error())
	case failure.GetCode() == pb.Code_CODE_INVALID, failure.GetCode() == pb.Code_CODE_TOO_LARGE:
		return status.Error(codes.InvalidArgument, "muster: "+err.Error())
	default:
		return status.Error(codes.Unknown, "muster: "+err.Error())
	}
}

func unsupported(what string) error {
	return status.Error(codes.Unimplemented, "muster does not support "+what)
}
