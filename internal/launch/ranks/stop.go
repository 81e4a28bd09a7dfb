package ranks

import (
	"maps"
	"path/filepath"
	"slices"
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
		if slices.Contains(wrappers, filepath.Base(program(pid))) {
			due = append(due, children[pid]...)
		}
		_ = syscall.Kill(pid, s.signal) // it may have just exited
	}
}
