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
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/version"
)

// Main runs one command line and returns its exit status.
func Main(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := newRootCommand()
	root.SetArgs(append([]string{}, allowSingleDash(allowNegativeAddend(args))...)) // given nil, cobra reads os.Args
	root.SetIn(stdin)
	root.SetOut(stdout)
	root.SetErr(stderr)
	cmd, err := root.ExecuteContextC(ctx)
	if err != nil && err.Error() != "" {
		notef(cmd, "%v", err)
	}
	return exitStatus(err)
}

func newRootCommand() *cobra.Command {
	root := &cobra.Command{
		Use:   "muster",
		Short: "A rendezvous store for training jobs that stays up when a machine dies",
		Example: `  muster dev                  # a cluster of three on this machine
  muster set greeting hello   # in another terminal`,
		Version:       version.Version,
		SilenceErrors: true,
		SilenceUsage:  true,
	}
	root.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error { return usageErrorf(cmd, "%v", err) })
	addGroup(root, "Jobs",
		newJobCommand(),
		newNodeCommand(),
		newTeamCommand(),
		newRunCommand(),
		newRdzvCommand(),
		newBarrierCommand(),
		newSidecarCommand(),
		newProxyCommand(),
		newAgentCommand(),
	)
	addGroup(root, "Registry",
		newRegisterCommand(),
		newTrialCommand(),
	)
	addGroup(root, "Cluster",
		newServeCommand(),
		newDevCommand(),
		newStatusCommand(),
		newMemberCommand(),
		newAlarmCommand(),
		newSnapshotCommand(),
		newRecoverCommand(),
		newImportCommand(),
		newBenchCommand(),
		newChaosCommand(),
		newVersionCommand(),
	)
	addGroup(root, "Access",
		newUserCommand(),
		newRoleCommand(),
		newAuthCommand(),
	)
	addGroup(root, "Keys",
		newSetCommand(),
		newGetCommand(),
		newAddCommand(),
		newCASCommand(),
		newWaitCommand(),
		newCountCommand(),
		newDelCommand(),
		newLsCommand(),
		newWatchCommand(),
	)
	return root
}

func addGroup(root *cobra.Command, title string, commands ...*cobra.Command) {
	root.AddGroup(&cobra.Group{ID: title, Title: title + ":"})
	for _, cmd := range commands {
		cmd.GroupID = title
	}
	root.AddCommand(commands...)
}

// argsBetween is cobra.RangeArgs with an error that shows the usage line.
func argsBetween(least, most int) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		switch {
		case len(args) < least:
			return usageErrorf(cmd, "too few arguments; usage: %s", cmd.UseLine())
		case len(args) > most:
			return usageErrorf(cmd, "unexpected argument %q; usage: %s", args[most], cmd.UseLine())
		}
		return nil
	}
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
	cmd.PrintErrf("%s: %s\n", cmd.CommandPath(), escapeControls(message))
}
