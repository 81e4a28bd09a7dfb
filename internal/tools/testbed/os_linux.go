package testbed

import (
	"fmt"
	"os"
	"os/exec"
	"runtime"
	"syscall"

	"golang.org/x/sys/unix"
)

func tieToParent(cmd *exec.Cmd, shareCPU bool) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.SysProcAttr.Pdeathsig = syscall.SIGKILL
	// Linux shares the CPU out among sessions first, and every rank of a job has
	// one: a few could starve a cluster that shared one.
	cmd.SysProcAttr.Setsid = !shareCPU
	cmd.SysProcAttr.Setpgid = shareCPU // a session's leader already leads a group
}

func signalGroup(leader *os.Process, signal syscall.Signal) { _ = syscall.Kill(-leader.Pid, signal) }

// unshare makes cmd start with a network, a host name and mounts of its own.
func unshare(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: unix.CLONE_NEWNET | unix.CLONE_NEWUTS | unix.CLONE_NEWNS}
	return nil
}

// inNetworkOf runs f in the network namespace of a process. Sockets that f
// opens on its own goroutine stay there.
func inNetworkOf(pid int, f func()) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open("/proc/thread-self/ns/net")
		if err != nil {
			result <- err
			return
		}
		defer home.Close()
		away, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
		if err != nil {
			result <- err
			return
		}
		defer away.Close()
		if err = unix.Setns(int(away.Fd()), unix.CLONE_NEWNET); err == nil {
			f()
			// A thread that cannot return to its own namespace stays locked, and so ends with this goroutine.
			if unix.Setns(int(home.Fd()), unix.CLONE_NEWNET) == nil {
				runtime.UnlockOSThread()
			}
		}
		result <- err
	}()
	return <-result
}
