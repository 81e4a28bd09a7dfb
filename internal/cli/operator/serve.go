// Package operator has the commands that run, inspect, repair and secure a cluster.
package operator

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/cli/serverflags"
	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/interrupt"
	"github.com/muster/muster/internal/util/version"
	"github.com/muster/muster/server/member"
)

func NewServeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run one member of a cluster",
		Long: `Run one member of a cluster.
With no flags, it is a cluster of one on ` + serverflags.DefaultEndpoint + `.

The flags are etcd's. Each can also be set by a variable, such as ETCD_DATA_DIR for
--data-dir; the flag wins. The --initial-* flags count only for a new data directory.
etcd's other flags are accepted with a log line if they have no meaning here, and
refused if ignoring them would be unsafe. Under the name etcd, muster runs this command.
On SIGTERM or Ctrl-C, a leader transfers its leadership before it stops.`,
		Example: `  muster serve

  # On 10.0.0.1, and likewise on the other two:
  muster serve --name a --data-dir /var/lib/muster \
    --listen-client-urls http://10.0.0.1:2379 --listen-peer-urls http://10.0.0.1:2380 \
    --initial-cluster a=http://10.0.0.1:2380,b=http://10.0.0.2:2380,c=http://10.0.0.3:2380`,
	}
	// Scripts read etcd's version from the first line.
	cmd.Version = version.Version
	cmd.SetVersionTemplate("etcd Version: " + etcd.ServerVersion + "\nmuster Version: {{.Version}}\n")
	flags := serverflags.AddMember(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, closeLog, err := flags.Settle(cmd)
		if err != nil {
			return cmdtree.Usagef(cmd, "%w", err)
		}
		defer closeLog()
		return ServeMember(cmd, cfg)
	}
	return cmd
}

func ServeMember(cmd *cobra.Command, cfg member.Config) error {
	ctx, stop := interrupt.Context(cmd.Context())
	defer stop()
	running, err := startWithInheritedFaults(ctx, cfg)
	if errors.Is(err, syscall.EADDRINUSE) {
		return fmt.Errorf("%w\nThe flags --listen-client-urls and --listen-peer-urls choose the ports", err)
	} else if err != nil {
		return err
	}
	log := cfg.Server.Logger
	log.Info("listening for clients", "endpoints", strings.Join(running.Endpoints(), ","),
		"name", cfg.Server.Name, "data_dir", cfg.Server.DataDir, "version", version.Version)
	serving, stopServing := context.WithCancel(ctx)
	if underSystemd() {
		go notifyOnceJoined(serving, running.Server(), log)
	}
	failure := running.Wait(serving)
	stopServing()
	log.Info("stopping")
	if err := errors.Join(failure, running.Close()); err != nil {
		return clikit.WithStatus(clikit.ExitNo, err)
	}
	return nil
}
