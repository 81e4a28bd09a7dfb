package rendezvous

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

// keeping starts a round of two nodes that ask for its store to be kept.
func (w *world) keeping() (a, b *agent, fence *pb.Token) {
	keep := func(join *pb.JoinRun) { join.KeepStore = true }
	a, b = w.agent("a", keep, ranked(0)).join(), w.agent("b", keep, ranked(1)).join()
	w.pass(lastCall)
	return a, b, a.view().GetAssignment().GetFence()
}

func (w *world) requireStore(fence *pb.Token, open bool) {
	require.Equal(w.t, open, w.CheckFence(fence) == nil)
	require.Equal(w.t, open, w.restored().CheckFence(fence) == nil)
	if open {
		require.Empty(w.t, w.deleted)
	} else {
		require.Len(w.t, w.deleted, 1)
		require.Contains(w.t, w.woken, FenceTopic(fence))
	}
}

func TestStoreIsKeptUntilItsRanksAreGone(t *testing.T) {
	failed := func(restarts uint32) (*world, *agent, *agent, *pb.Token) {
		w := newWorld(t, 2, 2, restarts)
		a, b, fence := w.keeping()
		a.crash()
		b.report(false)
		w.requireStore(fence, true)
		return w, a, b, fence
	}
	t.Run("when the job grows", func(t *testing.T) {
		w := newWorld(t, 2, 3, 0)
		a, b, fence := w.keeping()
		w.agent("c").join()
		a.report(false)
		b.report(false)
		a.join()
		b.askToWait()
		w.requireStore(fence, true)
		requireError(t, w.checkRunning(fence), pb.Code_CODE_FENCED, "round 1")
		b.join()
		w.requireStore(fence, false)
	})
	t.Run("when the job fails", func(t *testing.T) {
		w, a, b, fence := failed(0)
		w.endLease(a.Lease, false)
		w.requireStore(fence, true)
		w.endLease(b.Lease, true)
		w.requireStore(fence, false)
	})
	t.Run("however long they take to save", func(t *testing.T) {
		for _, withSpare := range []bool{true, false} {
			w, a, b, fence := failed(1)
			a.join()
			if withSpare {
				w.agent("spare").join()
			}
			for range 2 * joinTimeout / regroupMillis {
				b.askToWait()
				w.pass(regroupMillis - 1)
			}
			w.requireStore(fence, true)
			b.join()
			assert.Equal(t, []string{"a", "b"}, w.members())
			w.requireStore(fence, false)
		}
	})
	t.Run("but not into the next round", func(t *testing.T) {
		w, a, b, fence := failed(1)
		b.askToWait()
		a.join()
		w.agent("spare").join()
		w.requireStore(fence, true)
		w.pass(regroupMillis)
		assert.Equal(t, running, w.run().GetState())
		w.requireStore(fence, false)
	})
	t.Run("nor into the first round of the next run", func(t *testing.T) {
		w, _, _, fence := failed(0)
		w.agent("again").join()
		w.requireStore(fence, true)
		twin := w.restored()
		twin.settings = w.settings
		for _, replica := range []*world{w, twin} {
			replica.agent("and again").join()
			replica.requireStore(fence, false)
		}
	})
	t.Run("nor through a restore", func(t *testing.T) {
		w, _, _, fence := failed(1)
		w.AbandonAll()
		w.requireStore(fence, false)
	})
}

func TestLeavingNodeEndsTheRoundAndKeepsItsStore(t *testing.T) {
	for version, want := range map[uint32]pb.RunState{1: running, 2: ending} {
		w := newWorld(t, 2, 2, 1)
		w.version = version
		a, b, fence := w.keeping()
		report := &pb.ReportRound{Ref: a.Ref, Round: 1, Leaving: true}
		_, err := w.Apply("team", &pb.RendezvousCommand{Command: &pb.RendezvousCommand_Report{Report: report}})
		require.Nil(t, err)
		assert.Equal(t, want, b.view().GetState())
		w.requireStore(fence, true)
		if want == ending {
			assert.Equal(t, "a (ranks 0-1) left", b.view().GetEnding().GetSummary())
			b.report(false)
			before := b.view()
			assert.True(t, before.GetLeaving())
			w.endLease(a.Lease, false)
			assert.False(t, b.view().GetLeaving())
			assert.Greater(t, b.view().GetEpoch(), before.GetEpoch())
		}
	}
}

func TestFixedRoundOutlastsEveryLease(t *testing.T) {
	allLost := func() (*world, *agent, *pb.Token) {
		w := newWorld(t, 2, 2, 0)
		a, b, fence := w.keeping()
		w.endLease(a.Lease, true)
		w.endLease(b.Lease, true)
		w.pass(joinTimeout - 1)
		w.requireStore(fence, true)
		return w, a, fence
	}
	t.Run("and takes a node back", func(t *testing.T) {
		w, a, fence := allLost()
		a.Lease = w.grant()
		a.askToWait()
		w.pass(joinTimeout)
		w.requireStore(fence, true)
	})
	t.Run("but not for ever", func(t *testing.T) {
		w, _, fence := allLost()
		w.pass(1)
		w.requireStore(fence, false)
		assert.Equal(t, abandoned, w.run().GetState())
	})
	t.Run("nor a relaunch of another size", func(t *testing.T) {
		w, _, fence := allLost()
		w.settings = &pb.RunSettings{MinNodes: 4, MaxNodes: 4, JoinTimeoutMs: joinTimeout}
		assert.Equal(t, waiting, w.agent("d", ranked(3)).join().view().GetRole())
		w.requireStore(fence, false)
	})
}

// A leader of the first release logs a field that it does not know, and applies the call without it.
func TestVersion1KeepsNoStore(t *testing.T) {
	w := newWorld(t, 2, 2, 0)
	w.version = 1
	a, _, fence := w.keeping()
	a.crash()
	w.requireStore(fence, false)
}
