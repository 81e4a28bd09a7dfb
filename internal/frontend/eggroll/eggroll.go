// Package eggroll serves Eggroll's rendezvous store from a backend, both as the
// gRPC service that Eggroll declares and inside the command envelope that its
// client really uses.
package eggroll

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/backend"
	"github.com/muster/muster/internal/pb/eggrollpb"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Register adds both services to server.
func Register(server grpc.ServiceRegistrar, b backend.Backend) {
	s := &store{backend: b}
	eggrollpb.RegisterDeepspeedRendezvousStoreServer(server, s)
	eggrollpb.RegisterCommandServiceServer(server, &envelope{commands: map[string]command{
		"job/rendezvous/set":     commandOf(s.Set),
		"job/rendezvous/get":     commandOf(s.Get),
		"job/rendezvous/add":     commandOf(s.Add),
		"job/rendezvous/destroy": commandOf(s.destroy),
	}})
}

// toStatus is this front end's one error table.
func toStatus(err error) error {
	if err == nil {
		return nil
	}
	failure, code := pb.AsError(err), codes.Internal
	switch failure.GetCode() {
	case pb.Code_CODE_INVALID, pb.Code_CODE_TOO_LARGE:
		code = codes.InvalidArgument
	case pb.Code_CODE_NOT_A_NUMBER, pb.Code_CODE_CONFLICT:
		code = codes.FailedPrecondition
	case pb.Code_CODE_NO_SPACE, pb.Code_CODE_TOO_MANY:
		code = codes.ResourceExhausted
	case pb.Code_CODE_UNAUTHENTICATED:
		code = codes.Unauthenticated
	case pb.Code_CODE_PERMISSION_DENIED:
		code = codes.PermissionDenied
	case pb.Code_CODE_TIMEOUT:
		code = codes.DeadlineExceeded
	case pb.Code_CODE_NO_QUORUM, pb.Code_CODE_UNREACHABLE, pb.Code_CODE_CLOSED, pb.Code_CODE_BUSY:
		code = codes.Unavailable
	default:
	}
	if failure.GetOutcomeUnknown() {
		// Never UNAVAILABLE: retry policies resend on that, and an add would count twice.
		code = codes.Unknown
	}
	return status.Error(code, err.Error())
}
