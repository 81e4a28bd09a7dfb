package jobs

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/frontend/eggroll"
	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/jobs/agent"
	"github.com/muster/muster/internal/jobs/agent/task"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/interrupt"
	"github.com/muster/muster/internal/util/machine"
)

// agentFlags are the flags of "muster agent".
type agentFlags struct {
	*clikit.ClusterFlags
	cfg       agent.Config
	gpus      int
	keepBytes string
	passEnv   []string
}

func NewAgentCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "agent",
		Short: "Offer this machine to the scheduler, and run its jobs",
		Long: `Register this machine as a node, and run the jobs that are placed on it, as this
user. Jobs keep running while the cluster is out of reach.

SIGINT or SIGTERM stops them, each with its grace period, and the scheduler starts
them elsewhere. To let them finish first, use "muster node drain".`,
		Example: `  muster agent --endpoints a:2379,b:2379,c:2379
  muster agent --name gpu7 --label gpu=h100 --work-dir /scratch/muster --pass-env 'HF_*'`,
	}
	f := &agentFlags{ClusterFlags: clikit.AddClusterFlags(cmd)}
	level := serverflags.AddLogLevel(cmd, hclog.Info)
	flags := cmd.Flags()
	cfg := &f.cfg
	flags.StringVar(&cfg.Name, "name", "", "this node's `name` (default: its host name)")
	flags.IntVar(&f.gpus, "gpus", 0,
		"how many GPUs to offer (default: those in $CUDA_VISIBLE_DEVICES, else all that nvidia-smi lists)")
	flags.StringToStringVar(&cfg.Labels, "label", nil, "a `name=value` that jobs can ask for; may be repeated")
	flags.BoolVar(&cfg.AllowSharing, "allow-sharing", false,
		"let jobs that ignore a shortage share GPUs that are in use")
	clikit.AddAdvertiseFlag(flags, &cfg.Address)
	flags.DurationVar(&cfg.TTL, "node-ttl", agent.DefaultTTL,
		"how long this node may miss heartbeats before it counts as lost")
	flags.StringVar(&cfg.WorkDir, "work-dir", "",
		"the `directory` for the jobs' workspaces (default ~/.muster/agents/NAME)")
	flags.DurationVar(&cfg.KeepFor, "keep-for", agent.DefaultKeepFor,
		"how long to keep a workspace after its job has ended")
	flags.StringVar(&f.keepBytes, "keep-bytes", humanize.IBytes(agent.DefaultKeepBytes),
		"delete the oldest such workspaces beyond this `size`, but never the only copy of a job's work")
	flags.DurationVar(&cfg.RestoreWait, "restore-wait", agent.DefaultRestoreWait,
		"how long a job that moves here waits for unavailable checkpoints before it fails")
	flags.StringSliceVar(&f.passEnv, "pass-env", nil,
		"also let jobs inherit the variables whose names match this `pattern`; may be repeated")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		ctx, stop := interrupt.Context(cmd.Context())
		defer stop()
		cfg, err := f.config(ctx, cmd)
		if err != nil {
			return err
		}
		cfg.Logger = level.Logger(cmd)
		cfg.Frontends = Frontends(cfg.Logger)
		if cfg.Client, err = f.Connect(); err != nil {
			return err
		}
		defer cfg.Client.Close()
		return clikit.WithAdvice(agent.Run(ctx, cfg))
	}
	return cmd
}

// config checks the flags, and returns all of a configuration but its Client and Logger.
func (f *agentFlags) config(ctx context.Context, cmd *cobra.Command) (cfg agent.Config, err error) {
	cfg = f.cfg
	keepBytes, badSize := humanize.ParseBytes(f.keepBytes)
	badPattern := func(pattern string) bool { _, err := path.Match(pattern, ""); return err != nil }
	if problem := cmp.Or(
		clikit.Within("--gpus", f.gpus, 0, checks.MaxNodeGPUs),
		clikit.Unless(cfg.TTL >= time.Second, "--node-ttl must be at least 1s"),
		clikit.Unless(cfg.RestoreWait > 0, "--restore-wait must be above zero"),
		clikit.Unless(cfg.KeepFor >= 0, "--keep-for cannot be negative"),
		clikit.Unless(badSize == nil && int64(keepBytes) >= 0,
			"--keep-bytes %q is not a size, such as 500GiB", f.keepBytes),
		clikit.Unless(!slices.ContainsFunc(f.passEnv, badPattern), "--pass-env %q has a malformed pattern", f.passEnv),
	); problem != "" {
		return cfg, cmdtree.Usagef(cmd, "%s", problem)
	}
	cfg.KeepBytes = int64(keepBytes)
	cfg.Env = JobEnvironment(f.EndpointsOrDefault(), f.passEnv)
	cfg.CredentialFiles = []string{f.TLSOptions().KeyFile, f.PasswordFile}

	if cfg.Name == "" {
		if cfg.Name, err = os.Hostname(); err != nil {
			return cfg, fmt.Errorf("%w; give --name", err)
		}
	}
	if cfg.WorkDir == "" {
		home, err := os.UserHomeDir()
		if err != nil {
			return cfg, fmt.Errorf("%w; give --work-dir", err)
		}
		cfg.WorkDir = filepath.Join(home, ".muster", "agents", keyrange.Segment(cfg.Name))
	}
	cfg.GPUs, err = OfferedGPUs(ctx, cmd, f.gpus)
	return cfg, err
}

// JobEnvironment gives jobs the cluster's endpoints, but not the agent's credentials.
func JobEnvironment(endpoints, patterns []string) []string {
	return append(agent.Inheritable(os.Environ(), patterns), "MUSTER_ENDPOINTS="+strings.Join(endpoints, ","))
}

// OfferedGPUs applies --gpus. On a machine that shows no GPUs, it trusts the flag.
func OfferedGPUs(ctx context.Context, cmd *cobra.Command, count int) ([]string, error) {
	found, err := machine.GPUs(ctx)
	switch given := cmd.Flags().Changed("gpus"); {
	case !given && err != nil:
		return nil, fmt.Errorf("%w\nRepair the driver, or give --gpus", err)
	case !given:
		return found, nil
	case len(found) >= count:
		return found[:count], nil
	case len(found) > 0:
		return nil, cmdtree.Usagef(cmd, "--gpus is %d, but this machine shows only %d", count, len(found))
	}
	for i := range count {
		found = append(found, strconv.Itoa(i))
	}
	return found, nil
}

// Frontends returns the protocols that an agent serves to its jobs' ranks.
func Frontends(log hclog.Logger) task.Frontends {
	return task.Frontends{Proxy: tcpstore.RoundProxy{Logger: log}, RegisterEggrollStore: eggroll.RegisterStore}
}
