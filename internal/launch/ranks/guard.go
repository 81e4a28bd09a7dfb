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
// It is there to outlive a launcher that is killed: when its orders end, it kills
// the rank and everything the rank started.
const guardName = "muster-guard"

// The files that a guard inherits.
const (
	ordersFD = 3 + iota
	newsFD
	stdoutFD
	stderrFD
)

// order asks a guard to signal its rank, or to take the signal down the rank's family as a stopRequest.
type order struct {
	Signal syscall.Signal
	Family bool
	// Only, if set, narrows the family to these process groups.
	Only []int
}

// news is from a guard: first PID or Error, and after a PID the Status.
type news struct {
	PID    int
	Error  string
	Status syscall.WaitStatus
}

// kin is one process of a rank's family.
type kin struct {
	pid, parent, group int
	stopped            bool
}

const sweepPeriod = 20 * time.Millisecond

// Taking over here lets any program that starts ranks, a test included, be its own guard.
func init() {
	if len(os.Args) > 1 && os.Args[0] == guardName {
		guard(os.Args[1:])
		os.Exit(0)
	}
}

func guard(command []string) {
	// Schedulers signal every process of a job. Caught, unlike ignored, is not inherited.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGTERM)
	inherit := func(fd int) *os.File {
		syscall.CloseOnExec(fd)
		return os.NewFile(uintptr(fd), guardName)
	}
	orders, launcher := json.NewDecoder(inherit(ordersFD)), json.NewEncoder(inherit(newsFD))
	stdout, stderr := inherit(stdoutFD), inherit(stderrFD)

	cmd := exec.Command(command[0], command[1:]...) //nolint:noctx // it ends by the orders
	cmd.Stdin, cmd.Stdout, cmd.Stderr = os.Stdin, stdout, stderr
	if err := startGuarded(cmd); err != nil {
		_ = launcher.Encode(news{Error: err.Error()})
		return
	}
	_, _ = stdout.Close(), stderr.Close()
	rank := cmd.Process.Pid
	_ = launcher.Encode(news{PID: rank}) // if the launcher is gone, so are the orders

	go obey(orders, cmd.Process)
	for {
		var status syscall.WaitStatus
		pid, err := syscall.Wait4(-1, &status, 0, nil)
		if errors.Is(err, syscall.ECHILD) {
			break
		}
		if pid == rank {
			_ = launcher.Encode(news{Status: status})
		}
	}
	// Where orphans cannot be adopted, they are not among the children.
	for !adoptsOrphans && len(family(os.Getpid(), rank)) > 0 {
		time.Sleep(sweepPeriod)
	}
}

func obey(orders *json.Decoder, rank *os.Process) {
	members := func(only []int) []kin {
		return slices.DeleteFunc(family(os.Getpid(), rank.Pid), func(process kin) bool {
			return only != nil && !slices.Contains(only, process.group)
		})
	}
	for {
		var next order
		if orders.Decode(&next) != nil {
			break
		}
		switch {
		case !next.Family:
			_ = rank.Signal(next.Signal)
		case next.Signal == syscall.SIGKILL || next.Signal == syscall.SIGCONT:
			signalGroups(members(next.Only), next.Signal)
		default:
			request, first := newStopRequest(next.Signal), members(next.Only)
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
		time.Sleep(sweepPeriod)
	}
}

// signalGroups signals whole process groups, which also reaches what is forked meanwhile.
func signalGroups(processes []kin, sig syscall.Signal) {
	signalled := map[int]bool{}
	for _, process := range processes {
		// One that is being reaped may show no group.
		if process.group > 1 && !signalled[process.group] {
			signalled[process.group] = true
			_ = syscall.Kill(-process.group, sig)
		}
	}
}
