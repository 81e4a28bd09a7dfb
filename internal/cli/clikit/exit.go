package clikit

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/util/cmdtree"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	ExitDone        = 0
	ExitNo          = 1 // missing, mismatch, timed out, failed
	ExitBadInput    = 2
	ExitNoCluster   = 3
	ExitPermanent   = 78  // EX_CONFIG; only for a member under systemd
	ExitInterrupted = 130 // as a shell reports Ctrl-C
)

// exitError chooses the exit status. With an empty message nothing is printed.
type exitError struct {
	error
	status int
}

func (e exitError) Unwrap() error { return e.error }

// WithStatus returns an error that wraps err and ends the program with the given status.
func WithStatus(status int, err error) error { return exitError{err, status} }

// ExitErrorf returns an error that ends the program with the given status.
func ExitErrorf(status int, format string, args ...any) error {
	return exitError{fmt.Errorf(format, args...), status}
}

// ExitStatus is the command line's one error table.
func ExitStatus(err error) int {
	if err == nil {
		return ExitDone
	}
	if chosen, ok := errors.AsType[exitError](err); ok {
		return chosen.status
	}
	if cmdtree.IsUsage(err) {
		return ExitBadInput
	}
	if errors.Is(err, context.Canceled) {
		return ExitInterrupted
	}
	switch pb.AsError(err).GetCode() {
	case pb.Code_CODE_KEY_NOT_FOUND, pb.Code_CODE_NOT_FOUND, pb.Code_CODE_TIMEOUT, pb.Code_CODE_FENCED,
		pb.Code_CODE_UNSAFE, pb.Code_CODE_BEHIND, pb.Code_CODE_NODE_AWAY:
		return ExitNo
	case pb.Code_CODE_NO_QUORUM, pb.Code_CODE_UNREACHABLE, pb.Code_CODE_CLOSED, pb.Code_CODE_BUSY,
		pb.Code_CODE_SESSION_EXPIRED, pb.Code_CODE_RESULT_LOST, pb.Code_CODE_NO_SPACE, pb.Code_CODE_TOO_MANY:
		return ExitNoCluster
	default:
		return ExitBadInput
	}
}

// TimedOut reports that --timeout passed while the cluster was healthy.
func TimedOut(err error) bool {
	return errors.Is(err, client.ErrTimeout) && errors.Is(err, context.DeadlineExceeded)
}

// WithAdvice adds what to do next to an error that is the cluster's fault.
func WithAdvice(err error) error {
	switch pb.AsError(err).GetCode() {
	case pb.Code_CODE_UNREACHABLE:
		return fmt.Errorf("%w\nCheck --endpoints or MUSTER_ENDPOINTS, and for TLS --cacert, --cert and --key; "+
			"'muster dev' starts a cluster on this machine", err)
	case pb.Code_CODE_NO_QUORUM:
		return fmt.Errorf("%w\nA majority of the members must run and reach each other; see 'muster status'", err)
	case pb.Code_CODE_UNAUTHENTICATED:
		return fmt.Errorf("%w\nCheck --user and --password-file, or MUSTER_USER, MUSTER_PASSWORD and MUSTER_TOKEN", err)
	default:
		return err
	}
}

// withListing points to the group's list command when a name was not found.
func withListing(cmd *cobra.Command, err error) error {
	group := cmd.Parent()
	if slices.Contains([]string{"job", "node", "user", "role"}, group.Name()) &&
		errors.Is(err, client.ErrNotFound) && strings.HasPrefix(err.Error(), "there is no "+group.Name()+" ") {
		return fmt.Errorf("%w; '%s list' lists them", err, group.CommandPath())
	}
	return err
}
