package ranks

import (
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

// adoptsOrphans is false, so a process that leaves the rank's group escapes.
const adoptsOrphans = false

// These are SSTOP and SZOMB in sys/proc.h.
const (
	processStopped = 4
	processExited  = 5
)

func self() (string, error) { return os.Executable() }

func startGuarded(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd.Start()
}

// processTree returns the rank's process group.
func processTree(_, rank int) []procInfo {
	group, _ := unix.SysctlKinfoProcSlice("kern.proc.pgrp", rank)
	found := make([]procInfo, len(group))
	for i := range group {
		found[i] = infoOf(&group[i])
	}
	return found
}

// processes returns all that have not exited.
func processes() (found []procInfo) {
	all, _ := unix.SysctlKinfoProcSlice("kern.proc.all")
	for i := range all {
		if all[i].Proc.P_stat != processExited {
			found = append(found, infoOf(&all[i]))
		}
	}
	return found
}

func infoOf(info *unix.KinfoProc) procInfo {
	return procInfo{int(info.Proc.P_pid), int(info.Eproc.Ppid), int(info.Eproc.Pgid), info.Proc.P_stat == processStopped}
}

// program returns the name of what a process runs.
func program(pid int) string {
	info, err := unix.SysctlKinfoProc("kern.proc.pid", pid)
	if err != nil {
		return ""
	}
	return unix.ByteSliceToString(info.Proc.P_comm[:])
}

// readsFrom finds no pipelines, since macOS shows another process's files only through cgo.
func readsFrom(int, []procInfo) bool { return false }

// On macOS only shells count as wrappers, and their commands are never paused.

func onlyWaits(int) bool { return false }

func catches(int, syscall.Signal) bool { return false }

func runs(int) bool { return false }
