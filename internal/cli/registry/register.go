// Package registry has the commands that register servers and workers: register and trial.
package registry

import (
	"cmp"
	"context"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/launch"
	"github.com/muster/muster/internal/launch/ranks"
	"github.com/muster/muster/internal/registry/register"
	"github.com/muster/muster/internal/util/cmdtree"
)

type registerFlags struct {
	*clikit.ClusterFlags
	cfg            register.Config
	health         register.Health
	unique         bool
	clusterTimeout time.Duration
}

func NewRegisterCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "register KEY VALUE [flags] -- COMMAND...",
		Short: "Keep a key while a command is alive and healthy",
		Long: `Run COMMAND, and keep KEY under a lease while it lives and its --health URL answers.
The key comes back if its lease was lost. {ip} in VALUE becomes the address from which
this host reaches the cluster. Signals are passed on, and the exit status is COMMAND's.`,
		Example: `  muster register --unique $USER/ppo/trial1/gen_servers '{ip}:30000' \
    --health http://127.0.0.1:30000/health -- python -m sglang.launch_server --host 0.0.0.0 --port 30000`,
		Args:                  cobra.ArbitraryArgs,
		DisableFlagsInUseLine: true,
	}
	f, flags := &registerFlags{ClusterFlags: clikit.AddPrefixedFlags(cmd)}, cmd.Flags()
	flags.DurationVar(&f.cfg.TTL, "ttl", 10*time.Second, "how long the key outlives this process or its host")
	flags.BoolVar(&f.unique, "unique", false, "add a random last segment to KEY")
	flags.StringVar(&f.health.URL, "health", "", "keep the key only while a GET of this `url` is answered with 2xx")
	flags.IntVar(&f.health.Tolerated, "health-failures", 3,
		"how many health checks in a row may fail before the next failure removes the key")
	flags.DurationVar(&f.health.Interval, "health-interval", time.Second, "the pause between health checks")
	flags.DurationVar(&f.health.Timeout, "health-timeout", 5*time.Second, "how long one health check may take")
	flags.DurationVar(&f.cfg.ShutdownGrace, "shutdown-grace", 30*time.Second,
		"how long COMMAND has to exit after a signal, before it is killed")
	flags.DurationVar(&f.clusterTimeout, "cluster-timeout", time.Minute,
		"how long to wait for the cluster before COMMAND is started")
	cmdtree.Require(cmd, func([]string) bool { return cmd.ArgsLenAtDash() == 2 },
		"give KEY and VALUE, then -- and the command")
	cmd.ValidArgsFunction = func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
		if len(args) >= 2 {
			return cmdtree.Files(cmd, args, typed)
		}
		return cmdtree.Positions(f.Complete(clikit.KeyNames))(cmd, args, typed)
	}

	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		cfg, err := f.config(cmd, args)
		if err != nil {
			return err
		}
		if cfg.Client, err = f.Connect(); err != nil {
			return err
		}
		defer cfg.Client.Close()
		defer clikit.NoteOutages(cmd, cfg.Client)()
		if err := f.checkCluster(cmd, &cfg); err != nil {
			return clikit.WithAdvice(err)
		}
		signals, release := launch.CatchSignals()
		defer release()
		cfg.Signals = signals
		if status := register.Run(cmd.Context(), cfg); status != clikit.ExitDone {
			return clikit.ExitErrorf(status, "")
		}
		return nil
	}
	return cmd
}

// config checks the command line, and returns all of a configuration but its Client and Signals.
func (f *registerFlags) config(cmd *cobra.Command, args []string) (register.Config, error) {
	const shortestTTL = request.MinLeaseTTLMillis * time.Millisecond
	cfg, checked := f.cfg, cmd.Flags().Changed("health")
	target, err := url.Parse(f.health.URL)
	tuned := cmd.Flags().Changed("health-failures") || cmd.Flags().Changed("health-interval") ||
		cmd.Flags().Changed("health-timeout")
	if problem := cmp.Or(
		clikit.Unless(cfg.TTL >= shortestTTL, "--ttl must be at least %v", shortestTTL),
		clikit.Unless(!checked || err == nil && (target.Scheme == "http" || target.Scheme == "https") &&
			target.Hostname() != "",
			"--health %q is not a URL such as http://127.0.0.1:8000/health", f.health.URL),
		clikit.Unless(checked || !tuned, "the --health-* flags need a --health URL"),
		clikit.Unless(f.health.Tolerated >= 0 && cfg.ShutdownGrace >= 0,
			"--health-failures and --shutdown-grace cannot be negative"),
		clikit.Unless(min(f.health.Interval, f.health.Timeout, f.clusterTimeout) > 0,
			"--health-interval, --health-timeout and --cluster-timeout must be positive"),
	); problem != "" {
		return cfg, cmdtree.Usagef(cmd, "%s", problem)
	}
	if cfg.Key, cfg.Value = args[0], args[1]; cfg.Key == "" {
		return cfg, cmdtree.Usagef(cmd, "KEY is empty")
	}
	if f.unique {
		cfg.Key = register.Unique(cfg.Key)
	}
	if checked {
		cfg.Health = &f.health
	}
	cfg.Process = ranks.Spec{
		Command: args[2:], Env: append(os.Environ(), f.CredentialEnv()...), Stdout: cmd.OutOrStdout(),
		Stderr: clikit.QueueStderr(cmd),
	}
	cfg.Process.Stdin, _ = cmd.InOrStdin().(*os.File)
	cfg.Notify = func(format string, args ...any) { clikit.Notef(cmd, format, args...) }
	return cfg, clikit.CheckCommand(cmd, cfg.Process.Command)
}

// checkCluster expands {ip}, and finds a wrong endpoint or key before a server is
// started that nobody would hear of.
func (f *registerFlags) checkCluster(cmd *cobra.Command, cfg *register.Config) error {
	ctx, cancel := context.WithTimeout(cmd.Context(), f.clusterTimeout)
	defer cancel()
	if _, err := cfg.Client.Do(ctx, ops.Batch(ops.Stat([]byte(cfg.Key)))); err != nil ||
		!strings.Contains(cfg.Value, "{ip}") {
		return err
	}
	ip, err := cfg.Client.LocalAddr(ctx)
	if err != nil {
		return err
	}
	if ip.IsLoopback() {
		clikit.Notef(cmd, "{ip} is %v, which other hosts cannot reach, because the endpoint is on loopback", ip)
	}
	cfg.Value = register.ExpandIP(cfg.Value, ip)
	return nil
}
