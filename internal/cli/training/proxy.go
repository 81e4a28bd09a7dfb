package training

import (
	"context"
	"errors"
	"strings"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/frontend/proxy"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/interrupt"
	"github.com/muster/muster/internal/util/machine"
)

func NewProxyCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "proxy [--torch ADDR --namespace NS] [--listen ADDR]",
		Short: "Serve clients that cannot change servers, on their own host",
		Long: `Serve clients that cannot change servers, on their own host.

The proxy keeps its clients' connections open while it moves between members, and
applies each of their writes once. 'muster run' brings its own.

Once authentication is on, callers of --listen act by their own tokens. Callers of
--torch can carry none, so they act as the proxy's user, within the namespace.`,
		Example: `  muster proxy --torch 127.0.0.1:29400 --namespace job-42   # PyTorch's TCPStore
  muster proxy --listen 127.0.0.1:4670                      # etcd's API and Eggroll's`,
		Args:                  cmdtree.Args(0, 0),
		DisableFlagsInUseLine: true,
	}
	var cfg proxy.Config
	cmd.Flags().StringVar(&cfg.TorchAddr, "torch", "", "serve PyTorch's TCPStore at this `host:port`")
	cmd.Flags().StringVar(&cfg.Namespace, "namespace", "",
		"the `name` below which the TCPStore's keys are kept: new for each job, the same on all its hosts")
	allowed := cmd.Flags().StringSlice("torch-allow", nil,
		"let these other hosts use --torch, as IP `addresses` or CIDR networks")
	cmd.Flags().StringVar(&cfg.RPCAddr, "listen", "",
		"serve etcd's API and Eggroll's at this `host:port`, or with TLS at https://host:port")
	cmd.Flags().StringVar(&cfg.MetricsAddr, "listen-metrics", "",
		"serve /metrics and /health, and nothing more, at this `host:port`")
	limits := serverflags.AddPortLimits(cmd.Flags())
	cmd.Flags().BoolVar(&cfg.LendIdentity, "lend-identity", false,
		"let callers of --listen that have no token act as the proxy's user, within --prefix")
	cmd.Flags().BoolVar(&cfg.AllowOpenJobs, "unsafe-open-jobs", false,
		"take Eggroll's jobs although other hosts can reach --listen and need no token")
	serverflags.AddHostWhitelist(cmd.Flags(), &cfg.HostWhitelist)
	cluster := clikit.AddPrefixedFlags(cmd)
	level := serverflags.AddLogLevel(cmd, hclog.Info)
	port := serverflags.AddProxyTLS(cmd)
	profiles := serverflags.AddPprof(cmd)

	cmd.RunE = func(cmd *cobra.Command, _ []string) (err error) {
		switch {
		case cfg.TorchAddr == "" && cfg.RPCAddr == "":
			return cmdtree.Usagef(cmd, "nothing to serve: give --torch, --listen or both")
		case cfg.LendIdentity && cfg.RPCAddr == "":
			return cmdtree.Usagef(cmd, "--lend-identity applies only to --listen")
		case cfg.TorchAddr != "" && cfg.Namespace == "":
			return cmdtree.Usagef(cmd, "--torch needs a --namespace, since every PyTorch job uses the same keys")
		case cfg.TorchAddr == "" && cfg.Namespace != "":
			return cmdtree.Usagef(cmd, "--namespace applies only to --torch; to confine --listen, use --prefix")
		case cfg.TorchAddr == "" && len(*allowed) > 0:
			return cmdtree.Usagef(cmd, "--torch-allow applies only to --torch")
		}
		if cfg.TorchNetworks, err = machine.ParseNetworks(*allowed); err != nil {
			return cmdtree.Usagef(cmd, "--torch-allow: %w", err)
		}
		cfg.RPCAddr = strings.TrimPrefix(cfg.RPCAddr, "http://")
		if cfg.TLS, err = port.Options(cfg.RPCAddr); err != nil {
			return cmdtree.Usagef(cmd, "%w", err)
		}
		if cfg.Cluster, err = cluster.NewClient(cluster.EndpointsOrDefault()); err != nil {
			return err
		}
		cfg.Store = cfg.Cluster.WithPrefix(cluster.Path())
		defer func() { _ = cfg.Store.Close() }()
		cfg.Logger = level.Logger(cmd)
		ctx, stop := interrupt.Context(cmd.Context())
		defer stop()
		stopProfiles, err := profiles.Serve(ctx, cfg.Logger)
		if err != nil {
			return err
		}
		defer stopProfiles()
		var stopEnforcing func()
		cfg.Port, stopEnforcing = limits.Enforce()
		defer stopEnforcing()
		if err = proxy.Run(ctx, cfg); errors.Is(err, context.DeadlineExceeded) {
			return clikit.WithStatus(clikit.ExitNoCluster, err) // writes were left unconfirmed
		}
		return err
	}
	return cmd
}
