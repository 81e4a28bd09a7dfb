// Package eggroll serves Eggroll's rendezvous store and job API from a backend. The store is served twice: as the gRPC
// service that Eggroll declares, and through the command envelope that its client really uses.
package eggroll

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/muster/muster/internal/api/backend"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
)

type Config struct {
	// VetoJobs, if set, may reject a submission that the cluster would accept.
	VetoJobs func(context.Context) error
}

func Register(server grpc.ServiceRegistrar, b backend.Files, cfg Config) {
	j := newJobs(b, cfg)
	eggrollpb.RegisterDsDownloadServiceServer(server, j)
	eggrollpb.RegisterExtendTransferServerServer(server, j)
	register(server, b, map[string]command{
		"job/submitJob":          commandOf(j.submit),
		"job/queryJob":           commandOf(j.query),
		"job/queryJobStatus":     commandOf(j.queryStatus),
		"job/stopJob":            commandOf(j.kill),
		"job/killJob":            commandOf(j.kill),
		"job/downloadJob":        commandOf(j.download),
		"job/prepareJobDownload": commandOf(j.prepareDownload),
		"session/stopSession":    commandOf(j.killSession),
		"session/killSession":    commandOf(j.killSession),

		"resource/queryClusterResourceInfo": commandOf(j.checkResources),
	})
}

// RegisterStore adds the store alone.
func RegisterStore(server grpc.ServiceRegistrar, b backend.Backend) {
	register(server, b, map[string]command{})
}

func register(server grpc.ServiceRegistrar, b backend.Backend, commands map[string]command) {
	s := &store{backend: b}
	commands["job/rendezvous/set"] = commandOf(s.Set)
	commands["job/rendezvous/get"] = commandOf(s.Get)
	commands["job/rendezvous/add"] = commandOf(s.Add)
	commands["job/rendezvous/destroy"] = commandOf(s.destroy)
	eggrollpb.RegisterDeepspeedRendezvousStoreServer(server, s)
	eggrollpb.RegisterCommandServiceServer(server, &envelope{commands: commands})
}

func invalid(format string, args ...any) error {
	return pb.Errorf(pb.Code_CODE_INVALID, format, args...)
}

func notFound(err error) bool { return pb.AsError(err).GetCode() == pb.Code_CODE_NOT_FOUND }

// toStatus maps muster's errors to gRPC statuses for this whole front end.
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
	case pb.Code_CODE_NOT_FOUND:
		code = codes.NotFound
	case pb.Code_CODE_NO_SPACE, pb.Code_CODE_TOO_MANY:
		code = codes.ResourceExhausted
	case pb.Code_CODE_UNAUTHENTICATED:
		code = codes.Unauthenticated
	case pb.Code_CODE_PERMISSION_DENIED:
		code = codes.PermissionDenied
	case pb.Code_CODE_TIMEOUT:
		code = codes.DeadlineExceeded
	case pb.Code_CODE_NO_QUORUM, pb.Code_CODE_UNREACHABLE, pb.Code_CODE_CLOSED, pb.Code_CODE_BUSY,
		pb.Code_CODE_NODE_AWAY:
		code = codes.Unavailable
	default:
	}
	if failure.GetOutcomeUnknown() {
		// Never UNAVAILABLE: retry policies resend on that, and an add would count twice.
		code = codes.Unknown
	}
	return status.Error(code, err.Error())
}
