package cli

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/membership"
	"github.com/muster/muster/internal/member"
)

// elasticRestarts is the default of --max-restarts for a job of varying size,
// which could not outlive a node without any.
const elasticRestarts = 3

func newRunCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [flags] -- COMMAND...",
		Short: "Run this node's ranks of a training job",
		Long: `Join a job's other nodes, and run COMMAND once for each rank with torchrun's
environment. The job carries on through the death of a cluster member, and with
--max-restarts through that of a rank or a node. Run the same command on each node.

With --nnodes 1 and no endpoints, no cluster is needed. Under Slurm, Open MPI, a
Kubernetes indexed job or Philly, flags that are left out come from the environment.`,
		Example: `  muster run --nproc-per-node 2 -- python train.py
  muster run --endpoints a:2379,b:2379,c:2379 --rdzv-id llama --nnodes 2:4 --nproc-per-node 8 -- python train.py`,
		DisableFlagsInUseLine: true,
	}
	cmd.Flags().SetInterspersed(false)
	flags := addNodeFlags(cmd)
	var job launch.Config
	cmd.Flags().StringVar(&job.LogDir, "log-dir", "", "also write each rank's output to a file in this `directory`")
	cmd.Flags().DurationVar(&job.ShutdownGrace, "shutdown-grace", 30*time.Second, "how long ranks have to exit before they are killed")

	cmd.RunE = func(cmd *cobra.Command, args []string) (err error) {
		if job.RankEnv, err = flags.discover(cmd); err != nil {
			return err
		}
		if job.Node, err = flags.config(cmd); err != nil {
			return err
		}
		if err := checkCommand(cmd, args); err != nil {
			return err
		}
		signals, release := launch.CatchSignals()
		defer release()
		endpoints, disconnect, err := flags.attach(cmd.Context(), &job.Node)
		if err != nil {
			return err
		}
		defer disconnect()

		job.Command, job.Signals = args, signals
		job.Env = append(os.Environ(), flags.childEnv(endpoints)...)
		job.Stdin, _ = cmd.InOrStdin().(*os.File)
		job.Stdout, job.Stderr = cmd.OutOrStdout(), cmd.ErrOrStderr()
		return jobResult(launch.Run(cmd.Context(), job))
	}
	return cmd
}

// jobResult gives a job's result its exit status.
func jobResult(err error) error {
	if _, failed := errors.AsType[*membership.JobError](err); failed {
		return exitError{err, exitNo}
	}
	if stopped, ok := errors.AsType[launch.Interrupted](err); ok {
		return exitError{err, 128 + int(stopped.Signal)}
	}
	return withAdvice(err)
}

// checkCommand finds a mistyped command before it costs the other nodes a restart.
func checkCommand(cmd *cobra.Command, command []string) error {
	if len(command) == 0 {
		return usageErrorf(cmd, "there is no command to run; usage: %s", cmd.UseLine())
	}
	_, err := exec.LookPath(command[0])
	if err != nil && strings.HasSuffix(command[0], ".py") {
		return fmt.Errorf("%w; name the interpreter too, as in: python %s", err, command[0])
	}
	return err
}

// nodeFlags are the flags that describe a node and its run.
type nodeFlags struct {
	*clusterFlags
	cfg                                 membership.Config
	nnodes, store, address, healthCheck string
	nodeRank                            int
	level                               *logLevel
}

func addNodeFlags(cmd *cobra.Command) *nodeFlags {
	f := &nodeFlags{clusterFlags: addClusterFlags(cmd), level: addLogLevelFlag(cmd, hclog.Warn)}
	flags, cfg := cmd.Flags(), &f.cfg
	flags.SetNormalizeFunc(func(_ *pflag.FlagSet, name string) pflag.NormalizedName {
		return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-")) // torchrun takes both
	})
	flags.StringVar(&cfg.RunID, "rdzv-id", "", "the job's `name`, the same on all its nodes; optional with --nnodes 1")
	flags.StringVar(&f.nnodes, "nnodes", "1", "how many nodes the job has: a number, or `MIN:MAX`")
	cfg.Ranks = 1
	flags.Var((*rankCount)(&cfg.Ranks), "nproc-per-node", "how many ranks this node runs: a `number`, or one for each gpu or cpu; auto is gpu if there is one")
	flags.IntVar(&f.nodeRank, "node-rank", 0, "this node's place among the nodes (default: by host name)")
	flags.StringVar(&cfg.Host, "node-name", "", "what to call this node (default: its host name)")
	flags.IntVar(&cfg.NodeMultiple, "node-multiple", 1, "keep the number of nodes a multiple of this")
	flags.IntVar(&cfg.MaxRestarts, "max-restarts", 0,
		fmt.Sprintf("how often a failed rank or lost node may restart the job (default 0, or %d if MIN is below MAX)", elasticRestarts))
	flags.StringVar(&f.store, "store", "rank0", "whose proxy the ranks use as their store: rank0's node, or the local one")
	flags.StringVar(&f.address, "advertise-addr", "", "the `IP` address at which other nodes reach this one (default: the one that reaches the cluster)")
	flags.StringVar(&f.healthCheck, "health-check", "", "a shell `command` to run before each round; while it fails, this node sits out")
	flags.DurationVar(&cfg.LastCall, "last-call", 10*time.Second, "how long to wait for more nodes once there are MIN")
	flags.DurationVar(&cfg.JoinTimeout, "join-timeout", 10*time.Minute, "how long to wait for MIN nodes")
	flags.DurationVar(&cfg.TTL, "node-ttl", 30*time.Second, "how long this node may go unheard before it counts as lost")
	flags.DurationVar(&cfg.ProgressTimeout, "progress-timeout", 0, "end the round when a rank has not touched $MUSTER_PROGRESS_FILE for this long")
	flags.DurationVar(&cfg.ClusterTimeout, "cluster-timeout", time.Minute, "how long to wait for a cluster that is out of reach, at the start and the end of the job")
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
	if f.address != "" {
		cfg.Address, err = netip.ParseAddr(strings.Trim(f.address, "[]"))
	}
	if problem := cmp.Or(
		unless(minErr == nil && maxErr == nil && 1 <= cfg.MinNodes && cfg.MinNodes <= cfg.MaxNodes,
			"--nnodes %q is neither a positive number nor MIN:MAX with MIN at most MAX", f.nnodes),
		within("--nnodes", cfg.MaxNodes, 1, 1<<16),
		within("--nproc-per-node", cfg.Ranks, 1, 1<<10),
		within("--node-rank", f.nodeRank, 0, 1<<16),
		unless(cfg.NodeMultiple > 0 && cfg.MaxNodes/cfg.NodeMultiple*cfg.NodeMultiple >= cfg.MinNodes,
			"no multiple of %d, the --node-multiple, lies within --nnodes %s", cfg.NodeMultiple, f.nnodes),
		within("--max-restarts", cfg.MaxRestarts, 0, 1<<31-1),
		unless(cfg.RunID != "" || cfg.MaxNodes == 1, "--rdzv-id is needed, so that the job's nodes can find each other"),
		unless(f.store == "rank0" || f.store == "local", "--store %q is neither rank0 nor local", f.store),
		unless(err == nil && !cfg.Address.IsUnspecified(), "--advertise-addr %q is not the IP address of a host", f.address),
		unless(cfg.TTL >= time.Second, "--node-ttl must be at least 1s"),
		unless(cfg.JoinTimeout > 0 && cfg.ClusterTimeout > 0, "--join-timeout and --cluster-timeout must be positive"),
		unless(cfg.LastCall >= 0 && cfg.ProgressTimeout >= 0, "--last-call and --progress-timeout cannot be negative"),
	); problem != "" {
		return cfg, usageErrorf(cmd, "%s", problem)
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
	cfg.Notify = func(message string) { notef(cmd, "%s", message) }
	cfg.Logger = f.level.logger(cmd)
	if cfg.Host == "" {
		cfg.Host, err = os.Hostname()
	}
	return cfg, err
}

// unless returns a complaint if ok is false.
func unless(ok bool, format string, args ...any) string {
	if ok {
		return ""
	}
	return fmt.Sprintf(format, args...)
}

func within(flag string, n, least, most int) string {
	return unless(least <= n && n <= most, "%s is %d, but must be from %d to %d", flag, n, least, most)
}

// attach sets cfg.Client. A job of one node that names no cluster gets a member
// of its own.
func (f *nodeFlags) attach(ctx context.Context, cfg *membership.Config) (endpoints []string, disconnect func(), err error) {
	endpoints, stopMember := f.endpointsOrDefault(), func() {}
	if len(f.namedEndpoints()) == 0 && cfg.MaxNodes == 1 {
		if endpoints, stopMember, err = startEmbedded(ctx); err != nil {
			return nil, nil, fmt.Errorf("start the embedded member: %w", err)
		}
	}
	connected, err := f.newClient(endpoints)
	if err != nil {
		stopMember()
		return nil, nil, err
	}
	cfg.Client = connected.WithPrefix(f.path())
	return endpoints, func() {
		_ = connected.Close()
		stopMember()
	}, nil
}

func startEmbedded(ctx context.Context) (endpoints []string, stop func(), err error) {
	dir, err := os.MkdirTemp("", "muster-run-")
	if err != nil {
		return nil, nil, err
	}
	var members []*member.Member
	stop = func() {
		_ = member.CloseAll(members) // its data is of no more use
		_ = os.RemoveAll(dir)
	}
	configs, err := member.Loopback(ctx, 1, 0, dir)
	if err == nil {
		members, err = member.StartAll(ctx, configs)
	}
	if err != nil {
		stop()
		return nil, nil, err
	}
	return member.URLs(members[0].Endpoints()), stop, nil
}
