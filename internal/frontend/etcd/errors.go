package etcd

import (
	"context"
	"errors"

	"go.etcd.io/etcd/api/v3/v3rpc/rpctypes"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/muster/muster/proto/muster/v1"
)

// etcdErrors is this front end's one error table. Clients know etcd's errors by
// their text, so muster's own words must give way to them.
var etcdErrors = map[pb.Code]error{
	pb.Code_CODE_KEY_NOT_FOUND:   rpctypes.ErrGRPCKeyNotFound,
	pb.Code_CODE_LEASE_NOT_FOUND: rpctypes.ErrGRPCLeaseNotFound,
	pb.Code_CODE_LEASE_EXISTS:    rpctypes.ErrGRPCLeaseExist,
	pb.Code_CODE_COMPACTED:       rpctypes.ErrGRPCCompacted,
	pb.Code_CODE_FUTURE_REVISION: rpctypes.ErrGRPCFutureRev,
	pb.Code_CODE_NO_QUORUM:       rpctypes.ErrGRPCTimeout,
	pb.Code_CODE_UNREACHABLE:     rpctypes.ErrGRPCTimeout,
	pb.Code_CODE_TIMEOUT:         rpctypes.ErrGRPCTimeout,
	pb.Code_CODE_CLOSED:          rpctypes.ErrGRPCStopped,
	pb.Code_CODE_NO_SPACE:        rpctypes.ErrGRPCNoSpace,
	pb.Code_CODE_TOO_MANY:        rpctypes.ErrGRPCRequestTooManyRequests,
	pb.Code_CODE_CORRUPT:         rpctypes.ErrGRPCCorrupt,
	pb.Code_CODE_BUSY:            rpctypes.ErrGRPCRequestTooManyRequests,
}

// The Lock and Election services have these errors, with the code Unknown.
var (
	errLockLost    = errors.New("mutex: session is expired")
	errNotLeader   = errors.New("election: not leader")
	errNoLeader    = errors.New("election: no leader")
	errNoLeaderKey = errors.New(`"leader" field must be provided`)
)

// What etcd's RangeStream refuses.
var (
	errStreamSorted   = status.Error(codes.Unimplemented, "RangeStream does not support custom sort orders")
	errStreamFiltered = status.Error(codes.Unimplemented, "RangeStream does not support revision filters")
)

// toStatus turns a backend's error into a handler's. Other errors pass unchanged.
func toStatus(err error) error {
	failure := pb.AsError(err)
	if failure == nil {
		return err
	}
	known := etcdErrors[failure.GetCode()]
	switch {
	case errors.Is(err, context.Canceled):
		return rpctypes.ErrGRPCCanceled
	case failure.GetOutcomeUnknown():
		// Never Unavailable: retry policies resend on that, and the write could apply twice.
		return rpctypes.ErrGRPCDeadlineExceeded
	case known != nil:
		return known
	case failure.GetCode() == pb.Code_CODE_INVALID, failure.GetCode() == pb.Code_CODE_TOO_LARGE:
		return status.Error(codes.InvalidArgument, "muster: "+err.Error())
	default:
		return status.Error(codes.Unknown, "muster: "+err.Error())
	}
}

func unsupported(what string) error {
	return status.Error(codes.Unimplemented, "muster does not support "+what)
}
