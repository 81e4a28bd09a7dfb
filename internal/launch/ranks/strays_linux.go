package ranks

import (
	"context"
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/muster/muster/internal/util/wake"
)

// processID identifies a process by its id and start time, since ids are reused.
type processID struct {
	pid   int
	ticks uint64
}

// KillStrays is for ranks whose guards were killed. It kills every process with
// a setting in its environment that starts with mark, and returns how many there
// were once they are gone. Since a process can change its environment, their
// descendants and all in their Unix sessions count too: each guard begins a session.
func KillStrays(ctx context.Context, mark string) (int, error) {
	strays := map[processID]bool{}
	for {
		living, err := findStrays(mark, strays)
		if err != nil || len(living) == 0 {
			return len(strays), err
		}
		for _, stray := range living {
			strays[stray] = true
			stray.kill()
		}
		if !wake.After(ctx, pollPeriod) {
			return len(strays), fmt.Errorf("process %d is still there after SIGKILL: %w", living[0].pid, context.Cause(ctx))
		}
	}
}

// findStrays includes those known already, since a dying process shows no environment.
func findStrays(mark string, known map[processID]bool) ([]processID, error) {
	all, err := procfs.AllProcs()
	if err != nil {
		return nil, err
	}
	var ownSession int
	var others []procfs.ProcStat
	found, sessions := map[int]processID{}, map[int]bool{}
	take := func(stat procfs.ProcStat) {
		found[stat.PID] = processID{stat.PID, stat.Starttime}
		sessions[stat.Session] = true
	}
	for _, process := range all {
		stat, err := process.Stat()
		env, _ := process.Environ() // another user's is not shown
		switch {
		case err != nil, stat.State == "Z" && stat.NumThreads <= 1: // it holds nothing
		case stat.PID == os.Getpid():
			ownSession = stat.Session
		case known[processID{stat.PID, stat.Starttime}],
			slices.ContainsFunc(env, func(s string) bool { return strings.HasPrefix(s, mark) }):
			take(stat)
		default:
			others = append(others, stat)
		}
	}
	for before := 0; before < len(found); {
		before = len(found)
		for _, stat := range others {
			// Session 0 stands for any that began outside this container.
			if _, isChild := found[stat.PPID]; isChild ||
				sessions[stat.Session] && stat.Session != ownSession && stat.Session != 0 {
				take(stat)
			}
		}
	}
	return slices.Collect(maps.Values(found)), nil
}

// kill takes a handle on the process before it checks which one that is, so the
// signal cannot reach a later owner of the id.
func (b processID) kill() {
	handle, _ := os.FindProcess(b.pid) // never fails on Unix
	defer handle.Release()             //nolint:errcheck // nor does this
	if stat, err := statOf(b.pid); err == nil && stat.Starttime == b.ticks {
		_ = handle.Kill() // it may have just exited
	}
}
