// Package interrupt distinguishes a user's second Ctrl-C from a single stop request that arrived twice. Duplicates are
// common: timeout(1) signals its child and then its process group, and a batch script's trap repeats a signal that the
// scheduler already sent to every process.
package interrupt

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"
)

// Within duplicateWindow of the first SIGINT, another one counts as a duplicate, such as "timeout -s INT" sends.
const duplicateWindow = time.Second

// CtrlC remembers the first SIGINT. Its zero value is ready.
type CtrlC struct{ first time.Time }

// Again must be called with every signal. It reports whether this is a second Ctrl-C, which ends the grace period.
func (c *CtrlC) Again(sig os.Signal) bool {
	if sig != syscall.SIGINT {
		return false
	}
	if c.first.IsZero() {
		c.first = time.Now()
	}
	return time.Since(c.first) >= duplicateWindow
}

// Context returns a context that is cancelled by the first SIGINT or SIGTERM. It is for a program that saves work as it
// stops, so only a second Ctrl-C exits the process immediately.
func Context(parent context.Context) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancel(parent)
	received := make(chan os.Signal, 8)
	signal.Notify(received, os.Interrupt, syscall.SIGTERM)
	go func() {
		var ctrlC CtrlC
		for sig := range received {
			if cancel(); ctrlC.Again(sig) {
				os.Exit(128 + int(syscall.SIGINT))
			}
		}
	}()
	return ctx, func() {
		signal.Stop(received)
		close(received)
		cancel()
	}
}
