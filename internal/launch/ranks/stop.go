package ranks

import (
	"cmp"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"
)

// deliveryPeriod is how soon a process whose parent has exited is asked to stop, early in a stop.
const deliveryPeriod = 100 * time.Millisecond

// deliveryPause is how long a guard waits between polls of its process tree. Each poll reads every process of the
// machine, and a save can take minutes.
func deliveryPause(stopping time.Duration) time.Duration {
	if stopping < time.Second {
		return deliveryPeriod
	}
	return time.Second
}

// forwardTime is how long a wrapper that handles the signal has to pass it on to its command.
const forwardTime = 500 * time.Millisecond

// shells are programs that do not reliably pass a signal on to their commands, or die of it.
var shells = []string{"ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "sh", "tcsh", "time", "zsh"}

// isWrapper reports whether a process only runs commands, so that its children do the work and are not its helpers.
func isWrapper(pid int) bool {
	name := filepath.Base(program(pid))
	// Another muster waits for its guards, and stops its own ranks.
	return slices.Contains(shells, name) || name != "muster" && onlyWaits(pid)
}

// stopRequest delivers one signal down a process tree, to each process at most once.
//
// A program that is saving its work needs its helpers: a DataLoader raises if a worker dies. So a process is
// signalled only once its parent has exited, unless that parent is a wrapper. For the same reason the "tee" at the
// end of a pipeline is signalled only once nothing writes to it.
type stopRequest struct {
	signal syscall.Signal
	// sent has the processes whose turn has come. It is false for those that still have a writer.
	sent map[int]bool
}

func newStopRequest(sig syscall.Signal) *stopRequest {
	return &stopRequest{signal: sig, sent: map[int]bool{}}
}

// deliver signals the processes whose turn it is. Call it until the process tree is gone.
func (s *stopRequest) deliver(tree []procInfo) {
	living, children := map[int]bool{}, map[int][]int{}
	for _, process := range tree {
		living[process.pid] = true
		children[process.parent] = append(children[process.parent], process.pid)
	}
	maps.DeleteFunc(s.sent, func(pid int, _ bool) bool { return !living[pid] })

	// claim returns the processes to signal now, out of those whose turn has come.
	claim := func(pids []int) (due []int) {
		for _, pid := range pids {
			if s.sent[pid] {
				continue
			}
			if s.sent[pid] = !readsFrom(pid, tree); s.sent[pid] {
				due = append(due, pid)
			}
		}
		return due
	}
	var roots []int
	for _, process := range tree {
		if _, hadTurn := s.sent[process.pid]; hadTurn || !living[process.parent] {
			roots = append(roots, process.pid)
		}
	}
	// Find every wrapper first, since a signal changes what a process is doing.
	var levels []level
	for due := claim(roots); len(due) > 0; {
		current := level{targets: due}
		due = nil
		for _, pid := range current.targets {
			if !isWrapper(pid) {
				continue
			}
			commands := claim(children[pid])
			due = append(due, commands...)
			if catches(pid, s.signal) {
				current.paused = append(current.paused, commands...)
			}
		}
		levels = append(levels, current)
	}
	for _, l := range levels {
		l.signal(s.signal)
	}
}

// level is processes that are signalled together. The commands of the wrappers among them are the next level.
type level struct {
	targets []int
	// paused are the commands whose wrapper has a handler, and so may pass the signal on. They are stopped until
	// their own level is signalled. The kernel merges equal signals to a stopped process, so each gets just one.
	paused []int
}

func (l level) signal(sig syscall.Signal) {
	signalEach(l.paused, syscall.SIGSTOP)
	for deadline := time.Now().Add(forwardTime); slices.ContainsFunc(l.paused, runs) && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	signalEach(l.targets, sig)
	signalEach(l.targets, syscall.SIGCONT)
	if len(l.paused) > 0 {
		time.Sleep(forwardTime)
	}
}

func signalEach(pids []int, sig syscall.Signal) {
	for _, pid := range pids {
		_ = syscall.Kill(pid, sig) // it may have just exited
	}
}

// describeUnsignalled names the processes that a stopRequest is leaving to their parents, if there are any.
// A trainer whose parent polls for its exit looks just like the helper of a parent that is saving.
func describeUnsignalled(tree []procInfo) string {
	var programs []string
	for _, process := range tree {
		hasParent := slices.ContainsFunc(tree, func(k procInfo) bool { return k.pid == process.parent })
		if hasParent && !isWrapper(process.parent) {
			programs = append(programs, filepath.Base(cmp.Or(program(process.pid), "unknown")))
		}
	}
	if len(programs) == 0 {
		return ""
	}
	slices.Sort(programs)
	return fmt.Sprintf("child processes (%s) were never signalled by muster, since their parent was still running: "+
		"a program that handles the signal must pass it on", strings.Join(slices.Compact(programs), ", "))
}
