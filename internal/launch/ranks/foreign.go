package ranks

import (
	"context"
	"slices"
	"syscall"
	"time"

	"github.com/muster/muster/internal/launch/awake"
	"github.com/muster/muster/internal/plumbing/wake"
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

// StopForeign does what Group's Interrupt, Stop and Killed do, for ranks that another process started.
// A process id of zero is skipped. Unless that process was signalled, it acts as InterruptNow.
func StopForeign(grace context.Context, pids []int, sig syscall.Signal, signalled bool, witness *Witness) (killed []int, err error) {
	families := map[int]*foreignFamily{}
	for i, pid := range pids {
		if pid > 1 {
			families[i] = &foreignFamily{rank: pid}
		}
	}
	// sweep visits the families until none is left, or ctx ends.
	sweep := func(ctx context.Context, period time.Duration, visit func(members []kin)) {
		for again := true; again; again = len(families) > 0 && wake.After(ctx, period) {
			all := processes()
			var members []kin
			for i, family := range families {
				found := family.members(all)
				if members = append(members, found...); len(found) == 0 {
					delete(families, i)
				}
			}
			visit(members)
		}
	}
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
	sweep(spread, deliveryPeriod, send(syscall.SIGCONT)) // a stopped process could not act on the signal
	deliver := newStopRequest(sig).deliver
	if witness.saw(sig) {
		deliver = func([]kin) {}
	}
	sweep(grace, deliveryPeriod, deliver)

	for i := range pids {
		if families[i] != nil {
			killed = append(killed, i)
		}
	}
	patience, cancel := awake.WithTimeout(context.WithoutCancel(grace), killTimeout)
	defer cancel()
	if sweep(patience, sweepPeriod, send(syscall.SIGKILL)); len(families) > 0 {
		return killed, errUnkillable
	}
	return killed, nil
}
