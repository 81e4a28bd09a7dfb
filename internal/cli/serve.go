package cli

import (
	"errors"
	"strings"

	"github.com/coreos/go-systemd/v22/daemon"
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/frontend/etcd"
	"github.com/muster/muster/internal/member"
	"github.com/muster/muster/internal/plumbing/cmdtree"
	"github.com/muster/muster/internal/version"
)

func newServeCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run one member of a cluster",
		Long: `Run one member of a cluster. With no flags, it is a cluster of one on ` + defaultEndpoint + `.

The flags are etcd's. Each can also be set by a variable, such as ETCD_DATA_DIR for
--data-dir; the flag wins. The --initial-* flags count only for a new data directory.
etcd's other flags are accepted with a log line if they have no meaning here, and
refused if ignoring them would be unsafe. Under the name etcd, muster runs this command.
On SIGTERM or Ctrl-C, a leader hands over to another member before it stops.`,
		Example: `  muster serve

  # On 10.0.0.1, and likewise on the other two:
  muster serve --name a --data-dir /var/lib/muster \
    --listen-client-urls http://10.0.0.1:2379 --listen-peer-urls http://10.0.0.1:2380 \
    --initial-cluster a=http://10.0.0.1:2380,b=http://10.0.0.2:2380,c=http://10.0.0.3:2380`,
		Args: cmdtree.Args(0, 0),
	}
	// Scripts read etcd's version from the first line.
	cmd.Version = version.Version
	cmd.SetVersionTemplate("etcd Version: " + etcd.ServerVersion + "\nmuster Version: {{.Version}}\n")
	flags := addMemberFlags(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		cfg, closeLog, err := flags.settle(cmd)
		if err != nil {
			return cmdtree.Usagef(cmd, "%w", err)
		}
		defer closeLog()
		return serveMember(cmd, cfg)
	}
	return cmd
}

// settle gathers the settings from all their sources, opens the log, says there
// what has no effect, and serves profiles. closeLog ends those too.
func (f *memberFlags) settle(cmd *cobra.Command) (cfg member.Config, closeLog func(), err error) {
	var notes []string
	ctx := cmd.Context()
	if path := configFilePath(cmd.Flags()); path == "" {
		notes, err = setFromEtcdVariables(cmd.Flags())
	} else {
		if overridden := givenSettings(cmd.Flags()); len(overridden) > 0 {
			notes = append(notes, "the configuration file is the only source of settings, as in etcd; ignoring "+strings.Join(overridden, ", "))
		}
		fresh := &cobra.Command{}
		fresh.SetOut(cmd.OutOrStdout())
		fresh.SetErr(cmd.ErrOrStderr())
		cmd, f = fresh, addMemberFlags(fresh)
		err = setFromConfigFile(cmd.Flags(), path)
	}
	if err != nil {
		return cfg, nil, err
	}
	ignored, err := judgeForeignFlags(cmd.Flags())
	if err != nil {
		return cfg, nil, err
	}
	if cfg, err = f.config(); err != nil {
		return cfg, nil, err
	}
	if cfg.Server.Logger, closeLog, err = f.log.open(cmd); err != nil {
		return cfg, nil, err
	}
	for _, note := range append(notes, ignored...) {
		cfg.Server.Logger.Warn(note)
	}
	stopProfiles, err := f.pprof.serve(ctx, cfg.Server.Logger)
	if err != nil {
		closeLog()
		return cfg, nil, err
	}
	closeOnlyLog := closeLog
	return cfg, func() { stopProfiles(); closeOnlyLog() }, nil
}

func serveMember(cmd *cobra.Command, cfg member.Config) error {
	ctx, stop := signalContext(cmd)
	defer stop()
	running, err := member.Start(ctx, cfg)
	if err != nil {
		return err
	}
	log := cfg.Server.Logger
	log.Info("listening for clients", "endpoints", strings.Join(running.Endpoints(), ","),
		"name", cfg.Server.Name, "data_dir", cfg.Server.DataDir, "version", version.Version)
	// etcd's systemd units have Type=notify.
	if _, err := daemon.SdNotify(false, daemon.SdNotifyReady); err != nil {
		log.Warn("cannot tell systemd that the member has started", "error", err)
	}
	failure := running.Wait(ctx)
	log.Info("stopping")
	if err := errors.Join(failure, running.Close()); err != nil {
		return exitError{err, exitNo}
	}
	return nil
}
