package ranks

import (
	"context"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/wake"
)

// Frozen reports whether a rank that another process started is stopped, or has a
// stopped process in the group that it leads.
func Frozen(parent, rank int) bool {
	return slices.ContainsFunc(processTree(parent, rank),
		func(k procInfo) bool { return k.stopped && (k.pid == rank || k.group == rank) })
}

// externalTree is a rank that another process started, with the group that it leads and their descendants.
// With no guard to adopt them, orphans are known only from earlier polls.
type externalTree struct {
	rank  int
	known map[int]bool
	gone  atomic.Bool
}

func (e *externalTree) members(all []procInfo) (found []procInfo) {
	known := map[int]bool{}
	for grew := true; grew; {
		grew = false
		for _, p := range all {
			if !known[p.pid] && (p.pid == e.rank || p.group == e.rank || e.known[p.pid] || known[p.parent]) {
				found = append(found, p)
				known[p.pid] = true
				grew = true
			}
		}
	}
	e.known = known
	return found
}

// External is ranks that another process started, and that are to be stopped.
type External struct {
	trees       []externalTree
	unsignalled string
}

// NewExternal skips a process id of zero.
func NewExternal(pids []int) *External {
	e := &External{trees: make([]externalTree, len(pids))}
	for i, pid := range pids {
		e.trees[i].rank = pid
		e.trees[i].gone.Store(pid <= 1)
	}
	return e
}

// Running returns the indices of the ranks that Stop has not yet found gone. Any goroutine may call it.
func (e *External) Running() (indices []int) {
	for i := range e.trees {
		if !e.trees[i].gone.Load() {
			indices = append(indices, i)
		}
	}
	return indices
}

// pollUntilGone visits the process trees until none is left, or ctx ends.
func (e *External) pollUntilGone(ctx context.Context, period time.Duration, visit func(members []procInfo)) {
	for again := true; again; again = len(e.Running()) > 0 && wake.After(ctx, period) {
		all := processes()
		var members []procInfo
		for _, i := range e.Running() {
			found := e.trees[i].members(all)
			e.trees[i].gone.Store(len(found) == 0)
			members = append(members, found...)
		}
		visit(members)
	}
}

// Stop does what Group's Interrupt, Stop and Killed do. Unless the ranks' parent was signalled, it begins as
// InterruptNow does.
func (e *External) Stop(
	grace context.Context, sig syscall.Signal, signalled bool, detector *BroadcastDetector,
) (killed []int, err error) {
	send := func(sig syscall.Signal) func([]procInfo) {
		return func(members []procInfo) {
			for _, process := range members {
				_ = syscall.Kill(process.pid, sig) // it may have just exited
			}
		}
	}

	spread, cancel := context.WithTimeout(grace, broadcastSpread)
	defer cancel()
	if !signalled {
		cancel()
	}
	e.pollUntilGone(spread, deliveryPeriod, send(syscall.SIGCONT)) // a stopped process could not act on the signal
	if detector.saw(sig) {
		e.pollUntilGone(grace, deliveryPeriod, func([]procInfo) {})
	} else {
		request := newStopRequest(sig)
		var left []procInfo
		e.pollUntilGone(grace, deliveryPeriod, func(members []procInfo) { request.deliver(members); left = members })
		e.unsignalled = describeUnsignalled(left)
	}

	killed = e.Running()
	killing, cancel := awake.WithTimeout(context.WithoutCancel(grace), killTimeout)
	defer cancel()
	if e.pollUntilGone(killing, pollPeriod, send(syscall.SIGKILL)); len(e.Running()) > 0 {
		return killed, errUnkillable
	}
	return killed, nil
}

// Unsignalled is as Group's, once Stop has returned.
func (e *External) Unsignalled() string { return e.unsignalled }
