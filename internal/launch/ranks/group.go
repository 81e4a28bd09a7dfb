// Package ranks supervises the processes of one node's ranks: it starts them,
// passes on their output and signals, says how they ended, and leaves nothing of
// them behind, even if this process is killed. It knows nothing of the cluster.
package ranks

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/wake"
)

// killTimeout is how long SIGKILL may take. A hung driver or disk can block it.
const killTimeout = time.Minute

var errUnkillable = errors.New(
	"a rank's processes are still there a minute after SIGKILL; look for a hung device or file system")

// Group is ranks that start and stop together. Call Stop, however they end.
type Group struct {
	ranks    []*rank
	done     chan struct{}
	detector func() *BroadcastDetector
	// relayed means that the guards are delivering a stopRequest.
	relayed atomic.Bool
	// The first call of Stop sets these.
	noteKilled  sync.Once
	killed      []int
	unsignalled string
}

// Start starts a rank for each spec. One that cannot be started counts as failed.
func Start(specs ...Spec) *Group {
	g := &Group{done: make(chan struct{})}
	exits := make(chan struct{}, len(specs))
	for _, spec := range specs {
		g.ranks = append(g.ranks, startRank(spec, func() { exits <- struct{}{} }))
	}
	g.detector = sync.OnceValue(func() *BroadcastDetector {
		for _, r := range g.ranks {
			<-r.started // or the detector could see a signal that the ranks missed
		}
		return NewBroadcastDetector()
	})
	go g.detector()
	go func() {
		defer close(g.done)
		for range specs {
			if <-exits; slices.ContainsFunc(g.ranks, (*rank).failed) {
				return
			}
		}
	}()
	return g
}

// Done is closed once a rank has failed, or all have succeeded.
func (g *Group) Done() <-chan struct{} { return g.done }

// Succeeded reports whether every rank has exited with status 0.
func (g *Group) Succeeded() bool {
	return !slices.ContainsFunc(g.ranks, func(r *rank) bool { return !wake.Closed(r.exited) || r.failed() })
}

// Failures returns the ranks that have failed; see FindFailures.
func (g *Group) Failures() []Failure {
	return FindFailures(len(g.ranks), func(i int) State { return g.ranks[i].state() })
}

// Inspect says whether a rank has exited, whether it or a process of its own is
// stopped, and what it wrote last.
func (g *Group) Inspect(index int) (exited, frozen bool, lastLines string) {
	r := g.ranks[index]
	return wake.Closed(r.exited), r.frozen(), r.output.lastLines()
}

// Process returns a rank's process id, which is zero if it could not be started,
// and its status if it has exited.
func (g *Group) Process(index int) (pid int, status *int) {
	r := g.ranks[index]
	<-r.started
	if !wake.Closed(r.exited) {
		return r.pid, nil
	}
	return r.pid, &r.final.Exit.Status
}

// Signal sends sig to each rank's own process in a moment, unless it was sent to every process.
func (g *Group) Signal(sig syscall.Signal) {
	time.AfterFunc(broadcastSpread, func() {
		if g.detector().saw(sig) {
			return
		}
		for _, r := range g.ranks {
			r.send(guardRequest{Signal: sig})
		}
	})
}

// Interrupt asks the ranks to stop, unless sig has just been sent to every process. What they have started gets
// sig in its turn; see stopRequest. SIGKILL goes to all at once.
func (g *Group) Interrupt(sig syscall.Signal) { g.InterruptGroups(sig, nil) }

// InterruptNow is Interrupt for a caller that has not been signalled itself, and so need not wait to see whether
// the ranks are.
func (g *Group) InterruptNow(sig syscall.Signal) { g.interrupt(sig, nil, 0) }

// InterruptGroups is Interrupt for some process groups. Those that the ranks did
// not start are left alone, so the ids may be stale.
func (g *Group) InterruptGroups(sig syscall.Signal, groups []int) {
	g.interrupt(sig, groups, broadcastSpread)
}

func (g *Group) interrupt(sig syscall.Signal, groups []int, wait time.Duration) {
	if sig != syscall.SIGKILL {
		spread, cancel := context.WithTimeout(context.Background(), wait)
		defer cancel()
		if !g.await(spread, gone) && g.detector().saw(sig) {
			sig = syscall.SIGCONT
		} else {
			g.relayed.Store(true)
		}
	}
	for _, r := range g.ranks {
		r.send(guardRequest{Signal: sig, WholeTree: true, Only: groups})
	}
}

func gone(r *rank) <-chan struct{} { return r.gone }

// Stop waits for the ranks and everything that they started to exit, and kills
// what is left when grace ends. It fails only if something cannot be killed.
func (g *Group) Stop(grace context.Context) error {
	g.await(grace, gone)
	g.noteKilled.Do(func() {
		g.killed = g.Running()
		var left []procInfo
		for _, i := range g.killed {
			if r := g.ranks[i]; g.relayed.Load() && wake.Closed(r.started) {
				left = append(left, processTree(r.guard, r.pid)...)
			}
		}
		g.unsignalled = describeUnsignalled(left)
	})
	for _, r := range g.ranks {
		_ = r.requests.Close()
	}
	ctx, cancel := awake.WithTimeout(context.WithoutCancel(grace), killTimeout)
	defer cancel()
	if !g.await(ctx, gone) {
		return errUnkillable
	}
	g.detector().Close()
	return nil
}

// Running returns the indices of the ranks that still have a process.
func (g *Group) Running() (indices []int) {
	for i, r := range g.ranks {
		if !wake.Closed(r.gone) {
			indices = append(indices, i)
		}
	}
	return indices
}

// Killed returns the indices of the ranks that still had a process when Stop's grace ended.
func (g *Group) Killed() []int { return g.killed }

// Unsignalled describes the processes that Stop killed before Interrupt's signal had reached them. It is empty if
// there were none.
func (g *Group) Unsignalled() string { return g.unsignalled }

// Flush waits, after Stop, until all output has been passed on or ctx ends.
func (g *Group) Flush(ctx context.Context) {
	g.await(ctx, func(r *rank) <-chan struct{} { return r.drained })
}

func (g *Group) await(ctx context.Context, event func(*rank) <-chan struct{}) bool {
	for _, r := range g.ranks {
		select {
		case <-event(r):
		case <-ctx.Done():
			return false
		}
	}
	return true
}
