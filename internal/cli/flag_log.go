package cli

import (
	"errors"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/plumbing/cmdtree"
)

// logLevel is the value of --log-level.
type logLevel struct{ hclog.Level }

func addLogLevelFlag(cmd *cobra.Command, level hclog.Level) *logLevel {
	flag := &logLevel{level}
	cmd.Flags().Var(flag, "log-level", "least severity to log: trace, debug, info, warn, error or off")
	cmdtree.CompleteFlag(cmd, "log-level", cmdtree.Words("trace", "debug", "info", "warn", "error", "off"))
	return flag
}

func (l *logLevel) Type() string { return "level" }

func (l *logLevel) Set(name string) error {
	if name == "panic" || name == "fatal" { // etcd has these too
		name = "error"
	}
	if l.Level = hclog.LevelFromString(name); l.Level == hclog.NoLevel {
		return errors.New("choose trace, debug, info, warn, error or off")
	}
	return nil
}

// logger logs to the command's stderr.
func (l *logLevel) logger(cmd *cobra.Command) hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{Level: l.Level, Output: cmd.ErrOrStderr()})
}
