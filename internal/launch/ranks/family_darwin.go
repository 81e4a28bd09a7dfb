package ranks

import (
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

// adoptsOrphans is false, so a process that leaves the rank's group escapes.
const adoptsOrphans = false

// processStopped is SSTOP in sys/proc.h.
const processStopped = 4

func self() (string, error) { return os.Executable() }

func startGuarded(cmd *exec.Cmd) error {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	return cmd.Start()
}

// family returns the rank's process group.
func family(_, rank int) []kin {
	group, _ := unix.SysctlKinfoProcSlice("kern.proc.pgrp", rank)
	found := make([]kin, len(group))
	for i := range group {
		found[i] = kin{int(group[i].Proc.P_pid), rank, group[i].Proc.P_stat == processStopped}
	}
	return found
}
