package tools

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/tools/chaos"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/schedule"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/interrupt"
	"github.com/muster/muster/internal/util/safetext"
	"github.com/muster/muster/internal/util/textfile"
)

// A run's history is kept in memory. It is far smaller with a COMMAND, so such a run may be longer.
const maxChaosLength, maxChaosCommandLength = 10 * time.Minute, 24 * time.Hour

type chaosFlags struct {
	config             chaos.Config
	command            chaos.Command
	duration           time.Duration
	file, server, page string
	list               bool
}

func NewChaosCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "chaos [flags] [-- COMMAND...]",
		Short: "Break a throwaway cluster, and check its guarantees",
		Long: `Start a cluster on loopback, kill, freeze, partition and starve it under load, and
check what its clients saw. It needs no root, and touches no other cluster.

With a COMMAND, run that under the faults instead, with MUSTER_ENDPOINTS set.

A seed replays the schedule of faults, not the timing. The exit status is 0 only
if every check passes: one that is inconclusive does not.`,
		Example: `  muster chaos --duration 30s
  muster chaos --members 5 --seed 7
  muster chaos --schedule faults.yaml
  muster chaos --server-binary etcd
  muster chaos -- muster run --nnodes 1 --nproc-per-node 2 -- python train.py`,
		ValidArgsFunction:     cmdtree.Files,
		Args:                  cobra.ArbitraryArgs,
		DisableFlagsInUseLine: true,
	}
	f := &chaosFlags{}
	flags := cmd.Flags()
	flags.DurationVar(&f.duration, "duration", 30*time.Second,
		"the length of the random schedule, not counting recoveries")
	flags.Uint64Var(&f.config.Seed, "seed", 0, "generate the schedule from this `number` (default: a new one)")
	flags.StringVar(&f.file, "schedule", "", "read the schedule from this YAML `file`")
	flags.BoolVar(&f.list, "list-faults", false, "list the faults that a schedule can name")
	flags.IntVar(&f.config.Members, "members", 3, "the size of the cluster: 3 or 5")
	serverflags.AddLogStore(cmd, &f.config.LogStore, ` "wal"`)
	cmdtree.CompleteFlag(cmd, "members", cmdtree.Words("3", "5"))
	flags.StringVar(&f.server, "server-binary", "", "test this etcd `program` in place of muster")
	flags.DurationVar(&f.config.RecoveryTimeout, "recovery-timeout", chaos.DefaultRecoveryTimeout,
		"fail if the cluster takes longer to start, or to recover from a fault")
	flags.BoolVar(&f.config.Checkpoints, "checkpoints", false,
		"add jobs that write checkpoints while their agents and storage fail")
	flags.StringVar(&f.page, "report", "muster-chaos.html", "write the report to this `file`; empty for none")
	clikit.AddJSONFlag(cmd)
	flags.DurationVar(&f.command.Timeout, "timeout", 10*time.Minute, "how long COMMAND may run after the last fault")
	flags.BoolVar(&f.command.Service, "service", false,
		"COMMAND is not meant to end, and survives if it outlasts the faults")
	cmdtree.Exclusive(cmd, "list-faults", "json")

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if f.list {
			var rows [][]string
			for _, fault := range chaos.Faults(f.server != "") {
				rows = append(rows, []string{fault.Name, fault.About})
			}
			return clikit.PrintTable(cmd, rows)
		}
		if err := f.check(cmd, args); err != nil {
			return err
		}
		if err := f.resolve(cmd, args); err != nil {
			return err
		}
		clikit.NoteOtherUsers(clikit.Notifier(cmd))
		return f.run(cmd, args)
	}
	return cmd
}

func (f *chaosFlags) check(cmd *cobra.Command, args []string) error {
	switch given := cmd.Flags().Changed; {
	case len(args) > 0 && cmd.ArgsLenAtDash() != 0:
		return cmdtree.Usagef(cmd, "unexpected argument %q; put -- before a command", args[0])
	case len(args) == 0 && (cmd.ArgsLenAtDash() == 0 || given("timeout") || given("service")):
		return cmdtree.Usagef(cmd, "give a command after --; without one, --timeout and --service do not apply")
	case f.config.Members != 3 && f.config.Members != 5:
		return cmdtree.Usagef(cmd, "--members is %d, but must be 3 or 5", f.config.Members)
	case f.config.LogStore != "" && f.server != "":
		return cmdtree.Usagef(cmd, "--log-store is muster's, and does not go with --server-binary")
	case f.config.Checkpoints && f.server != "":
		return cmdtree.Usagef(cmd, "--checkpoints needs muster's scheduler, and does not go with --server-binary")
	case f.file != "" && given("duration"):
		return cmdtree.Usagef(cmd, "--schedule sets its own length, so leave out --duration")
	case f.duration <= 0 || f.config.RecoveryTimeout <= 0 || f.command.Timeout <= 0:
		return cmdtree.Usagef(cmd, "--duration, --recovery-timeout and --timeout must be more than zero")
	}
	return nil
}

// resolve completes the configuration.
func (f *chaosFlags) resolve(cmd *cobra.Command, args []string) (err error) {
	c := &f.config
	limit := maxChaosLength
	if c.Etcd = f.server != ""; c.Etcd {
		c.Binary, err = exec.LookPath(f.server)
	} else {
		c.Binary, err = os.Executable()
	}
	if err != nil {
		return fmt.Errorf("cannot run the server: %w", err)
	}
	if len(args) > 0 {
		if _, err := exec.LookPath(args[0]); err != nil {
			return fmt.Errorf("cannot run the command: %w", err)
		}
		f.command.Args, f.command.Stdout, f.command.Stderr = args, cmd.OutOrStdout(), cmd.ErrOrStderr()
		if c.Command, limit = &f.command, maxChaosCommandLength; clikit.WantsJSON(cmd) {
			f.command.Stdout = f.command.Stderr
		}
	}
	if !cmd.Flags().Changed("seed") {
		if err := cmd.Flags().Set("seed", fmt.Sprint(rand.N(1_000_000))); err != nil {
			return err
		}
	}
	if f.file != "" {
		if c.Schedule, err = readSchedule(f.file, c.Etcd); err != nil {
			return fmt.Errorf("schedule %s: %w", f.file, err)
		}
		f.duration = c.Schedule.Length()
	}
	if f.duration > limit {
		return cmdtree.Usagef(cmd,
			"a run of %v is longer than the limit of %v; for more, run one seed after another", f.duration, limit)
	}
	if f.file == "" {
		c.Schedule = schedule.Draw(c.Seed, f.duration, chaos.Faults(c.Etcd))
	}
	return nil
}

func readSchedule(path string, etcd bool) (schedule.Schedule, error) {
	text, err := textfile.Read(path, textfile.MiB)
	if err != nil {
		return nil, err
	}
	return schedule.Parse(text, etcd)
}

func (f *chaosFlags) run(cmd *cobra.Command, args []string) (err error) {
	ctx, stop := interrupt.Context(cmd.Context())
	defer stop()
	if err := f.checkPage(); err != nil {
		return fmt.Errorf("cannot write the report: %w; choose another --report", err)
	}
	if f.config.Dir, err = os.MkdirTemp("", "muster-chaos-"); err != nil {
		return err
	}
	clikit.Notef(cmd, "seed %d: %d faults on %d members, over %v and their recoveries",
		f.config.Seed, len(f.config.Schedule), f.config.Members, f.duration)
	f.config.Notify = func(event chaos.Event) { cmd.PrintErrln(safetext.Lines(event.String())) }
	result, err := chaos.Run(ctx, f.config)
	if err != nil {
		return errors.Join(err, os.RemoveAll(f.config.Dir))
	}

	replay := replayLine(cmd, args)
	err = errors.Join(printVerdict(cmd, result), f.writePage(cmd, result, replay))
	if result.Verdict() == check.Pass {
		return errors.Join(err, os.RemoveAll(f.config.Dir))
	}
	return clikit.WithStatus(clikit.ExitNo, errors.Join(err,
		fmt.Errorf("the members' logs and data are in %s\nTo repeat the schedule: %s", f.config.Dir, replay)))
}
