package client_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestRegistration(t *testing.T) {
	t.Parallel()
	cluster := membertest.Start(t, 1)
	root := cluster.Client()
	ctx := membertest.Context(t)
	register := func(t *testing.T) (*client.Client, *client.Registration) {
		c := root.WithPrefix(t.Name())
		r := c.NewRegistration(time.Minute)
		require.NoError(t, r.Set(ctx, "address", []byte("host:1")))
		require.NoError(t, r.Set(ctx, "status", []byte("READY")))
		require.NoError(t, r.Set(ctx, "status", []byte("RUNNING")))
		return c, r
	}
	await := func(t *testing.T, c *client.Client, key, value string) client.LeaseID {
		kv, err := c.WaitGet(ctx, key)
		require.NoError(t, err)
		assert.Equal(t, value, string(kv.Value))
		return kv.Lease
	}
	count := func(t *testing.T, c *client.Client) [2]int {
		resp, err := c.Do(ctx, ops.Batch(ops.Count(), ops.LostBelow(nil)))
		require.NoError(t, err)
		return [2]int{int(ops.First(resp).GetCount()), len(resp.GetTxn().GetResults()[1].GetLost())}
	}

	t.Run("keys come back under one lease", func(t *testing.T) {
		c, r := register(t)
		first := await(t, c, "status", "RUNNING")
		require.NoError(t, c.Revoke(ctx, first))
		second := await(t, c, "status", "RUNNING")
		assert.NotContains(t, []client.LeaseID{0, first}, second)
		assert.Equal(t, second, await(t, c, "address", "host:1"))

		_, err := c.DeletePrefix(ctx, "")
		require.NoError(t, err)
		assert.Equal(t, second, await(t, c, "status", "RUNNING"))
		require.NoError(t, r.Close(ctx))
		assert.Equal(t, [2]int{0, 0}, count(t, c))
	})

	t.Run("a successor is not displaced", func(t *testing.T) {
		c, r := register(t)
		lease := await(t, c, "status", "RUNNING")
		require.NoError(t, c.Set(ctx, "address", []byte("successor:1")))
		require.NoError(t, c.Revoke(ctx, lease))
		await(t, c, "status", "RUNNING")
		require.NoError(t, r.Close(ctx))
		assert.Zero(t, await(t, c, "address", "successor:1"))
	})

	t.Run("a final value stays", func(t *testing.T) {
		c, r := register(t)
		require.NoError(t, r.SetFinal(ctx, "status", []byte("COMPLETED")))
		require.NoError(t, r.Close(ctx))
		assert.Zero(t, await(t, c, "status", "COMPLETED"))
		assert.Equal(t, [2]int{1, 0}, count(t, c))
	})

	t.Run("abandoned keys are lost until set or closed", func(t *testing.T) {
		c, r := register(t)
		require.NoError(t, r.Abandon(ctx))
		assert.Equal(t, [2]int{0, 2}, count(t, c))
		require.NoError(t, r.Set(ctx, "status", []byte("READY")))
		assert.Equal(t, [2]int{1, 1}, count(t, c))
		require.NoError(t, r.Close(ctx))
		assert.Equal(t, [2]int{0, 0}, count(t, c))
	})

	t.Run("an outage holds no call past its context", func(t *testing.T) {
		_, r := register(t)
		cluster.Stop(0)
		brief, cancel := context.WithTimeout(ctx, 50*time.Millisecond)
		defer cancel()
		require.ErrorIs(t, r.Set(brief, "status", nil), context.DeadlineExceeded)
		require.ErrorIs(t, r.Close(brief), context.DeadlineExceeded)
	})
}
