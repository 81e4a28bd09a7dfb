// Package training has the commands that start and inspect training runs: run, rdzv, barrier, proxy and sidecar.
package training

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/server/member"
)

func NewRunCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND...",
		Short: "Run this node's ranks of a training job",
		Long: `Join a job's other nodes, and run COMMAND once for each rank with torchrun's
environment. The job carries on through the death of a cluster member, and with
--max-restarts through that of a rank or a node. Run the same command on each node.

With --nnodes 1 and no endpoints, no cluster is needed. Under Slurm, Open MPI, a
Kubernetes indexed job, Kubeflow or Philly, flags that are left out come from the
environment.`,
		Example: `  muster run --nproc-per-node 2 -- python train.py
  muster run --endpoints a:2379,b:2379,c:2379 --rdzv-id llama --nnodes 2:4 --nproc-per-node 8 -- python train.py`,
		ValidArgsFunction:     cmdtree.Files,
		DisableFlagsInUseLine: true,
	}
	cmd.Flags().SetInterspersed(false)
	flags := addNodeFlags(cmd)
	var job launch.Config
	cmd.Flags().StringVar(&job.LogDir, "log-dir", "", "also write each rank's output to a file in this `directory`")
	grace := addGraceFlag(cmd)

	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		job.Stdout, job.Stderr = cmd.OutOrStdout(), clikit.QueueStderr(cmd)
		if job.RankEnv, err = flags.discover(cmd); err != nil {
			return err
		}
		if job.Node, err = flags.config(cmd); err != nil {
			return err
		}
		if err := clikit.CheckCommand(cmd, args); err != nil {
			return err
		}
		signals, release := launch.CatchSignals()
		defer release()
		endpoints, disconnect, err := flags.attach(cmd.Context(), &job.Node)
		if err != nil {
			return err
		}
		defer disconnect()

		job.Command, job.Signals, job.Grace = args, signals, grace()
		job.Env = append(os.Environ(), flags.ChildEnv(endpoints)...)
		job.Stdin, _ = cmd.InOrStdin().(*os.File)
		return jobResult(launch.Run(cmd.Context(), job))
	}
	return cmd
}

// jobResult gives a job's result its exit status.
func jobResult(err error) error {
	if _, failed := errors.AsType[*membership.JobError](err); failed {
		return clikit.WithStatus(clikit.ExitNo, err)
	}
	if stopped, ok := errors.AsType[launch.Interrupted](err); ok {
		return clikit.WithStatus(128+int(stopped.Signal), err)
	}
	return clikit.WithAdvice(err)
}

// attach sets cfg.Client. A job of one node that names no cluster gets a member
// of its own.
func (f *nodeFlags) attach(
	ctx context.Context, cfg *membership.Config,
) (endpoints []string, disconnect func(), err error) {
	endpoints, stopMember := f.EndpointsOrDefault(), func() {}
	if len(f.NamedEndpoints()) == 0 && cfg.MaxNodes == 1 {
		embedded, stop, err := member.StartTemporary(ctx)
		if err != nil {
			return nil, nil, fmt.Errorf("start the embedded member: %w", err)
		}
		clikit.NoteOtherUsers(cfg.Notify)
		endpoints, stopMember = member.URLs(embedded.Endpoints()), func() { _ = stop() } // its data is of no more use
	}
	connected, err := f.NewClient(endpoints)
	if err != nil {
		stopMember()
		return nil, nil, err
	}
	cfg.Client = connected.WithPrefix(f.Path())
	return endpoints, func() {
		_ = connected.Close()
		stopMember()
	}, nil
}
