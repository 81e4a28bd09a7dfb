package client_test

import (
	"context"
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/membertest"
)

// TestTypedMethods runs each case on one cluster of three, below a prefix of its own.
func TestTypedMethods(t *testing.T) {
	t.Parallel()
	root := membertest.Start(t, 3).Client()
	for name, check := range map[string]func(context.Context, *testing.T, *client.Client){
		"set and get":         checkSetAndGet,
		"several keys":        checkSeveralKeys,
		"add and append":      checkAddAndAppend,
		"compare and set":     checkCompareAndSet,
		"one winner":          checkOneWinner,
		"wait":                checkWait,
		"prefixes are paths":  checkPrefixesArePaths,
		"pages are pinned":    checkPagesArePinned,
		"transactions":        checkTransactions,
		"conditions":          checkConditions,
		"limits":              checkLimits,
		"watch":               checkWatch,
		"leases":              checkLeases,
		"kept lease outlives": checkKeptLeaseOutlivesAnother,
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			check(membertest.Context(t), t, root.WithPrefix(name))
		})
	}
}

func setKeys(ctx context.Context, t *testing.T, c *client.Client, keys ...string) {
	t.Helper()
	for _, key := range keys {
		require.NoError(t, c.Set(ctx, key, []byte("value of "+key)))
	}
}

func listKeys(ctx context.Context, t *testing.T, c *client.Client, opts client.ListOptions) (keys []string) {
	t.Helper()
	for kv, err := range c.List(ctx, opts) {
		require.NoError(t, err)
		keys = append(keys, kv.Key)
	}
	return keys
}

func checkSetAndGet(ctx context.Context, t *testing.T, c *client.Client) {
	const key = "k\x00\xff"
	_, err := c.Get(ctx, key)
	require.ErrorIs(t, err, client.ErrKeyNotFound)
	require.NotErrorIs(t, err, client.ErrOutcomeUnknown)

	require.NoError(t, c.Set(ctx, key, nil))
	first, err := c.Get(ctx, key)
	require.NoError(t, err)
	assert.True(t, first.Exists())
	assert.Empty(t, first.Value)

	require.NoError(t, c.Set(ctx, key, []byte("two")))
	second, err := c.Get(ctx, key)
	require.NoError(t, err)
	assert.Greater(t, second.ModRevision, first.ModRevision)
	assert.Equal(t, client.KeyValue{
		Key: key, Value: []byte("two"), CreateRevision: first.ModRevision, ModRevision: second.ModRevision, Version: 2,
	}, second)

	for _, want := range []bool{true, false} {
		existed, err := c.Delete(ctx, key)
		require.NoError(t, err)
		assert.Equal(t, want, existed)
	}
}

func checkSeveralKeys(ctx context.Context, t *testing.T, c *client.Client) {
	require.NoError(t, c.MultiSet(ctx, map[string][]byte{"a": []byte("1"), "b": []byte("2")}))
	kvs, err := c.MultiGet(ctx, "b", "gone", "a")
	require.NoError(t, err)
	require.Len(t, kvs, 3)
	assert.Equal(t, "2", string(kvs[0].Value))
	assert.Equal(t, client.KeyValue{Key: "gone"}, kvs[1])
	assert.Equal(t, "1", string(kvs[2].Value))
	assert.Equal(t, kvs[0].ModRevision, kvs[2].ModRevision)

	require.NoError(t, c.MultiSet(ctx, nil))
	require.NoError(t, c.Wait(ctx))
	kvs, err = c.MultiGet(ctx)
	require.NoError(t, err)
	assert.Empty(t, kvs)
}

func checkAddAndAppend(ctx context.Context, t *testing.T, c *client.Client) {
	sum, err := c.Add(ctx, "n", -3)
	require.NoError(t, err)
	assert.EqualValues(t, -3, sum)
	_, err = c.Add(ctx, "n", math.MinInt64)
	require.ErrorIs(t, err, client.ErrNotANumber)

	length, err := c.Append(ctx, "n", []byte(" apples"))
	require.NoError(t, err)
	assert.EqualValues(t, len("-3 apples"), length)
	_, err = c.Add(ctx, "n", 1)
	require.ErrorIs(t, err, client.ErrNotANumber)

	kv, err := c.Get(ctx, "n")
	require.NoError(t, err)
	assert.Equal(t, "-3 apples", string(kv.Value))
}

func checkCompareAndSet(ctx context.Context, t *testing.T, c *client.Client) {
	current, swapped, err := c.CompareAndSet(ctx, "k", nil, []byte("x"))
	require.NoError(t, err)
	assert.False(t, swapped, "a missing key is not an empty one")
	assert.Equal(t, client.KeyValue{Key: "k"}, current)

	require.NoError(t, c.Set(ctx, "k", nil))
	for _, want := range []bool{true, false} {
		current, swapped, err = c.CompareAndSet(ctx, "k", nil, []byte("x"))
		require.NoError(t, err)
		assert.Equal(t, want, swapped)
		stored, err := c.Get(ctx, "k")
		require.NoError(t, err)
		assert.Equal(t, stored, current)
		assert.Equal(t, "x", string(stored.Value))
	}
}

func checkOneWinner(ctx context.Context, t *testing.T, c *client.Client) {
	const racers = 16
	var seen [racers]string
	var won [racers]bool
	var racing sync.WaitGroup
	for i := range racers {
		racing.Go(func() {
			current, created, err := c.SetIfAbsent(ctx, "leader", fmt.Append(nil, i))
			assert.NoError(t, err)
			seen[i], won[i] = string(current.Value), created
		})
	}
	racing.Wait()
	assert.Contains(t, won, true)
	for i := range racers {
		assert.Equal(t, seen[0], seen[i])
		assert.Equal(t, seen[0] == fmt.Sprint(i), won[i])
	}
}

func checkWait(ctx context.Context, t *testing.T, c *client.Client) {
	var waiting sync.WaitGroup
	defer waiting.Wait()
	waiting.Go(func() { assert.NoError(t, c.Wait(ctx, "a", "b", "c")) })
	waiting.Go(func() {
		kv, err := c.WaitGet(ctx, "c")
		assert.NoError(t, err)
		assert.Equal(t, "c: value of c", kv.Key+": "+string(kv.Value))
	})

	setKeys(ctx, t, c, "b")
	brief, cancel := context.WithTimeout(ctx, 100*time.Millisecond)
	defer cancel()
	require.ErrorIs(t, c.Wait(brief, "a", "b", "c"), context.DeadlineExceeded)
	missing, err := c.Missing(ctx, "a", "b", "c")
	require.NoError(t, err)
	assert.Equal(t, []string{"a", "c"}, missing)
	setKeys(ctx, t, c, "a", "c")
}

func checkPrefixesArePaths(ctx context.Context, t *testing.T, c *client.Client) {
	setKeys(ctx, t, c, "trial1", "trial1/a", "trial1/b/c", "trial10/a")
	assert.Equal(t, []string{"trial1/a", "trial1/b/c"},
		listKeys(ctx, t, c, client.ListOptions{Below: "trial1", PageSize: 1}))
	assert.Equal(t, []string{"a", "b/c"}, listKeys(ctx, t, c.WithPrefix("trial1"), client.ListOptions{}))
	count, err := c.WithPrefix("trial1").NumKeys(ctx)
	require.NoError(t, err)
	assert.EqualValues(t, 2, count)

	deleted, err := c.DeletePrefix(ctx, "trial1")
	require.NoError(t, err)
	assert.EqualValues(t, 2, deleted)
	assert.Equal(t, []string{"trial1", "trial10/a"}, listKeys(ctx, t, c, client.ListOptions{}))
}

func checkPagesArePinned(ctx context.Context, t *testing.T, c *client.Client) {
	keys := []string{"", "\x00", "a", "a\x00", "b"}
	setKeys(ctx, t, c, keys...)
	assert.Equal(t, keys, listKeys(ctx, t, c, client.ListOptions{PageSize: 1}))

	page, err := c.ListPage(ctx, client.ListOptions{PageSize: 3, KeysOnly: true})
	require.NoError(t, err)
	require.Len(t, page.KVs, 3)
	assert.Empty(t, page.KVs[0].Value)
	_, err = c.Txn(ctx, client.If().Then(client.OpDelete("b"), client.OpSet("c", nil)))
	require.NoError(t, err)
	assert.Equal(t, keys[3:], listKeys(ctx, t, c, *page.Next))

	_, err = c.ListPage(ctx, client.ListOptions{Revision: math.MaxInt64})
	require.ErrorIs(t, err, client.ErrFutureRevision)
}

func checkTransactions(ctx context.Context, t *testing.T, c *client.Client) {
	txn := client.If(client.Absent("lock")).
		Then(client.OpSet("lock", []byte("me")), client.OpAdd("n", 2),
			client.OpTxn(client.If(client.Absent("lock")).Then(client.OpAppend("log", []byte("abc"))))).
		Else(client.OpGet("lock"))

	result, err := c.Txn(ctx, txn)
	require.NoError(t, err)
	require.True(t, result.Succeeded)
	assert.EqualValues(t, 2, result.Results[1].Sum)
	assert.EqualValues(t, 3, result.Results[2].Txn.Results[0].Count,
		"a nested condition sees the state before the whole")

	again, err := c.Txn(ctx, txn)
	require.NoError(t, err)
	require.False(t, again.Succeeded)
	assert.Equal(t, result.Revision, again.Results[0].KV.ModRevision)

	_, err = c.Txn(ctx, client.If().Then(client.OpDelete("n"), client.OpAdd("lock", 1)))
	require.ErrorIs(t, err, client.ErrNotANumber)
	require.NoError(t, c.Wait(ctx, "n"), "a failed transaction changes nothing")
	_, err = c.Txn(ctx, client.If().Then(client.Op{}))
	require.ErrorIs(t, err, client.ErrInvalid)
}

func checkConditions(ctx context.Context, t *testing.T, c *client.Client) {
	setKeys(ctx, t, c, "k", "k")
	kv, err := c.Get(ctx, "k")
	require.NoError(t, err)
	for want, conds := range map[bool][]client.Cond{
		true: {
			client.Exists("k"), client.Absent("gone"), client.ValueOf("k").Less([]byte("w")),
			client.VersionOf("k").Equal(2),
			client.CreateRevisionOf("k").Equal(kv.CreateRevision), client.ModRevisionOf("k").Greater(kv.CreateRevision),
			client.LeaseOf("k").Equal(0),
		},
		false: {
			client.Absent("k"), client.Exists("gone"), client.ValueOf("gone").NotEqual(nil),
			client.VersionOf("k").Less(2),
			client.ModRevisionOf("k").NotEqual(kv.ModRevision), client.LeaseOf("k").Greater(0),
		},
	} {
		for i, cond := range conds {
			result, err := c.Txn(ctx, client.If(cond))
			require.NoError(t, err)
			assert.Equal(t, want, result.Succeeded, "condition %d", i)
		}
	}
}

func checkLimits(ctx context.Context, t *testing.T, c *client.Client) {
	longest := strings.Repeat("k", request.MaxKeyBytes-len(c.Prefix()+"/"))
	require.ErrorIs(t, c.Set(ctx, longest+"k", nil), client.ErrTooLarge)
	require.ErrorIs(t, c.Set(ctx, "z", make([]byte, request.MaxValueBytes+1)), client.ErrTooLarge)

	require.NoError(t, c.Set(ctx, longest, nil))
	require.NoError(t, c.Set(ctx, "z", make([]byte, request.MaxValueBytes)))
	assert.Equal(t, []string{longest, "z"}, listKeys(ctx, t, c, client.ListOptions{PageSize: 1}))
}

func checkWatch(ctx context.Context, t *testing.T, c *client.Client) {
	watcher, err := c.WatchPrefix(ctx, "w", client.WatchOptions{Previous: true})
	require.NoError(t, err)
	setKeys(ctx, t, c, "w0", "w/a")
	_, err = c.Txn(ctx, client.If().Then(client.OpDelete("w/a"), client.OpSet("w/b", nil)))
	require.NoError(t, err)

	var seen []client.Event
	for event, err := range watcher.Events() {
		require.NoError(t, err)
		if seen = append(seen, event); len(seen) == 2 {
			break
		}
	}
	assert.Equal(t, "w/a", seen[0].Key)
	assert.True(t, seen[1].Deleted)
	assert.Equal(t, seen[0].KeyValue, seen[1].Previous)
	assert.Equal(t, seen[1].ModRevision-1, watcher.Revision(), "half of that revision is unread")
	rest, err := watcher.Next()
	require.NoError(t, err)
	require.Len(t, rest, 1)
	assert.Equal(t, "w/b", rest[0].Key)
	watcher.Close()
	_, err = watcher.Next()
	require.ErrorIs(t, err, context.Canceled)

	replay, err := c.Watch(ctx, "w/b", client.WatchOptions{StartRevision: seen[0].ModRevision})
	require.NoError(t, err)
	defer replay.Close()
	replayed, err := replay.Next()
	require.NoError(t, err)
	assert.Equal(t, rest, replayed)
}

func checkLeases(ctx context.Context, t *testing.T, c *client.Client) {
	_, err := c.Grant(ctx, time.Millisecond)
	require.ErrorIs(t, err, client.ErrInvalid)
	id, err := c.Grant(ctx, time.Hour)
	require.NoError(t, err)
	require.NoError(t, c.Set(ctx, "k", nil, client.WithLease(id)))
	ttl, err := c.Renew(ctx, id)
	require.NoError(t, err)
	assert.Equal(t, time.Hour, ttl)
	lease, err := c.Lease(ctx, id)
	require.NoError(t, err)
	assert.Equal(t, client.Lease{ID: id, TTL: time.Hour, Remaining: lease.Remaining, Keys: []string{"k"}}, lease)

	require.NoError(t, c.Revoke(ctx, id))
	require.ErrorIs(t, c.Revoke(ctx, id), client.ErrLeaseNotFound)
	require.ErrorIs(t, c.Set(ctx, "k", nil, client.WithLease(id)), client.ErrLeaseNotFound)
	assert.Empty(t, listKeys(ctx, t, c, client.ListOptions{}))
	keeper := c.KeepAlive(ctx, id)
	defer keeper.Stop()
	select {
	case <-keeper.Lost():
	case <-ctx.Done():
		t.Fatal("the keeper did not learn that the lease is gone")
	}
}

func checkKeptLeaseOutlivesAnother(ctx context.Context, t *testing.T, c *client.Client) {
	const ttl = 3 * time.Second
	watcher, err := c.WatchPrefix(ctx, "", client.WatchOptions{})
	require.NoError(t, err)
	defer watcher.Close()
	for _, key := range []string{"kept", "neglected"} {
		id, err := c.Grant(ctx, ttl)
		require.NoError(t, err)
		require.NoError(t, c.Set(ctx, key, nil, client.WithLease(id)))
		if key == "kept" {
			t.Cleanup(c.KeepAlive(ctx, id).Stop)
		}
	}
	for event, err := range watcher.Events() {
		require.NoError(t, err)
		if event.Deleted {
			break
		}
	}
	assert.Equal(t, []string{"kept"}, listKeys(ctx, t, c, client.ListOptions{}))
}
