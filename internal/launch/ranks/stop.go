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

// deliveryPause is a guard's wait between two looks at its family. Each reads every process of the machine, and a
// save can take minutes.
func deliveryPause(stopping time.Duration) time.Duration {
	if stopping < time.Second {
		return deliveryPeriod
	}
	return time.Second
}

// wrappers are programs that neither pass a signal on to their command nor can be relied on to die of it.
var wrappers = []string{"ash", "bash", "busybox", "csh", "dash", "fish", "ksh", "mksh", "sh", "tcsh", "time", "zsh"}

func isWrapper(pid int) bool { return slices.Contains(wrappers, filepath.Base(program(pid))) }

// stopRequest takes one signal down a family of processes, to each of them at most once.
//
// A program that is saving its work needs its helpers: a DataLoader raises if a worker dies. So a process is
// signalled only once its parent has exited, unless that parent is a shell. For the same reason the "tee" at the
// end of a pipeline is signalled only once nothing writes to it.
type stopRequest struct {
	signal syscall.Signal
	// sent has the processes whose turn has come. It is false for those that still have a writer.
	sent map[int]bool
}

func newStopRequest(sig syscall.Signal) *stopRequest {
	return &stopRequest{signal: sig, sent: map[int]bool{}}
}

// deliver signals those whose turn it is. Call it until the family is gone.
func (s *stopRequest) deliver(family []kin) {
	living, children := map[int]bool{}, map[int][]kin{}
	for _, process := range family {
		living[process.pid] = true
		children[process.parent] = append(children[process.parent], process)
	}
	maps.DeleteFunc(s.sent, func(pid int, _ bool) bool { return !living[pid] })

	due := slices.DeleteFunc(slices.Clone(family), func(process kin) bool {
		_, hadTurn := s.sent[process.pid]
		return living[process.parent] && !hadTurn
	})
	for i := 0; i < len(due); i++ {
		pid := due[i].pid
		if s.sent[pid] {
			continue
		}
		if s.sent[pid] = !readsFrom(pid, family); !s.sent[pid] {
			continue
		}
		if isWrapper(pid) {
			due = append(due, children[pid]...)
		}
		_ = syscall.Kill(pid, s.signal) // it may have just exited
	}
}

// describeUnsignalled tells of the processes that a stopRequest is leaving to their parents, if there are any.
// Nothing tells a trainer whose parent only waits for it from the helper of a parent that is saving.
func describeUnsignalled(family []kin) string {
	var programs []string
	for _, process := range family {
		if slices.ContainsFunc(family, func(k kin) bool { return k.pid == process.parent }) && !isWrapper(process.parent) {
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
