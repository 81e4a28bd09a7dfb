// Package cli is muster's command line: it turns flags into one call on another
// package, and that call's outcome into text and an exit status. Results go to
// stdout and all else to stderr.
package cli

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/safetext"
	"github.com/muster/muster/internal/util/version"
)

// Main runs one command line and returns its exit status.
func Main(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := newRootCommand()
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	cmd, err := cmdtree.Execute(ctx, root, rewriteArguments(args))
	if err != nil && err.Error() != "" {
		notef(cmd, "%v", err)
	}
	flushStderr(cmd)
	if preventsRestart(cmd, err) {
		return exitPermanent
	}
	return exitStatus(err)
}

// rewriteArguments spells out what people type and the flag parser would refuse.
func rewriteArguments(args []string) []string {
	return serverflags.AllowSingleDash(allowNegativeAddend(args))
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "muster",
		Short: "A rendezvous store for training jobs that stays up when a machine dies",
		Long: `A rendezvous store for training jobs that stays up when a machine dies.

Exit status: 0 done, 1 the answer is no, 2 bad usage or input, 3 no cluster to serve it.`,
		Example: `  muster dev                  # a cluster of three on this machine
  muster set greeting hello   # in another terminal
  muster run --nproc-per-node 2 -- python train.py`,
		Version: version.Version,
	}
	cmdtree.Heading(root, "Run a cluster", newDevCommand(), withQueuedStderr(newServeCommand()), newStatusCommand())
	cmdtree.Heading(root, "Train", newRunCommand(), newRdzvCommand(), newBarrierCommand(), withQueuedStderr(newProxyCommand()), newSidecarCommand())
	cmdtree.Heading(root, "Read and write keys",
		newSetCommand(), newGetCommand(), newAddCommand(), newCASCommand(), newDelCommand(),
		newLsCommand(), newCountCommand(), newWaitCommand(), newWatchCommand())
	cmdtree.Heading(root, "Register servers and workers", newRegisterCommand(), newTrialCommand())
	cmdtree.Heading(root, "Queue jobs", newJobCommand(), withQueuedStderr(newAgentCommand()), newNodeCommand(), newTeamCommand())
	cmdtree.Heading(root, "Maintain a cluster", newMemberCommand(), newSnapshotCommand(), newAlarmCommand(), newRecoverCommand(), newImportCommand())
	cmdtree.Heading(root, "Control access", newAuthCommand(), newUserCommand(), newRoleCommand())
	cmdtree.Heading(root, "Test a cluster", newChaosCommand(), newBenchCommand())
	root.AddCommand(newVersionCommand())
	return cmdtree.Finish(root)
}

// signalContext ends at the first SIGINT or SIGTERM. A second one has its usual
// effect, so that a slow shutdown can be cut short.
func signalContext(cmd *cobra.Command) (context.Context, context.CancelFunc) {
	ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop)
	return ctx, stop
}

// notef tells the user something on stderr, in the command's name.
func notef(cmd *cobra.Command, format string, args ...any) {
	message := strings.TrimSpace(fmt.Sprintf(format, args...))
	cmd.PrintErrf("%s: %s\n", cmd.CommandPath(), safetext.Lines(message))
}

// Arguments returns the arguments for Main, given those of the process. Under
// the name etcd, the program is `muster serve`.
func Arguments(process []string) []string {
	if filepath.Base(process[0]) == "etcd" {
		return append([]string{"serve"}, process[1:]...)
	}
	return process[1:]
}
