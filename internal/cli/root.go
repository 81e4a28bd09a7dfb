// Package cli is muster's command line: it turns flags into one call on another
// package, and that call's outcome into text and an exit status. Results go to
// stdout and all else to stderr.
package cli

import (
	"context"
	"io"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/jobs"
	"github.com/muster/muster/internal/cli/keys"
	"github.com/muster/muster/internal/cli/operator"
	"github.com/muster/muster/internal/cli/registry"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/cli/tools"
	"github.com/muster/muster/internal/cli/training"
	"github.com/muster/muster/internal/util/cmdtree"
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
		clikit.Notef(cmd, "%v", err)
	}
	clikit.FlushStderr(cmd)
	if operator.PreventsRestart(cmd, err) {
		return clikit.ExitPermanent
	}
	return clikit.ExitStatus(err)
}

// rewriteArguments rewrites the argument forms that muster accepts but the flag parser does not.
func rewriteArguments(args []string) []string {
	return serverflags.AllowSingleDash(keys.AllowNegativeAddend(args))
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
	cmdtree.Heading(root, "Run a cluster",
		tools.NewDevCommand(), clikit.WithQueuedStderr(operator.NewServeCommand()), operator.NewStatusCommand())
	cmdtree.Heading(root, "Train", training.NewRunCommand(), training.NewRdzvCommand(), training.NewBarrierCommand(),
		clikit.WithQueuedStderr(training.NewProxyCommand()), training.NewSidecarCommand())
	cmdtree.Heading(root, "Read and write keys",
		keys.NewSetCommand(), keys.NewGetCommand(), keys.NewAddCommand(), keys.NewCASCommand(), keys.NewDelCommand(),
		keys.NewLsCommand(), keys.NewCountCommand(), keys.NewWaitCommand(), keys.NewWatchCommand())
	cmdtree.Heading(root, "Register servers and workers", registry.NewRegisterCommand(), registry.NewTrialCommand())
	cmdtree.Heading(root, "Queue jobs", jobs.NewJobCommand(), clikit.WithQueuedStderr(jobs.NewAgentCommand()),
		jobs.NewNodeCommand(), jobs.NewTeamCommand())
	cmdtree.Heading(root, "Maintain a cluster", operator.NewMemberCommand(), operator.NewSnapshotCommand(),
		operator.NewAlarmCommand(), operator.NewRecoverCommand(), operator.NewImportCommand())
	cmdtree.Heading(root, "Control access", operator.NewAuthCommand(), operator.NewUserCommand(),
		operator.NewRoleCommand())
	cmdtree.Heading(root, "Test a cluster", tools.NewChaosCommand(), tools.NewBenchCommand())
	root.AddCommand(newVersionCommand())
	return cmdtree.Finish(root)
}

// Arguments returns the arguments for Main, given those of the process. Under
// the name etcd, the program is `muster serve`.
func Arguments(process []string) []string {
	if filepath.Base(process[0]) == "etcd" {
		return append([]string{"serve"}, process[1:]...)
	}
	return process[1:]
}
