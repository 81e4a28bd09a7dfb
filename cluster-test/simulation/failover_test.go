package simulation

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/simcluster"
	"github.com/muster/muster/internal/testkit/simnet"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server"
)

func TestFiveMembersOutliveTwoAndNameTheMissingAtThree(t *testing.T) {
	simulate(t, sized(5), func(t *testing.T, c cluster) {
		w := c.startWriters(c.Client(), c.Client())
		var dead []*simcluster.Member
		for range 2 {
			c.waitWrites(w, 20)
			dead = append(dead, c.killLeader())
		}
		c.waitWrites(w, 20)

		dead = append(dead, c.killLeader())
		survivor := c.Client(c.Others(dead...)[0])
		var err error
		c.Eventually("a survivor says that there is no quorum", func() bool {
			ctx, cancel := context.WithTimeout(t.Context(), time.Second)
			defer cancel()
			_, err = survivor.NumKeys(ctx)
			require.Error(t, err, "two of five served a read")
			return errors.Is(err, client.ErrNoQuorum)
		})
		for _, m := range dead {
			assert.ErrorContains(t, err, m.Name)
		}

		// The writers' calls were held all along.
		c.Restart()
		c.waitWrites(w, 20)
		c.finishWrites(c.Client(), w)
		c.WaitConverged()
	})
}

func TestAddWhoseReplyIsLostCountsOnce(t *testing.T) {
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		store, ctx := c.Client(), c.Context()
		_, err := store.Add(ctx, "counter", 1)
		require.NoError(t, err)
		c.Network.Break(simnet.Fault{From: simcluster.ClientHost, DropReplies: true})
		added := make(chan int64, 1)
		go func() {
			sum, err := store.Add(ctx, "counter", 1)
			assert.NoError(t, err)
			added <- sum
		}()
		c.Eventually("the add has committed", func() bool {
			response, err := c.Leader().Ask(ctx, ops.Batch(ops.Get([]byte("counter"))))
			return err == nil && string(ops.Found(ops.First(response)).GetValue()) == "2"
		})
		require.Empty(t, added)

		c.killLeader()
		c.Network.Heal()
		assert.EqualValues(t, 2, <-added)
		sum, err := store.Add(ctx, "counter", 0)
		require.NoError(t, err)
		assert.EqualValues(t, 2, sum)
	})
}

func (c cluster) waitArrived(member *simcluster.Member, name string, ranks int) {
	c.t.Helper()
	c.Eventually(fmt.Sprint(ranks, " ranks have arrived"), func() bool {
		resp, _ := member.Ask(c.Context(), ops.GetBarrier(name))
		return int(resp.GetRendezvous().GetBarrier().GetArrived()) == ranks
	})
}

// The leader dies with five of eight ranks at the barrier, and the fifth has not
// heard that its arrival, or the add before it, counted.
func TestBarrierSurvivesItsLeader(t *testing.T) {
	const size = 8
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		ctx, witness := c.Context(), c.Leader()
		var ranks errgroup.Group
		var want [][]byte
		for rank := range size {
			want = append(want, []byte(strconv.Itoa(rank)))
		}
		arrive := func(store *client.Client, rank int) {
			counted := store.Start(ctx, ops.Batch(ops.Add([]byte("count"), 1, pb.AddOp_ENCODING_DECIMAL)))
			ranks.Go(func() error {
				_, err := counted()
				return err
			})
			ranks.Go(func() error {
				arrival := client.Arrival{Size: size, Ranks: []int{rank}, Values: want[rank : rank+1]}
				values, err := store.Gather(ctx, "sync", arrival)
				assert.Equal(t, want, values)
				return err
			})
		}
		for rank := range 4 {
			arrive(c.Client(), rank)
		}
		c.waitArrived(witness, "sync", 4)

		fifth := c.Client()
		_, err := fifth.Add(ctx, "open a session", 1)
		require.NoError(t, err)
		c.Network.Break(simnet.Fault{From: simcluster.ClientHost, DropReplies: true})
		arrive(fifth, 4)
		c.waitArrived(witness, "sync", 5)
		witness = c.Others(c.killLeader())[0]
		c.Network.Heal()

		arrive(c.Client(), 5)
		arrive(c.Client(), 6)
		c.waitArrived(witness, "sync", 7)
		arrive(c.Client(), 7)
		require.NoError(t, ranks.Wait())
		count, err := c.Client().Get(ctx, "count")
		require.NoError(t, err)
		assert.Equal(t, "8", string(count.Value))
	})
}

// outliveLeader requires that writes go on after the leader is killed, and that none fails or is lost.
func (c cluster) outliveLeader() {
	c.t.Helper()
	w := c.startWriters(c.Client(), c.Client())
	c.waitWrites(w, 2)
	c.killLeader()
	c.waitWrites(w, 3)
	c.finishWrites(c.Client(), w)
}

func TestWritesResumeOnSlowDisks(t *testing.T) {
	t.Parallel()
	for _, delay := range []time.Duration{150 * time.Millisecond, 400 * time.Millisecond} {
		t.Run(delay.String(), func(t *testing.T) {
			config := simcluster.Config{Size: 3, SyncTime: delay}
			simulate(t, config, func(_ *testing.T, c cluster) { c.outliveLeader() })
		})
	}
}

func TestWritesResumeBetweenDistantMembers(t *testing.T) {
	simulate(t, sized(3), func(t *testing.T, c cluster) {
		for _, m := range c.Members {
			c.Network.Break(simnet.Fault{From: m.Name, Delay: 40 * time.Millisecond})
		}
		c.outliveLeader()
	})
}

func slowElections(config *server.Config) {
	config.ElectionTimeout, config.HeartbeatInterval = 50*time.Second, 100*time.Millisecond
}

func TestElectionTimeoutKeepsASilentLeaderButNotADeadOne(t *testing.T) {
	simulate(t, sized(3, slowElections), func(t *testing.T, c cluster) {
		leader := c.Leader()
		term := leader.Status().GetTerm()
		resume := leader.Freeze()
		// By default the others would have served this write many times over.
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		_, err := c.Client(c.Others(leader)...).Add(ctx, "held", 1)
		require.Error(t, err)
		resume()
		require.Equal(t, term, c.Leader().Status().GetTerm())

		c.outliveLeader()
	})
}
