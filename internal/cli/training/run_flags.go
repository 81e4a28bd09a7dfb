package training

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/frontend/tcpstore"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/util/cmdtree"
)

// elasticRestarts is the default of --max-restarts for a job of varying size,
// which could not outlive a node without any.
const elasticRestarts = 3

// addGraceFlag returns a function to call once the flags are parsed.
func addGraceFlag(cmd *cobra.Command) func() launch.Grace {
	usual := cmd.Flags().Duration("shutdown-grace", 30*time.Second,
		"how long ranks have to exit before they are killed; unless it is given, a scheduler sets the limit after "+
			"SIGTERM")
	return func() launch.Grace {
		scheduled := cmp.Or(os.Getenv("SLURM_JOB_ID"), os.Getenv("KUBERNETES_SERVICE_HOST"),
			os.Getenv("MUSTER_JOB_ID")) != ""
		return launch.Grace{Usual: *usual, Scheduled: scheduled && !cmd.Flags().Changed("shutdown-grace")}
	}
}

// nodeFlags are the flags that describe a node and its run.
type nodeFlags struct {
	*clikit.ClusterFlags
	cfg                        membership.Config
	nnodes, store, healthCheck string
	nodeRank                   int
	level                      *serverflags.LogLevel
}

func addNodeFlags(cmd *cobra.Command) *nodeFlags {
	f := &nodeFlags{ClusterFlags: clikit.AddPrefixedFlags(cmd), level: serverflags.AddLogLevel(cmd, hclog.Warn)}
	flags, cfg := cmd.Flags(), &f.cfg
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-")) // torchrun takes both
	})
	flags.StringVar(&cfg.RunID, "rdzv-id", "", "the run's `id`, the same on all its nodes; optional with --nnodes 1")
	flags.StringVar(&f.nnodes, "nnodes", "1", "how many nodes the job has: a number, or `MIN:MAX`")
	cfg.Ranks = 1
	flags.Var((*rankCount)(&cfg.Ranks), "nproc-per-node",
		"how many ranks this node runs: a `number`, or one for each gpu or cpu; auto is gpu if there is one")
	flags.IntVar(&f.nodeRank, "node-rank", 0, "this node's place among the nodes (default: by host name)")
	flags.StringVar(&cfg.Host, "node-name", "", "this node's `name` in reports (default: its host name)")
	flags.IntVar(&cfg.NodeMultiple, "node-multiple", 1, "keep the number of nodes a multiple of this")
	flags.IntVar(&cfg.MaxRestarts, "max-restarts", 0,
		fmt.Sprintf("how often a failed rank or lost node may restart the job (default 0, or %d if MIN is below MAX)",
			elasticRestarts))
	flags.StringVar(&f.store, "store", "rank0",
		"whose `proxy` the ranks use as their store: that of rank0's node, or the local one")
	cmdtree.CompleteFlag(cmd, "store", cmdtree.Words("rank0", "local"))
	cmdtree.CompleteFlag(cmd, "nproc-per-node", cmdtree.Words("gpu", "cpu", "auto"))
	cmdtree.CompleteFlag(cmd, "rdzv-id", f.Complete(clikit.RunIDs))
	clikit.AddAdvertiseFlag(flags, &cfg.Address)
	flags.StringVar(&f.healthCheck, "health-check", "",
		"a shell `command` to run before each round; while it fails, this node sits out")
	flags.DurationVar(&cfg.LastCall, "last-call", 10*time.Second, "how long to wait for more nodes once there are MIN")
	flags.DurationVar(&cfg.JoinTimeout, "join-timeout", 10*time.Minute, "how long to wait for MIN nodes")
	flags.DurationVar(&cfg.TTL, "node-ttl", 30*time.Second,
		"how long this node may miss heartbeats before it counts as lost")
	flags.DurationVar(&cfg.ProgressTimeout, "progress-timeout", 0,
		"end the round when a rank has not touched $MUSTER_PROGRESS_FILE for this long (default: never)")
	flags.DurationVar(&cfg.ClusterTimeout, "cluster-timeout", time.Minute,
		"how long to wait for a cluster that is out of reach, at the start and the end of the job")
	return f
}

// config checks the flags, and returns all of a configuration but its Client.
func (f *nodeFlags) config(cmd *cobra.Command) (cfg membership.Config, err error) {
	cfg = f.cfg
	least, most, ranged := strings.Cut(f.nnodes, ":")
	if !ranged {
		most = least
	}
	var minErr, maxErr error
	cfg.MinNodes, minErr = strconv.Atoi(least)
	cfg.MaxNodes, maxErr = strconv.Atoi(most)
	if problem := cmp.Or(
		clikit.Unless(minErr == nil && maxErr == nil && 1 <= cfg.MinNodes && cfg.MinNodes <= cfg.MaxNodes,
			"--nnodes %q is neither a positive number nor MIN:MAX with MIN at most MAX", f.nnodes),
		clikit.Within("--nnodes", cfg.MaxNodes, 1, 1<<16),
		clikit.Within("--nproc-per-node", cfg.Ranks, 1, 1<<10),
		clikit.Within("--node-rank", f.nodeRank, 0, 1<<16),
		clikit.Unless(cfg.NodeMultiple > 0 && cfg.MaxNodes/cfg.NodeMultiple*cfg.NodeMultiple >= cfg.MinNodes,
			"no multiple of %d, the --node-multiple, lies within --nnodes %s", cfg.NodeMultiple, f.nnodes),
		clikit.Within("--max-restarts", cfg.MaxRestarts, 0, 1<<31-1),
		clikit.Unless(cfg.RunID != "" || cfg.MaxNodes == 1,
			"--rdzv-id is needed, so that the job's nodes can find each other"),
		clikit.Unless(f.store == "rank0" || f.store == "local", "--store %q is neither rank0 nor local", f.store),
		clikit.Unless(cfg.TTL >= time.Second, "--node-ttl must be at least 1s"),
		clikit.Unless(cfg.JoinTimeout > 0 && cfg.ClusterTimeout > 0,
			"--join-timeout and --cluster-timeout must be positive"),
		clikit.Unless(cfg.LastCall >= 0 && cfg.ProgressTimeout >= 0,
			"--last-call and --progress-timeout cannot be negative"),
	); problem != "" {
		return cfg, cmdtree.Usagef(cmd, "%s", problem)
	}

	cfg.RunID = cmp.Or(cfg.RunID, "run-"+strings.ToLower(rand.Text()[:10]))
	cfg.LocalStore = f.store == "local"
	if cmd.Flags().Changed("node-rank") {
		cfg.NodeRank = &f.nodeRank
	}
	if !cmd.Flags().Changed("max-restarts") && cfg.MinNodes < cfg.MaxNodes {
		cfg.MaxRestarts = elasticRestarts
	}
	if f.healthCheck != "" {
		cfg.HealthCheck = launch.ShellCheck(f.healthCheck, cfg.JoinTimeout)
	}
	cfg.Notify = clikit.Notifier(cmd)
	cfg.Proxy = tcpstore.RoundProxy{Logger: f.level.Logger(cmd)}
	if cfg.Host == "" {
		cfg.Host, err = os.Hostname()
	}
	return cfg, err
}
