package ranks

import (
	"context"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/muster/muster/internal/launch/awake"
	"github.com/muster/muster/internal/util/wake"
)

// Frozen reports whether a rank that another process started is stopped, or has a
// stopped process in the group that it leads.
func Frozen(parent, rank int) bool {
	return slices.ContainsFunc(family(parent, rank), func(k kin) bool { return k.stopped && (k.pid == rank || k.group == rank) })
}

// foreignFamily is a rank that another process started, with the group that it leads and their descendants.
// With no guard to adopt them, orphans are known only from earlier looks.
type foreignFamily struct {
	rank  int
	known map[int]bool
	gone  atomic.Bool
}

func (f *foreignFamily) members(all []kin) (found []kin) {
	known := map[int]bool{}
	for grew := true; grew; {
		grew = false
		for _, p := range all {
			if !known[p.pid] && (p.pid == f.rank || p.group == f.rank || f.known[p.pid] || known[p.parent]) {
				found, known[p.pid], grew = append(found, p), true, true
			}
		}
	}
	f.known = known
	return found
}

// Foreign is ranks that another process started, and that are to be stopped.
type Foreign struct {
	families    []foreignFamily
	unsignalled string
}

// NewForeign skips a process id of zero.
func NewForeign(pids []int) *Foreign {
	f := &Foreign{families: make([]foreignFamily, len(pids))}
	for i, pid := range pids {
		f.families[i].rank = pid
		f.families[i].gone.Store(pid <= 1)
	}
	return f
}

// Running returns the indices of the ranks that Stop has not yet found gone. Any goroutine may call it.
func (f *Foreign) Running() (indices []int) {
	for i := range f.families {
		if !f.families[i].gone.Load() {
			indices = append(indices, i)
		}
	}
	return indices
}

// sweep visits the families until none is left, or ctx ends.
func (f *Foreign) sweep(ctx context.Context, period time.Duration, visit func(members []kin)) {
	for again := true; again; again = len(f.Running()) > 0 && wake.After(ctx, period) {
		all := processes()
		var members []kin
		for _, i := range f.Running() {
			found := f.families[i].members(all)
			f.families[i].gone.Store(len(found) == 0)
			members = append(members, found...)
		}
		visit(members)
	}
}

// Stop does what Group's Interrupt, Stop and Killed do. Unless the ranks' parent was signalled, it begins as
// InterruptNow does.
func (f *Foreign) Stop(grace context.Context, sig syscall.Signal, signalled bool, witness *Witness) (killed []int, err error) {
	send := func(sig syscall.Signal) func([]kin) {
		return func(members []kin) {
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
	f.sweep(spread, deliveryPeriod, send(syscall.SIGCONT)) // a stopped process could not act on the signal
	if witness.saw(sig) {
		f.sweep(grace, deliveryPeriod, func([]kin) {})
	} else {
		request := newStopRequest(sig)
		var left []kin
		f.sweep(grace, deliveryPeriod, func(members []kin) { request.deliver(members); left = members })
		f.unsignalled = describeUnsignalled(left)
	}

	killed = f.Running()
	patience, cancel := awake.WithTimeout(context.WithoutCancel(grace), killTimeout)
	defer cancel()
	if f.sweep(patience, sweepPeriod, send(syscall.SIGKILL)); len(f.Running()) > 0 {
		return killed, errUnkillable
	}
	return killed, nil
}

// Unsignalled is as Group's, once Stop has returned.
func (f *Foreign) Unsignalled() string { return f.unsignalled }
