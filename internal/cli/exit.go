package cli

import (
	"context"
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	exitDone        = 0
	exitNo          = 1 // missing, mismatch, timed out, failed
	exitBadInput    = 2
	exitNoCluster   = 3
	exitInterrupted = 130 // as a shell reports Ctrl-C
)

// exitError chooses the exit status. With an empty message nothing is printed.
type exitError struct {
	error
	status int
}

func (e exitError) Unwrap() error { return e.error }

// exitErrorf returns an error that ends the program with the given status.
func exitErrorf(status int, format string, args ...any) error {
	return exitError{fmt.Errorf(format, args...), status}
}

// usageErrorf reports a mistake in the command line, and says where help is.
func usageErrorf(cmd *cobra.Command, format string, args ...any) error {
	return exitErrorf(exitBadInput, "%w\nRun '%s --help' for examples.", fmt.Errorf(format, args...), cmd.CommandPath())
}

// exitStatus is the command line's one error table.
func exitStatus(err error) int {
	if err == nil {
		return exitDone
	}
	if chosen, ok := errors.AsType[exitError](err); ok {
		return chosen.status
	}
	if errors.Is(err, context.Canceled) {
		return exitInterrupted
	}
	switch pb.AsError(err).GetCode() {
	case pb.Code_CODE_KEY_NOT_FOUND, pb.Code_CODE_NOT_FOUND, pb.Code_CODE_TIMEOUT, pb.Code_CODE_FENCED, pb.Code_CODE_UNSAFE, pb.Code_CODE_BEHIND, pb.Code_CODE_NODE_AWAY:
		return exitNo
	case pb.Code_CODE_NO_QUORUM, pb.Code_CODE_UNREACHABLE, pb.Code_CODE_CLOSED, pb.Code_CODE_BUSY,
		pb.Code_CODE_SESSION_EXPIRED, pb.Code_CODE_RESULT_LOST, pb.Code_CODE_NO_SPACE, pb.Code_CODE_TOO_MANY:
		return exitNoCluster
	default:
		return exitBadInput
	}
}
