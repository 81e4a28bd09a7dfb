// Package grpcerr is the native API's error table: a *pb.Error travels as the
// detail of a gRPC status whose code suits it.
package grpcerr

import (
	"context"
	"errors"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/muster/muster/proto/muster/v1"
)

var table = map[pb.Code]codes.Code{
	pb.Code_CODE_INVALID:           codes.InvalidArgument,
	pb.Code_CODE_TOO_LARGE:         codes.InvalidArgument,
	pb.Code_CODE_NOT_A_NUMBER:      codes.FailedPrecondition,
	pb.Code_CODE_KEY_NOT_FOUND:     codes.NotFound,
	pb.Code_CODE_LEASE_NOT_FOUND:   codes.NotFound,
	pb.Code_CODE_LEASE_EXISTS:      codes.AlreadyExists,
	pb.Code_CODE_COMPACTED:         codes.OutOfRange,
	pb.Code_CODE_FUTURE_REVISION:   codes.OutOfRange,
	pb.Code_CODE_FENCED:            codes.Aborted,
	pb.Code_CODE_CONFLICT:          codes.FailedPrecondition,
	pb.Code_CODE_NOT_FOUND:         codes.NotFound,
	pb.Code_CODE_NO_QUORUM:         codes.Unavailable,
	pb.Code_CODE_UNREACHABLE:       codes.Unavailable,
	pb.Code_CODE_TIMEOUT:           codes.DeadlineExceeded,
	pb.Code_CODE_CLOSED:            codes.Unavailable,
	pb.Code_CODE_RESULT_LOST:       codes.DataLoss,
	pb.Code_CODE_CORRUPT:           codes.DataLoss,
	pb.Code_CODE_RETRY:             codes.Unavailable,
	pb.Code_CODE_NO_SPACE:          codes.ResourceExhausted,
	pb.Code_CODE_TOO_MANY:          codes.ResourceExhausted,
	pb.Code_CODE_UNSAFE:            codes.FailedPrecondition,
	pb.Code_CODE_BEHIND:            codes.FailedPrecondition,
	pb.Code_CODE_UNAUTHENTICATED:   codes.Unauthenticated,
	pb.Code_CODE_PERMISSION_DENIED: codes.PermissionDenied,
	pb.Code_CODE_NODE_AWAY:         codes.Unavailable,
	pb.Code_CODE_NO_CODE:           codes.FailedPrecondition,
	pb.Code_CODE_BUSY:              codes.ResourceExhausted,
}

// ToStatus turns a backend's error into a gRPC handler's. Other errors pass unchanged.
func ToStatus(err error) error {
	failure := pb.AsError(err)
	if failure == nil {
		return err
	}
	code, listed := table[failure.GetCode()]
	switch {
	case failure.GetOutcomeUnknown():
		// Clients repeat a call after Unavailable, DeadlineExceeded or Canceled, which could apply it twice.
		code = codes.Unknown
	case errors.Is(err, context.Canceled):
		code = codes.Canceled
	case !listed:
		code = codes.Unknown
	}
	detailed, detailErr := status.New(code, err.Error()).WithDetails(failure)
	if detailErr != nil {
		return status.Error(code, err.Error())
	}
	return detailed.Err()
}

// FromStatus returns the error that a member sent, or nil if err came from
// the connection instead.
func FromStatus(err error) *pb.Error {
	for _, detail := range status.Convert(err).Details() {
		if failure, ok := detail.(*pb.Error); ok {
			return failure
		}
	}
	return nil
}
