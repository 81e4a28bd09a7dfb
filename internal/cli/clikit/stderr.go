package clikit

import (
	"io"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/util/logqueue"
)

// WithQueuedStderr is for a command that serves others, and must go on whatever becomes of its log.
func WithQueuedStderr(cmd *cobra.Command) *cobra.Command {
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		QueueStderr(cmd)
		return run(cmd, args)
	}
	return cmd
}

// QueueStderr keeps a command's own messages from ever blocking it. It returns the real stderr, for the output of
// child processes, which must not be dropped.
func QueueStderr(cmd *cobra.Command) (direct io.Writer) {
	// Unless SIGPIPE is handled, Go ends a program that writes to a stderr or stdout whose reader has gone.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	direct = cmd.ErrOrStderr()
	queue := logqueue.New(direct)
	cmd.Root().SetErr(queue)
	// Libraries that were given no logger, such as net/http, use the standard one.
	log.SetOutput(queue)
	return direct
}

// FlushStderr comes after a command's last message.
func FlushStderr(cmd *cobra.Command) {
	if queue, queued := cmd.ErrOrStderr().(*logqueue.Queue); queued {
		queue.Close()
	}
}
