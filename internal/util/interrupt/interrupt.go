// Package interrupt tells a person's second Ctrl-C from a request to stop that has merely arrived twice.
// timeout(1) signals its child and then its group, and a batch script's trap repeats what the scheduler
// has sent to every process.
package interrupt

import (
	"context"
	"os"
	"os/signal"
	"syscall"
	"time"
)

// echoWindow is how long a repeated SIGINT is taken for a copy of the first, as "timeout -s INT" sends one.
const echoWindow = time.Second

// CtrlC remembers the first SIGINT. Its zero value is ready.
type CtrlC struct{ first time.Time }

// Again is to be given every signal. It reports whether this one asks to cut the grace period short.
func (c *CtrlC) Again(sig os.Signal) bool {
	if sig != syscall.SIGINT {
		return false
	}
	if c.first.IsZero() {
		c.first = time.Now()
	}
	return time.Since(c.first) >= echoWindow
}

// Context ends at the first SIGINT or SIGTERM. It is for a program that has work to save as it
// stops, so only a second Ctrl-C ends the process at once.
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
