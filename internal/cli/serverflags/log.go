package serverflags

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/go-hclog"
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/logqueue"
	"github.com/muster/muster/internal/util/safetext"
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
	cmd.Flags().StringSliceVar(&f.outputs, "log-outputs", []string{"stderr"},
		"the `places` to log to: stderr, stdout, or files to append to")
	cmdtree.CompleteFlag(cmd, "log-outputs", cmdtree.Files)
	return f
}

// open returns a logger that never blocks. closeLog waits briefly for the lines that are still to be written.
func (f *logFlags) open(cmd *cobra.Command) (log hclog.Logger, closeLog func(), err error) {
	if !slices.Contains([]string{"", "console", "json"}, f.format) {
		return nil, nil, fmt.Errorf(`--log-format %q is unknown: choose "console" or "json"`, f.format)
	}
	var outputs []io.Writer
	var files []*os.File
	closeFiles := func() {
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
			file, err := openLogFile(name)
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
	asJSON := f.format == "json"
	output, flush := queueEach(outputs, asJSON)
	if asJSON {
		output = safetext.JSON(output)
	}
	log = hclog.New(&hclog.LoggerOptions{Level: f.level.Level, Output: output, JSONFormat: asJSON})
	return log, func() { flush(); closeFiles() }, nil
}

func openLogFile(name string) (*os.File, error) {
	access := os.O_WRONLY
	if info, err := os.Stat(name); err == nil && info.Mode()&fs.ModeNamedPipe != 0 {
		access = os.O_RDWR // opening it only for writing would wait for a reader
	}
	return os.OpenFile(name, access|os.O_CREATE|os.O_APPEND, 0o644)
}

// queueEach gives each output a queue of its own, so that one that is stalled or full silences no other.
func queueEach(outputs []io.Writer, asJSON bool) (_ io.Writer, flush func()) {
	var all []io.Writer
	var made []*logqueue.Queue
	for _, output := range outputs {
		// A stderr that is queued already stays open for the command's last words.
		queue, queued := output.(*logqueue.Queue)
		if !queued {
			queue = logqueue.New(output)
			made = append(made, queue)
		}
		if asJSON {
			queue.UseJSON()
		}
		all = append(all, queue)
	}
	return io.MultiWriter(all...), func() {
		var closing sync.WaitGroup
		for _, queue := range made {
			closing.Go(queue.Close)
		}
		closing.Wait()
	}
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
