package ranks

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/muster/muster/internal/util/wake"
)

const (
	// outputLag is how long a rank's last lines may take to be read after its exit.
	outputLag = 200 * time.Millisecond
	// dyingWords is how long before its exit a rank's stderr counts as the failure itself.
	dyingWords = 2 * time.Second
)

const (
	statusNotRun    = 126
	statusSignalled = 128
)

// Spec describes one rank.
type Spec struct {
	Command []string
	// Env is the whole environment; of two settings of one name the later counts.
	Env []string
	// Dir is the working directory, by default the caller's.
	Dir   string
	Stdin *os.File
	// Each line of output goes to Stdout or Stderr in one Write, after Prefix.
	// They must be safe for concurrent use, and a slow one slows the rank.
	Prefix         string
	Stdout, Stderr io.Writer
	// Log, if set, gets both streams just as they were written.
	Log io.Writer
}

// Failure is how a rank ended, if not with status 0.
type Failure struct {
	// Index is that of its Spec.
	Index int
	// What is a predicate, such as "exited with status 1".
	What string
	// Status is as a shell reports it: 128+n after signal n, and 126 if it never ran.
	Status int
	// At is when it failed. A program can take seconds to exit after printing its
	// error, and its peers may be quicker, so last words on stderr date the failure.
	At        time.Time
	LastLines string
}

type rank struct {
	output  output
	guard   int
	orders  *os.File
	started chan struct{} // pid is set, or will never be
	pid     int
	exited  chan struct{} // failure is set, or will never be
	failure *Failure
	gone    chan struct{} // and so is its whole family
	drained chan struct{}
	killed  atomic.Bool // by Stop
}

// startRank reports through the rank whatever goes wrong.
func startRank(index int, spec Spec, onExit func()) *rank {
	r := &rank{
		output:  output{prefix: spec.Prefix, log: spec.Log},
		started: make(chan struct{}), exited: make(chan struct{}), gone: make(chan struct{}), drained: make(chan struct{}),
	}
	guard, ends, err := startGuard(spec)
	if err != nil {
		r.failure = &Failure{Index: index, What: fmt.Sprint("could not be started: ", err), Status: statusNotRun, At: time.Now()}
		for _, done := range []chan struct{}{r.started, r.exited, r.gone, r.drained} {
			close(done)
		}
		onExit()
		return r
	}
	r.guard, r.orders = guard.Process.Pid, ends[0]
	go func() {
		defer close(r.drained)
		var pumps sync.WaitGroup
		pumps.Go(func() { r.output.pump(ends[2], spec.Stdout, false) })
		pumps.Go(func() { r.output.pump(ends[3], spec.Stderr, true) })
		pumps.Wait()
	}()
	go func() {
		defer close(r.gone)
		if what, status := r.hear(json.NewDecoder(ends[1])); status != 0 {
			r.failure = r.describe(index, what, status)
		}
		close(r.exited)
		onExit()
		if guard.Wait() != nil && r.pid != 0 {
			_ = syscall.Kill(-r.pid, syscall.SIGKILL) // the guard was killed, and could not see to it
		}
		_ = ends[1].Close()
		// Whoever still holds the pipes has escaped, and is not waited for.
		r.output.finish(ends[2], ends[3])
	}()
	return r
}

// startGuard returns the launcher's ends of the guard's four pipes, in their order.
func startGuard(spec Spec) (_ *exec.Cmd, ours []*os.File, err error) {
	cmd := &exec.Cmd{
		Args: append([]string{guardName}, spec.Command...), Env: spec.Env, Dir: spec.Dir,
		// In a session of its own, it is spared what is sent to the launcher's group.
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if spec.Stdin != nil {
		cmd.Stdin = spec.Stdin
	}
	defer func() {
		closeAll(cmd.ExtraFiles)
		if err != nil {
			closeAll(ours)
		}
	}()
	if cmd.Path, err = self(); err != nil {
		return nil, nil, err
	}
	for fd := ordersFD; fd <= stderrFD; fd++ {
		mine, theirs, err := os.Pipe()
		if err != nil {
			return nil, ours, err
		}
		if fd == ordersFD {
			mine, theirs = theirs, mine
		}
		ours, cmd.ExtraFiles = append(ours, mine), append(cmd.ExtraFiles, theirs)
	}
	return cmd, ours, cmd.Start()
}

func closeAll(files []*os.File) {
	for _, file := range files {
		_ = file.Close()
	}
}

// hear follows the guard's news, and returns what went wrong with the rank.
func (r *rank) hear(guard *json.Decoder) (what string, status int) {
	var start, end news
	err := guard.Decode(&start)
	r.pid = start.PID
	close(r.started)
	switch {
	case start.Error != "":
		return "could not be started: " + start.Error, statusNotRun
	case err != nil || guard.Decode(&end) != nil:
		return "was killed along with its guard process", statusSignalled + int(syscall.SIGKILL)
	case end.Status.Signaled():
		return "was killed by " + SignalName(end.Status.Signal()), statusSignalled + int(end.Status.Signal())
	}
	return fmt.Sprint("exited with status ", end.Status.ExitStatus()), end.Status.ExitStatus()
}

// SignalName returns a name such as SIGTERM.
func SignalName(sig syscall.Signal) string {
	if name := unix.SignalName(sig); name != "" {
		return name
	}
	return fmt.Sprintf("signal %d", sig)
}

func (r *rank) describe(index int, what string, status int) *Failure {
	at := time.Now()
	select {
	case <-r.drained:
	case <-time.After(outputLag):
	}
	switch sig, spoke := syscall.Signal(status-statusSignalled), r.output.lastComplaint(); {
	case sig == syscall.SIGKILL || sig == syscall.SIGSEGV || sig == syscall.SIGBUS:
		// No peer's failure causes these, and peers notice them before the parent does.
		at = at.Add(-dyingWords)
	case spoke.Before(at) && at.Sub(spoke) < dyingWords:
		at = spoke
	}
	return &Failure{index, what, status, at, r.output.lastLines()}
}

func (r *rank) send(o order) {
	_ = json.NewEncoder(r.orders).Encode(o) // a guard that has gone has nobody to signal
}

func (r *rank) frozen() bool {
	return wake.Closed(r.started) && !wake.Closed(r.exited) && slices.ContainsFunc(family(r.guard, r.pid), func(k kin) bool { return k.stopped })
}
