package ranks

import (
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"os/signal"
	"slices"
	"syscall"
	"time"
)

// A guard is this same program, run under this name as the parent of one rank.
// It outlives a launcher that is killed: when its request pipe closes, it kills
// the rank and everything the rank started.
const guardName = "muster-guard"

// The files that a guard inherits.
const (
	requestsFD = 3 + iota
	eventsFD
	stdoutFD
	stderrFD
)

// guardRequest asks a guard to signal its rank, or to take the signal down the rank's process tree as a stopRequest.
type guardRequest struct {
	Signal    syscall.Signal
	WholeTree bool
	// Only, if set, narrows the process tree to these process groups.
	Only []int
}

// guardEvent is a message from a guard. The first has PID or Error. After a PID, the second has Status.
type guardEvent struct {
	PID    int
	Error  string
	Status syscall.WaitStatus
}

// procInfo is one process of a rank's process tree.
type procInfo struct {
	pid, parent, group int
	stopped            bool
}

const pollPeriod = 20 * time.Millisecond

// Taking over here lets any program that starts ranks, a test included, be its own guard.
func init() {
	if len(os.Args) > 1 && os.Args[0] == guardName {
		guard(os.Args[1:])
		os.Exit(0)
	}
}

func guard(command []string) {
	// Schedulers signal every process of a job. The rank would inherit an ignored signal, so catch it.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM)
	inherit := func(fd int) *os.File {
		syscall.CloseOnExec(fd)
		return os.NewFile(uintptr(fd), guardName)
	}
	requests := json.NewDecoder(inherit(requestsFD))
	launcher := json.NewEncoder(inherit(eventsFD))
	stdout, stderr := inherit(stdoutFD), inherit(stderrFD)

	cmd := exec.Command(command[0], command[1:]...) //nolint:noctx // serveRequests ends it
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, stdout, stderr
	if err := startGuarded(cmd); err != nil {
		_ = launcher.Encode(guardEvent{Error: err.Error()})
		return
	}
	_, _ = stdout.Close(), stderr.Close()
	rank := cmd.Process.Pid
	_ = launcher.Encode(guardEvent{PID: rank}) // if the launcher is gone, serveRequests kills the rank

	go serveRequests(requests, cmd.Process)
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if errors.Is(err, syscall.ECHILD) {
			break
		}
		if pid == rank {
			_ = launcher.Encode(guardEvent{Status: status})
		}
	}
	// Where orphans cannot be adopted, they are not among the children.
	for !adoptsOrphans && len(processTree(os.Getpid(), rank)) > 0 {
		time.Sleep(pollPeriod)
	}
}

func serveRequests(requests *json.Decoder, rank *os.Process) {
	members := func(only []int) []procInfo {
		return slices.DeleteFunc(processTree(os.Getpid(), rank.Pid), func(process procInfo) bool {
			return only != nil && !slices.Contains(only, process.group)
		})
	}
	for {
		var next guardRequest
		if requests.Decode(&next) != nil {
			break
		}
		switch {
		case !next.WholeTree:
			_ = rank.Signal(next.Signal)
		case next.Signal == syscall.SIGKILL || next.Signal == syscall.SIGCONT:
			signalGroups(members(next.Only), next.Signal)
		default:
			request := newStopRequest(next.Signal)
			first := members(next.Only)
			request.deliver(first)
			signalGroups(first, syscall.SIGCONT) // a stopped process could not act on it
			go func() {
				for began := time.Now(); ; {
					time.Sleep(deliveryPause(time.Since(began)))
					request.deliver(members(next.Only))
				}
			}()
		}
	}
	for { // until the guard exits, since a process may fork before it is killed
		signalGroups(members(nil), syscall.SIGKILL)
		time.Sleep(pollPeriod)
	}
}

// signalGroups signals whole process groups, which also reaches what is forked meanwhile.
func signalGroups(processes []procInfo, sig syscall.Signal) {
	signalled := map[int]bool{}
	for _, process := range processes {
		// One that is being reaped may show no group.
		if process.group > 1 && !signalled[process.group] {
			signalled[process.group] = true
			_ = syscall.Kill(-process.group, sig)
		}
	}
}
