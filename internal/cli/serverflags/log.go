package serverflags

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/plumbing/cmdtree"
	"github.com/muster/muster/internal/plumbing/safetext"
)

// logFlags say where and how a member logs.
type logFlags struct {
	level   *LogLevel
	format  string
	outputs []string
}

func addLogFlags(cmd *cobra.Command) *logFlags {
	f := &logFlags{level: AddLogLevel(cmd, hclog.Info)}
	cmd.Flags().StringVar(&f.format, "log-format", "console", "the `format` of the log: console or json")
	cmdtree.CompleteFlag(cmd, "log-format", cmdtree.Words("console", "json"))
	cmd.Flags().StringSliceVar(&f.outputs, "log-outputs", []string{"stderr"}, "the `places` to log to: stderr, stdout, or files to append to")
	cmdtree.CompleteFlag(cmd, "log-outputs", cmdtree.Files)
	return f
}

func (f *logFlags) open(cmd *cobra.Command) (log hclog.Logger, closeFiles func(), err error) {
	if !slices.Contains([]string{"", "console", "json"}, f.format) {
		return nil, nil, fmt.Errorf(`--log-format %q is unknown: choose "console" or "json"`, f.format)
	}
	var outputs everyWriter
	var files []*os.File
	closeFiles = func() {
		for _, file := range files {
			_ = file.Close()
		}
	}
	for _, name := range f.outputs {
		switch name = strings.TrimSpace(name); name {
		case "stderr", "default", "systemd/journal": // systemd sends stderr to its journal
			outputs = append(outputs, cmd.ErrOrStderr())
		case "stdout":
			outputs = append(outputs, cmd.OutOrStdout())
		default:
			file, err := os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644)
			if err != nil {
				closeFiles()
				return nil, nil, fmt.Errorf("--log-outputs: %w", err)
			}
			outputs, files = append(outputs, file), append(files, file)
		}
	}
	if len(outputs) == 0 {
		outputs = append(outputs, cmd.ErrOrStderr())
	}
	if f.format == "json" {
		outputs = everyWriter{safetext.JSON(outputs)}
	}
	return hclog.New(&hclog.LoggerOptions{Level: f.level.Level, Output: outputs, JSONFormat: f.format == "json"}), closeFiles, nil
}

// everyWriter, unlike io.MultiWriter, lets no full disk silence the other outputs.
type everyWriter []io.Writer

func (writers everyWriter) Write(line []byte) (int, error) {
	for _, w := range writers {
		_, _ = w.Write(line)
	}
	return len(line), nil
}

// LogLevel is the value of --log-level.
type LogLevel struct{ hclog.Level }

// AddLogLevel adds --log-level, with level as its default.
func AddLogLevel(cmd *cobra.Command, level hclog.Level) *LogLevel {
	flag := &LogLevel{level}
	cmd.Flags().Var(flag, "log-level", "least severity to log: trace, debug, info, warn, error or off")
	cmdtree.CompleteFlag(cmd, "log-level", cmdtree.Words("trace", "debug", "info", "warn", "error", "off"))
	return flag
}

func (l *LogLevel) Type() string { return "level" }

func (l *LogLevel) Set(name string) error {
	if name == "panic" || name == "fatal" { // etcd has these too
		name = "error"
	}
	if l.Level = hclog.LevelFromString(name); l.Level == hclog.NoLevel {
		return errors.New("choose trace, debug, info, warn, error or off")
	}
	return nil
}

// Logger logs to the command's stderr.
func (l *LogLevel) Logger(cmd *cobra.Command) hclog.Logger {
	return hclog.New(&hclog.LoggerOptions{Level: l.Level, Output: cmd.ErrOrStderr()})
}
