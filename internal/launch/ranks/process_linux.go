package ranks

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// adoptsOrphans means that nothing a rank starts can leave its guard's process tree.
const adoptsOrphans = true

// self still runs this very program after its file has been replaced.
func self() (string, error) { return "/proc/self/exe", nil }

func startGuarded(cmd *exec.Cmd) error {
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		return fmt.Errorf("adopt the rank's orphans: %w", err)
	}
	// Pdeathsig follows the thread, and package initialisation keeps to the main one.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	return cmd.Start()
}

// processes returns all that have not exited.
func processes() (found []procInfo) {
	all, _ := procfs.AllProcs()
	for _, process := range all {
		if stat, err := process.Stat(); err == nil && (stat.State != "Z" || stat.NumThreads > 1) {
			found = append(found, procInfo{stat.PID, stat.PPID, stat.PGRP, stat.State == "T"})
		}
	}
	return found
}

// processTree returns the guard's descendants, parents first.
func processTree(guard, _ int) []procInfo {
	children := map[int][]procInfo{}
	for _, process := range processes() {
		children[process.parent] = append(children[process.parent], process)
	}
	found := children[guard]
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i].pid]...)
	}
	return found
}

// procLink returns nothing for a process that has gone, or is another user's.
func procLink(pid int, name string) string {
	target, _ := os.Readlink(fmt.Sprintf("/proc/%d/%s", pid, name))
	return target
}

// program returns the file that a process runs, which for a script is its interpreter.
func program(pid int) string { return strings.TrimSuffix(procLink(pid, "exe"), " (deleted)") }

// readsFrom reports whether a process's input is the output of one of the others.
func readsFrom(pid int, others []procInfo) bool {
	input := procLink(pid, "fd/0")
	return strings.HasPrefix(input, "pipe:") && slices.ContainsFunc(others, func(other procInfo) bool {
		return other.pid != pid && (procLink(other.pid, "fd/1") == input || procLink(other.pid, "fd/2") == input)
	})
}

// maxWrapperCPUSeconds tells a wrapper from a trainer that happens to be waiting for a command, such as an upload.
// It allows for slow imports, and a trainer that has used less has little to lose.
var maxWrapperCPUSeconds = 30.0

func statOf(pid int) (procfs.ProcStat, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return procfs.ProcStat{}, err
	}
	return process.Stat()
}

func procText(pid int, name string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", pid, name)) // the process may have gone
	return string(text)
}

// onlyWaits reports whether a process is blocked until a child exits, and has done little work of its own.
func onlyWaits(pid int) bool {
	stat, err := statOf(pid)
	return err == nil && stat.CPUTime() < maxWrapperCPUSeconds && strings.HasPrefix(procText(pid, "wchan"), "do_wait")
}

// catches reports whether a process has a handler for sig.
func catches(pid int, sig syscall.Signal) bool {
	_, rest, _ := strings.Cut(procText(pid, "status"), "\nSigCgt:")
	var mask uint64
	_, _ = fmt.Sscanf(rest, "%x", &mask) // it stays zero if the process has gone
	return mask&(1<<(sig-1)) != 0
}

// runs reports whether a process has neither stopped nor exited.
func runs(pid int) bool {
	stat, err := statOf(pid)
	return err == nil && stat.State != "T" && stat.State != "Z"
}
