package cli

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/muster/muster/internal/node"
	"github.com/muster/muster/internal/version"
)

func newServeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run one member of a cluster",
		Long: `Run one member of a cluster. With no flags, it is a cluster of one on ` + defaultEndpoint + `.

The flags are etcd's. Each can also be set by a variable, such as ETCD_DATA_DIR for
--data-dir; the flag wins. The --initial-* flags count only for a new data directory.
On SIGTERM or Ctrl-C, a leader hands over to another member before it stops.`,
		Example: `  muster serve

  # On 10.0.0.1, and likewise on the other two:
  muster serve --name a --data-dir /var/lib/muster \
    --listen-client-urls http://10.0.0.1:2379 --listen-peer-urls http://10.0.0.1:2380 \
    --initial-cluster a=http://10.0.0.1:2380,b=http://10.0.0.2:2380,c=http://10.0.0.3:2380`,
		Args: argsBetween(0, 0),
	}
	flags, level := addMemberFlags(cmd.Flags()), addLogLevelFlag(cmd, hclog.Info)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if err := setFromEtcdVariables(cmd.Flags()); err != nil {
			return usageErrorf(cmd, "%w", err)
		}
		cfg, err := flags.config()
		if err != nil {
			return usageErrorf(cmd, "%w", err)
		}
		cfg.Server.Logger = level.logger(cmd)
		return serveMember(cmd, cfg)
	}
	return cmd
}

func serveMember(cmd *cobra.Command, cfg node.Config) error {
	ctx, stop := signalContext(cmd)
	defer stop()
	member, err := node.Start(ctx, cfg)
	if err != nil {
		return err
	}
	log := cfg.Server.Logger
	log.Info("listening for clients", "endpoints", strings.Join(member.Endpoints(), ","),
		"name", cfg.Server.Name, "data_dir", cfg.Server.DataDir, "version", version.Version)
	failure := member.Wait(ctx)
	log.Info("stopping")
	if err := errors.Join(failure, member.Close()); err != nil {
		return exitError{err, exitNo}
	}
	return nil
}

// setFromEtcdVariables gives each flag that is not on the command line its ETCD_* variable.
func setFromEtcdVariables(flags *pflag.FlagSet) (err error) {
	flags.VisitAll(func(flag *pflag.Flag) {
		name := "ETCD_" + strings.ToUpper(strings.ReplaceAll(flag.Name, "-", "_"))
		// An environment file saved on Windows leaves a CR on each value.
		if value := strings.TrimSpace(os.Getenv(name)); value != "" && !flag.Changed {
			if failure := flags.Set(flag.Name, value); failure != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", name, failure))
			}
		}
	})
	return err
}
