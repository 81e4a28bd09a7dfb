package backend

import (
	"context"
	"errors"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Interrupted is the error of a call whose context ended. trouble is what kept
// the cluster from answering, or nil if nothing is known to be wrong.
func Interrupted(ctx context.Context, trouble *pb.Error, outcomeUnknown bool) error {
	failure := &pb.Error{Code: pb.Code_CODE_TIMEOUT, Message: "timed out", OutcomeUnknown: outcomeUnknown}
	switch {
	case errors.Is(ctx.Err(), context.Canceled):
		failure.Message = "cancelled"
	case trouble != nil:
		failure.Code, failure.Message = trouble.GetCode(), trouble.GetMessage()
	}
	return &interrupted{failure, ctx.Err()}
}

type interrupted struct {
	failure *pb.Error
	cause   error
}

func (e *interrupted) Error() string   { return e.failure.Error() }
func (e *interrupted) Unwrap() []error { return []error{e.failure, e.cause} }

// Result turns a final reply into a call's return values.
func Result(reply *pb.Reply) (*pb.Response, error) {
	if reply.GetError() != nil {
		return nil, reply.GetError()
	}
	return reply.GetResponse(), nil
}

// Failed is what Start returns for a write that it does not begin.
func Failed(err error) (wait func() (*pb.Response, error)) {
	return func() (*pb.Response, error) { return nil, err }
}

// Sendable turns any error into one that can be sent, with the code that it has, if any.
func Sendable(err error) *pb.Error {
	if err == nil {
		return nil
	}
	return &pb.Error{Code: pb.AsError(err).GetCode(), Message: strings.ToValidUTF8(err.Error(), "?")}
}

// HasCode reports whether a backend's error has a code.
func HasCode(err error, code pb.Code) bool { return pb.AsError(err).GetCode() == code }
