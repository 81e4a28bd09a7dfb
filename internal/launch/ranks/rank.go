package ranks

import (
	"encoding/json"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

// outputLag is how long a rank's last lines may take to be read after its exit.
const outputLag = 200 * time.Millisecond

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

type rank struct {
	output   output
	guard    int
	requests *os.File
	started  chan struct{} // closed once pid is set, or the start has failed
	pid      int
	exited   chan struct{} // closed once final is set
	final    State
	gone     chan struct{} // closed once the rank's whole process tree has exited
	drained  chan struct{}
}

// startRank never fails: a rank that cannot be started has exited with statusNotRun.
func startRank(spec Spec, onExit func()) *rank {
	r := &rank{
		output:  output{prefix: spec.Prefix, log: spec.Log},
		started: make(chan struct{}), exited: make(chan struct{}), gone: make(chan struct{}), drained: make(chan struct{}),
	}
	guard, ends, err := startGuard(spec)
	if err != nil {
		r.final.Exit = &Exit{What: fmt.Sprint("could not be started: ", err), Status: statusNotRun, At: time.Now()}
		for _, done := range []chan struct{}{r.started, r.exited, r.gone, r.drained} {
			close(done)
		}
		onExit()
		return r
	}
	r.guard = guard.Process.Pid
	r.requests = ends[0]
	go func() {
		defer close(r.drained)
		var pumps sync.WaitGroup
		pumps.Go(func() { r.output.pump(ends[2], spec.Stdout, false) })
		pumps.Go(func() { r.output.pump(ends[3], spec.Stderr, true) })
		pumps.Wait()
	}()
	go func() {
		defer close(r.gone)
		exit := r.awaitExit(json.NewDecoder(ends[1]))
		if exit.Status != 0 {
			select {
			case <-r.drained:
			case <-time.After(outputLag):
			}
		}
		r.final = State{exit, r.output.lastStderr(), r.output.lastLines()}
		close(r.exited)
		onExit()
		if guard.Wait() != nil && r.pid != 0 {
			_ = syscall.Kill(-r.pid, syscall.SIGKILL) // the guard was killed before it could do this
		}
		_ = ends[1].Close()
		// A process that still holds the pipes has escaped the guard, so do not wait for it.
		r.output.finish(ends[2], ends[3])
	}()
	return r
}

// startGuard returns the launcher's ends of the guard's four pipes, in their order.
func startGuard(spec Spec) (_ *exec.Cmd, ours []*os.File, err error) {
	cmd := &exec.Cmd{
		Args: append([]string{guardName}, spec.Command...), Env: spec.Env, Dir: spec.Dir,
		// In a Unix session of its own, it does not get signals that are sent to the launcher's group.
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
	for fd := requestsFD; fd <= stderrFD; fd++ {
		mine, theirs, err := os.Pipe()
		if err != nil {
			return nil, ours, err
		}
		if fd == requestsFD {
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

// awaitExit reads the guard's messages until the rank has exited.
func (r *rank) awaitExit(guard *json.Decoder) *Exit {
	var start, end guardEvent
	err := guard.Decode(&start)
	r.pid = start.PID
	close(r.started)
	switch {
	case start.Error != "":
		return &Exit{"could not be started: " + start.Error, statusNotRun, time.Now()}
	case err != nil || guard.Decode(&end) != nil:
		return &Exit{"was killed along with its guard process", statusSignalled + int(syscall.SIGKILL), time.Now()}
	case end.Status.Signaled():
		return Exited(-int(end.Status.Signal()), time.Now())
	}
	return Exited(end.Status.ExitStatus(), time.Now())
}

func (r *rank) state() State {
	if wake.Closed(r.exited) {
		return r.final
	}
	return State{StderrAt: r.output.lastStderr()}
}

func (r *rank) failed() bool { return wake.Closed(r.exited) && r.final.Exit.Status != 0 }

func (r *rank) send(o guardRequest) {
	_ = json.NewEncoder(r.requests).Encode(o) // if the guard has gone, so has the rank
}

func (r *rank) frozen() bool {
	return wake.Closed(r.started) && !wake.Closed(r.exited) &&
		slices.ContainsFunc(processTree(r.guard, r.pid), func(k procInfo) bool { return k.stopped })
}
