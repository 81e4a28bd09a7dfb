package clustertest

import (
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/testbed"
	pb "github.com/muster/muster/proto/muster/v1"
)

// register is one key whose value only rises, so that any read can be judged.
type register struct {
	*cluster
	latest int
}

const registerKey = "register"

func readRegister() *pb.Request { return ops.Batch(ops.Get([]byte(registerKey))) }

// raise writes the next n values. The last is acknowledged when it returns.
func (r *register) raise(store *client.Client, n int) {
	r.t.Helper()
	ctx := testContext(r.t)
	waits := make([]func() (*pb.Response, error), n)
	for i := range waits {
		r.latest++
		waits[i] = store.Start(ctx, ops.Batch(ops.Put([]byte(registerKey), []byte(strconv.Itoa(r.latest)), 0)))
	}
	for _, wait := range waits {
		_, err := wait()
		require.NoError(r.t, err)
	}
}

func (r *register) probe(m *testbed.Member) *testbed.Probe {
	r.t.Helper()
	probe, err := m.Probe(testContext(r.t))
	require.NoError(r.t, err)
	r.t.Cleanup(probe.Close)
	return probe
}

// requireFresh takes the answer to a read already sent to m. A refusal is fine,
// and m is asked again; the first value it gives must be the latest.
func (r *register) requireFresh(m *testbed.Member, response *pb.Response, err error) {
	r.t.Helper()
	eventually(r.t, m.Name+" answers a read", func() bool {
		if err != nil {
			response, err = m.Ask(testContext(r.t), readRegister())
		}
		return err == nil
	})
	require.Equal(r.t, strconv.Itoa(r.latest), string(ops.Found(ops.First(response)).GetValue()), "%s served a stale read", m)
}

// A reply proves only that its sender followed the leader when the request was
// sent. Here a deposed leader is handed such replies after a read has arrived.
func TestDeposedLeaderIsNotFooledByDelayedReplies(t *testing.T) {
	t.Parallel()
	r := &register{cluster: startCluster(t, 3)}
	for _, round := range []struct {
		// paused: the leader wakes to find the read and the replies waiting.
		paused bool
		// earlierRead: among the replies are confirmations meant for another read.
		earlierRead bool
	}{{}, {paused: true}, {earlierRead: true}, {paused: true, earlierRead: true}, {}} {
		old := r.leader()
		rest := r.Others(old)
		successors, earlier, late := r.client(rest...), r.probe(old), r.probe(old)
		r.raise(successors, 1)

		for _, m := range rest {
			old.LinkTo(m).HoldReplies()
		}
		if round.earlierRead {
			require.NoError(t, earlier.Send(readRegister()))
		}
		eventually(t, "replies are held", func() bool {
			return slices.ContainsFunc(rest, func(m *testbed.Member) bool { return old.LinkTo(m).HasReplies() })
		})
		if round.paused {
			old.Pause()
		}
		r.Isolate(testbed.Silent, old)
		r.raise(successors, 1)

		require.NoError(t, late.Send(readRegister()))
		if round.paused {
			old.Resume()
		} else {
			r.statusOf(old) // A round trip, to let the read get in ahead of the replies.
		}
		for _, m := range rest {
			old.LinkTo(m).ReleaseReplies()
		}
		eventually(t, "the old leader steps down", func() bool { return r.statusOf(old).GetLeaderId() != old.ID() })
		r.Heal()
		response, err := late.Recv()
		r.requireFresh(old, response, err)
		r.waitHealthy()
	}
}

// The delay keeps the news of the last commit from the followers, so the next
// leader holds an acknowledged write that it does not know to be committed.
func TestNewLeaderDoesNotReadBeforeItHasCaughtUp(t *testing.T) {
	t.Parallel()
	r := &register{cluster: startCluster(t, 3)}
	for range 2 {
		old := r.leader()
		rest := r.Others(old)
		store, probes := r.client(old), []*testbed.Probe{r.probe(rest[0]), r.probe(rest[1])}
		for _, m := range rest {
			old.LinkTo(m).Delay(40 * time.Millisecond)
		}
		r.raise(store, 1000)
		r.Isolate(testbed.Closed, old)
		old.Kill()

		for _, probe := range probes {
			require.NoError(t, probe.Send(readRegister()))
		}
		for i, probe := range probes {
			response, err := probe.Recv()
			r.requireFresh(rest[i], response, err)
		}
		r.Heal()
		r.restart()
	}
}

// The follower can still ask the leader how far to read, but gets no entries.
func TestLaggingFollowerWaitsBeforeItReads(t *testing.T) {
	t.Parallel()
	r := &register{cluster: startCluster(t, 3)}
	follower := r.Others(r.leader())[0]
	store, probe := r.client(r.Others(follower)...), r.probe(follower)
	r.raise(store, 1)
	r.waitConverged()

	for _, m := range r.Others(follower) {
		m.LinkTo(follower).HoldRequests()
	}
	r.raise(store, 1000)
	require.NoError(t, probe.Send(readRegister()))

	stale := readRegister()
	stale.Serializable = true
	response, err := follower.Ask(testContext(t), stale)
	require.NoError(t, err)
	require.Equal(t, "1", string(ops.Found(ops.First(response)).GetValue()), "the follower should be behind")

	r.Heal()
	response, err = probe.Recv()
	r.requireFresh(follower, response, err)
}

// After a restart the whole log is committed, and none of it applied.
func TestRestartedMembersDoNotReadBeforeReplay(t *testing.T) {
	t.Parallel()
	r := &register{cluster: startCluster(t, 3)}
	store := r.client()
	for range 200 {
		r.raise(store, 5)
	}
	r.KillAll()
	require.NoError(t, r.Restart())
	for _, m := range r.Members {
		response, err := m.Ask(testContext(t), readRegister())
		r.requireFresh(m, response, err)
	}
}
