package ranks

import (
	"fmt"
	"os/exec"
	"syscall"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// adoptsOrphans means that nothing a rank starts can leave its guard's family.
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

// family returns the guard's descendants, parents first.
func family(guard, _ int) []kin {
	all, _ := procfs.AllProcs()
	children := map[int][]kin{}
	for _, process := range all {
		if stat, err := process.Stat(); err == nil {
			children[stat.PPID] = append(children[stat.PPID], kin{stat.PID, stat.PGRP, stat.State == "T"})
		}
	}
	found := children[guard]
	for i := 0; i < len(found); i++ {
		found = append(found, children[found[i].pid]...)
	}
	return found
}
