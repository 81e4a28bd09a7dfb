package testbed

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"runtime"
	"strings"
	"syscall"

	"github.com/muster/muster/internal/util/wake"
)

// Process is a child whose output goes to files. On Linux it dies with its
// parent, however the parent ends.
type Process struct {
	cmd            *exec.Cmd
	stdout, stderr string
	done           chan struct{}
}

// StartProcess starts cmd and appends its output to the named files, which may
// be the same. Files, unlike pipes, never make a child or its reaper wait.
// Where Linux shares the CPU out by session, the child has a share to itself.
func StartProcess(cmd *exec.Cmd, stdout, stderr string) (*Process, error) {
	return startProcess(cmd, stdout, stderr, false)
}

// StartSharingCPU is StartProcess for a child that competes for the CPU with
// its parent, as all parts of a benchmark do.
func StartSharingCPU(cmd *exec.Cmd, stdout, stderr string) (*Process, error) {
	return startProcess(cmd, stdout, stderr, true)
}

func startProcess(cmd *exec.Cmd, stdout, stderr string, shareCPU bool) (*Process, error) {
	const flags = os.O_WRONLY | os.O_CREATE | os.O_APPEND
	out, err := os.OpenFile(stdout, flags, 0o600)
	if err != nil {
		return nil, err
	}
	defer out.Close()
	errOut, err := os.OpenFile(stderr, flags, 0o600)
	if err != nil {
		return nil, err
	}
	defer errOut.Close()
	cmd.Stdout = out
	if cmd.Stderr == nil {
		cmd.Stderr = errOut
	}
	tieToParent(cmd, shareCPU)

	p := &Process{cmd: cmd, stdout: stdout, stderr: stderr, done: make(chan struct{})}
	started := make(chan error)
	go func() {
		// The kernel ties a child to the thread that forked it, not the process.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // ProcessState tells how it ended.
			close(p.done)
		}
	}()
	if err := <-started; err != nil {
		return nil, fmt.Errorf("start %s: %w", cmd.Path, err)
	}
	return p, nil
}

func (p *Process) String() string { return strings.Join(p.cmd.Args, " ") }

// PID returns the process id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool { return wake.Closed(p.done) }

// Signal signals the process alone, not its children. It does nothing once the
// process has ended.
func (p *Process) Signal(signal syscall.Signal) { _ = p.cmd.Process.Signal(signal) }

// Wait returns the exit status as a shell would: 128+n after signal n.
func (p *Process) Wait(ctx context.Context) (int, error) {
	select {
	case <-p.done:
	case <-ctx.Done():
		return 0, fmt.Errorf("%s is still running: %w", p, ctx.Err())
	}
	if status, ok := p.cmd.ProcessState.Sys().(syscall.WaitStatus); ok && status.Signaled() {
		return 128 + int(status.Signal()), nil
	}
	return p.cmd.ProcessState.ExitCode(), nil
}

// Kill ends the process, on Linux with its process group, and waits until it is gone.
func (p *Process) Kill() {
	p.signalAll(syscall.SIGKILL)
	<-p.done
}

// signalAll signals the process, on Linux with its process group, and so reaches
// a program that a script runs as its child.
func (p *Process) signalAll(signal syscall.Signal) {
	// Once the process is reaped its id may be someone else's.
	if !p.Exited() {
		signalGroup(p.cmd.Process, signal)
	}
}

// Stdout returns the standard output so far.
func (p *Process) Stdout() string { return readText(p.stdout) }

// Stderr returns the standard error so far.
func (p *Process) Stderr() string { return readText(p.stderr) }

// Output returns the standard output, then the standard error.
func (p *Process) Output() string {
	if p.stdout == p.stderr {
		return p.Stdout()
	}
	return p.Stdout() + p.Stderr()
}

// WaitLine waits for a whole line on either stream that matches pattern, and
// returns the match and its groups. It fails at once if the process ends first.
func (p *Process) WaitLine(ctx context.Context, pattern *regexp.Regexp) ([]string, error) {
	var match []string
	err := poll(ctx, func() error {
		exited := p.Exited() // Asked first, so that its final output is read.
		for _, text := range []string{p.Stdout(), p.Stderr()} {
			for line := range strings.Lines(text) {
				line, whole := strings.CutSuffix(line, "\n")
				if match = pattern.FindStringSubmatch(line); match != nil && (whole || exited) {
					return nil
				}
			}
		}
		if exited {
			return finalError{fmt.Errorf("%s ended (%s) without printing %q", p, p.cmd.ProcessState, pattern)}
		}
		return fmt.Errorf("%s has not printed %q", p, pattern)
	})
	return match, err
}

func readText(path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		return fmt.Sprintf("(%v)\n", err)
	}
	return string(text)
}
