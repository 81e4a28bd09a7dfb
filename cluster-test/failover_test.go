package clustertest

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/testbed"
)

func TestSIGTERMHandsOverWithNoFailedCall(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	w := c.startWriters(c.client(), c.client(), c.client())
	handedOver := 0
	for range c.Members {
		c.waitWrites(w, 20)
		old := c.leader()
		logged := len(old.Log())
		require.NoError(t, old.Terminate(patient(t)))
		if strings.Contains(old.Log()[logged:], "leader elected") {
			handedOver++
		}
		c.waitWrites(w, 20)
		c.restart()
	}
	// A leader waits only so long for its successor, which a starved machine can exceed.
	assert.GreaterOrEqual(t, handedOver, len(c.Members)-1, "leaders that saw their successor before they left")
	require.NoError(t, w.finish(patient(t)))
	c.requireWrites(c.client(), w, 0)
	c.waitConverged()
}

func TestFiveMembersOutliveTwoAndNameTheMissingAtThree(t *testing.T) {
	t.Parallel()
	needs.Long(t)
	c := startCluster(t, 5)
	w := c.startWriters(c.client(), c.client())
	var dead []*testbed.Member
	for range 2 {
		c.waitWrites(w, 20)
		dead = append(dead, c.killLeader())
	}
	c.waitWrites(w, 20)

	dead = append(dead, c.killLeader())
	survivor := c.client(c.Others(dead...)[0])
	var err error
	eventually(t, "a survivor says that there is no quorum", func() bool {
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
	c.restart()
	c.waitWrites(w, 20)
	require.NoError(t, w.finish(patient(t)))
	c.requireWrites(c.client(), w, 0)
	c.waitConverged()
}

func TestAddWhoseReplyIsLostCountsOnce(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	store, ctx := c.client(), patient(t)
	_, err := store.Add(ctx, "counter", 1)
	require.NoError(t, err)
	for _, m := range c.Members {
		m.Clients().DropReplies()
	}
	added := make(chan int64, 1)
	go func() {
		sum, err := store.Add(ctx, "counter", 1)
		assert.NoError(t, err)
		added <- sum
	}()
	eventually(t, "the add has committed", func() bool {
		response, err := c.leader().Ask(ctx, ops.Batch(ops.Get([]byte("counter"))))
		return err == nil && string(ops.Found(ops.First(response)).GetValue()) == "2"
	})
	require.Empty(t, added)

	c.killLeader()
	c.Heal()
	assert.EqualValues(t, 2, <-added)
	sum, err := store.Add(ctx, "counter", 0)
	require.NoError(t, err)
	assert.EqualValues(t, 2, sum)
}

func TestClusterOutlivesItsLeadersHostBeingUnplugged(t *testing.T) {
	t.Parallel()
	c := startClusterOn(t, startHosts(t, "one", "two", "three"))
	w := c.startWriters(c.client(), c.client(), c.client())
	c.waitWrites(w, 20)
	old := c.leader()
	require.NoError(t, old.Host.Unplug())
	c.waitWrites(w, 20)
	require.NoError(t, old.Host.Plug())
	c.waitHealthy()
	require.NoError(t, w.finish(patient(t)))
	c.requireWrites(c.client(old), w, 0)
	c.waitConverged()
}
