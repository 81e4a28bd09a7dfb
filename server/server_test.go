package server

import (
	"bytes"
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/request"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestAnyMemberServesAnyCall(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 3, 5} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, size)
			for n := 1; n <= 50; n++ {
				c.do(n%size, add("counter"))
				require.Equal(t, fmt.Sprint(n), c.value((n+1)%size, "counter"))
			}
			c.requireSameState()
		})
	}
}

func TestPipelinedAddsApplyOnceAndInOrderWhileLeadersGo(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	total := int64(0)
	for range 4 {
		leader := c.leader()
		member := c.members[(leader+1)%3]
		var waits []func() (*pb.Response, error)
		var stopping sync.WaitGroup
		for i := range 2000 {
			if i == 1000 {
				stopping.Go(func() { c.stop(leader) })
			}
			waits = append(waits, member.Start(c.ctx, add("counter")))
		}
		for _, wait := range waits {
			response, err := wait()
			require.NoError(t, err)
			total++
			require.Equal(t, total, response.GetTxn().GetResults()[0].GetSum())
		}
		stopping.Wait()
		c.start(leader)
	}
	require.Equal(t, fmt.Sprint(total), c.value(0, "counter"))
	c.requireSameState()
}

func TestLargestValuesReachAFollowerThatWasAway(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	away := c.follower()
	c.stop(away)
	value := bytes.Repeat([]byte("v"), request.MaxValueBytes)
	for i := range 6 { // more than one frame holds
		c.persist((away+1+i%2)%3, put(fmt.Sprint(i), value))
	}
	c.start(away)
	require.Len(t, c.persist(away, get("5")).GetTxn().GetResults()[0].GetKvs()[0].GetValue(), len(value))
}

func TestFollowerCatchesUpBySnapshotAndRestartsFromIt(t *testing.T) {
	t.Parallel()
	for _, logStore := range []string{"wal", "bolt"} {
		t.Run(logStore, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, 3, func(config *Config) { config.SnapshotCount, config.LogStore = 20, logStore })
			away := c.follower()
			missedFrom := c.members[away].node.LastIndex()
			c.stop(away)
			other, adds := (away+1)%3, 0
			for compacted := false; !compacted; adds++ {
				c.do(other, add("counter"))
				first, err := c.members[c.leader()].disk.Log.FirstIndex()
				require.NoError(t, err)
				compacted = first > missedFrom+50
			}
			c.start(away)
			require.Equal(t, fmt.Sprint(adds), c.value(away, "counter"))
			c.do(away, add("counter"))

			for i := range c.members {
				c.stop(i)
			}
			for i := range c.members {
				c.start(i)
			}
			require.Equal(t, fmt.Sprint(adds+1), c.value(away, "counter"))
			c.requireSameState()
		})
	}
}

func TestWaitAndWatchOnAFollowerWake(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	follower := c.members[c.follower()]
	watch := follower.OpenWatch(c.ctx, &pb.WatchRequest{Key: []byte("a")})
	created, err := watch.Recv()
	require.NoError(t, err)
	require.True(t, created.GetCreated())

	var waiting sync.WaitGroup
	waiting.Go(func() {
		wait := &pb.Wait{Keys: [][]byte{[]byte("a"), []byte("b")}, ReturnValues: true, Waiter: "host7"}
		response, err := follower.Do(c.ctx, &pb.Request{Body: &pb.Request_Wait{Wait: wait}})
		if assert.NoError(t, err) {
			assert.Equal(t, "1", string(response.GetWait().GetKvs()[0].GetValue()))
		}
	})
	require.Eventually(t, func() bool {
		waits := c.do(c.leader(), &pb.Request{Body: &pb.Request_ListWaits{ListWaits: &pb.ListWaits{}}}).GetWaits()
		return waits.GetTotal() == 2 && waits.GetBlocked()[0].GetWaiter() == "host7"
	}, testTimeout, testPoll)
	for _, req := range []*pb.Request{put("a", []byte("1")), del("a"), put("b", nil)} {
		c.do(c.leader(), req)
	}
	waiting.Wait()

	var deleted []bool
	for len(deleted) < 2 {
		response, err := watch.Recv()
		require.NoError(t, err)
		for _, event := range response.GetEvents() {
			deleted = append(deleted, event.GetDeleted())
		}
	}
	require.Equal(t, []bool{false, true}, deleted)
}

func TestNoQuorumNamesTheMissingMembers(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3)
		c.do(0, put("k", []byte("v")))
		c.stop(1)
		c.stop(2)
		require.EventuallyWithT(t, func(t *assert.CollectT) {
			assert.Regexp(t, `^no quorum: member m0 .* cannot reach m1 \(.*\), m2 \(.*\); 2 of the 3`,
				c.members[0].Health().GetTrouble())
		}, testTimeout, testPoll)

		for _, req := range []*pb.Request{get("k"), put("k", []byte("late"))} {
			ctx, cancel := context.WithTimeout(c.ctx, 50*time.Millisecond)
			_, err := c.members[0].Do(ctx, req)
			cancel()
			require.Equal(t, pb.Code_CODE_NO_QUORUM, pb.AsError(err).GetCode())
		}
		stale := get("k")
		stale.Serializable = true
		require.Len(t, c.do(0, stale).GetTxn().GetResults()[0].GetKvs(), 1)

		// The write that was given up gave its slot to a no-op, and holds nothing back.
		c.start(1)
		c.do(0, put("other", nil))
		require.Equal(t, "v", c.value(0, "k"))
	})
}

func TestHandOverLeavesAnotherLeader(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3)
		for i := range c.members {
			c.do(i, add("counter"))
		}
		old := c.members[c.leader()]
		require.True(t, old.node.TransferLeadership(c.ctx))
		require.False(t, old.node.Leadership().Local)
		old.HandOver()
		require.Contains(t, old.Health().GetTrouble(), "shutting down")
	})
}

func TestCredentialsNeverReachTheLog(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	req := put("k", []byte("public"))
	req.Credential = "secret"
	c.do(0, req)
	logged := bytes.Join(c.entries(0), nil)
	require.Contains(t, string(logged), "public")
	require.NotContains(t, string(logged), "secret")
}

func TestMembersOfAnotherClusterAreRefused(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3, func(config *Config) { config.ClusterToken = config.Name })
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		m := c.members[0]
		assert.ErrorContains(t, m.node.Unreachable(m.node.Roster().Peers[0].ID), "m1 belongs to cluster")
	}, testTimeout, testPoll)
}

func TestBadConfigurationsAreNamed(t *testing.T) {
	a, b := Peer{"a", []string{"http://127.0.0.1:1"}}, Peer{"b", []string{"http://127.0.0.1:2"}}
	for want, cluster := range map[string][]Peer{
		`no member named "a"`:           {b},
		"gives the name a to both":      {a, {"a", b.URLs}},
		"gives the address 127.0.0.1:1": {a, {"b", a.URLs}},
		"not of the form":               {{"a", []string{"127.0.0.1:1"}}},
		"has no peer URL":               {{Name: "a"}},
	} {
		_, err := Start(t.Context(), Config{Name: "a", DataDir: t.TempDir(), InitialCluster: cluster})
		require.ErrorContains(t, err, want)
	}

	dir := t.TempDir()
	first, err := Start(t.Context(), Config{Name: "a", DataDir: dir, InitialCluster: []Peer{a}})
	require.NoError(t, err)
	require.NoError(t, first.Close())
	_, err = Start(t.Context(), Config{Name: "b", DataDir: dir, InitialCluster: []Peer{b}})
	require.ErrorContains(t, err, `belongs to member "a", not "b"`)
}
