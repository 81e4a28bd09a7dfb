package ranks

import (
	"fmt"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// errorWindow is how long before a rank's exit its stderr counts as the failure itself.
	errorWindow = 2 * time.Second
	// exitWait is how long FindFailures waits for ranks that seem about to exit.
	exitWait = 1500 * time.Millisecond
)

const (
	statusNotRun    = 126
	statusSignalled = 128
)

// Exit is how a rank ended.
type Exit struct {
	// What is a predicate, such as "exited with status 1".
	What string
	// Status is as a shell reports it: 128+n after signal n, and 126 if the rank never ran.
	Status int
	At     time.Time
}

// Exited describes the exit of a process. A negative code is the signal that killed it.
func Exited(code int, at time.Time) *Exit {
	if code < 0 {
		return &Exit{"was killed by " + SignalName(syscall.Signal(-code)), statusSignalled - code, at}
	}
	return &Exit{fmt.Sprint("exited with status ", code), code, at}
}

// SignalName returns a name such as SIGTERM.
func SignalName(sig syscall.Signal) string {
	if name := unix.SignalName(sig); name != "" {
		return name
	}
	return fmt.Sprintf("signal %d", sig)
}

// State is what a supervisor has seen of a rank.
type State struct {
	// Exit is nil while the rank runs.
	Exit *Exit
	// StderrAt is when the rank last wrote to stderr.
	StderrAt  time.Time
	LastLines string
}

// Failure is a rank that ended with a status other than 0. Its At is when it failed, which may be before its exit.
type Failure struct {
	Exit
	// Index is the rank's place among the node's ranks.
	Index     int
	LastLines string
}

// FindFailures returns the ranks that have failed. It waits a moment for those that have just written to stderr,
// since the first rank to fail may be slow to exit.
func FindFailures(count int, observe func(index int) State) (failures []Failure) {
	deadline := time.Now().Add(exitWait)
	for i := range count {
		if time.Since(observe(i).StderrAt) >= errorWindow {
			continue
		}
		for observe(i).Exit == nil && time.Now().Before(deadline) {
			time.Sleep(pollPeriod)
		}
	}
	for i := range count {
		if state := observe(i); state.Exit != nil && state.Exit.Status != 0 {
			failures = append(failures, Failure{Exit{state.Exit.What, state.Exit.Status, state.failedAt()}, i, state.LastLines})
		}
	}
	return failures
}

// failedAt dates a failure, so that the first can be told from those that it caused.
func (s State) failedAt() time.Time {
	exited := s.Exit.At
	switch sig := syscall.Signal(s.Exit.Status - statusSignalled); {
	case sig == syscall.SIGKILL || sig == syscall.SIGSEGV || sig == syscall.SIGBUS:
		// No peer's failure causes these signals, and peers notice the death before the parent does.
		return exited.Add(-errorWindow)
	case s.StderrAt.Before(exited) && exited.Sub(s.StderrAt) < errorWindow:
		// A program can take seconds to exit after printing its error, and its peers may be quicker.
		return s.StderrAt
	}
	return exited
}
