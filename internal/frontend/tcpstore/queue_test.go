package tcpstore

import (
	"context"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

// startTwo serves one namespace twice, as two hosts would.
func startTwo(t *testing.T) (one, two *proxy) {
	t.Helper()
	cluster := membertest.Start(t, 1)
	return serve(t, cluster.Client().WithPrefix("job")), serve(t, cluster.Client().WithPrefix("job"))
}

func (p *proxy) claimCount() int64 {
	key, end := claimsOn([]byte("/q"))
	resp, err := p.store.Do(p.t.Context(), ops.Batch(ops.Range(&pb.RangeOp{Key: key, End: end, CountOnly: true})))
	assert.NoError(p.t, err)
	return ops.First(resp).GetCount()
}

func TestRacingBlockingPopsEachGetAnItem(t *testing.T) {
	const consumers, each = 16, 10
	one, two := startTwo(t)
	got := make(chan string, consumers*each)
	var group errgroup.Group
	for i := range consumers {
		c := []*proxy{one, two}[i%2].dial()
		group.Go(func() error {
			for range each {
				if err := c.Wait("q"); err != nil {
					return err
				}
				item, err := c.QueuePop("q")
				if err != nil {
					return err
				}
				got <- string(item)
			}
			return nil
		})
	}
	producer := one.raw()
	var want, items []string
	for i := range consumers * each {
		want = append(want, strconv.Itoa(i))
		producer.send(opQueuePush, "/q", want[i]).inStep()
	}
	require.NoError(t, group.Wait())
	for range want {
		items = append(items, <-got)
	}
	assert.ElementsMatch(t, want, items)
}

func TestAnItemPassesOnFromAWokenClientThatDoesNotPop(t *testing.T) {
	for name, leave := range map[string]func(raw){
		"its timeout crossed the wake-up": func(r raw) { r.send(opCancelWait).expect(cancelled) },
		"it died":                         func(r raw) { _ = r.Close() },
		"it does something else":          func(r raw) { r.inStep() },
		"it stays silent":                 func(raw) {},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			one, two := startTwo(t)
			woken := one.raw().send(opQueuePush, "/q", "item", opWait, 1, "/q").expect(ready)
			next := two.raw().send(opGetNumKeys).expect(0).send(opListKeys).expect(0).send(opWait, 1, "/q")
			leave(woken)
			next.expect(ready).send(opQueuePop, "/q").expect(1, "item")
			one.eventually("no claim is left", func() bool { return one.claimCount() == 0 })
		})
	}
}

func TestAPopThatDidNotWaitLeavesAClaimedItemAlone(t *testing.T) {
	one, two := startTwo(t)
	woken := one.raw().send(opQueuePush, "/q", "a", opQueuePush, "/q", "b", opWait, 1, "/q").expect(ready)
	two.raw().send(opQueuePop, "/q").expect(2, "a").send(opQueuePop, "/q").expect(0)
	woken.send(opQueuePop, "/q").expect(1, "b")
}

func TestPlainWaitsOnAQueueWithAnItemAreFreedTogether(t *testing.T) {
	t.Parallel()
	one, two := startTwo(t)
	producer := one.raw().send(opQueuePush, "/q", "item")
	producer.inStep()
	var waiters []raw
	for i := range 64 {
		waiters = append(waiters, []*proxy{one, two}[i%2].raw().send(opWait, 1, "/q"))
	}
	for _, waiter := range waiters {
		waiter.expect(ready)
	}
	lapses := func() int64 {
		resp, err := one.store.Do(t.Context(), ops.Batch(ops.Get(lapsesOn([]byte("/q")))))
		assert.NoError(t, err)
		return ops.Found(ops.First(resp)).GetVersion()
	}
	assert.Less(t, lapses(), int64(len(waiters)/2), "they were freed one by one")
	one.eventually("no claim is left", func() bool { return one.claimCount() == 0 })
	producer.send(opQueuePop, "/q").expect(1, "item")
	assert.Zero(t, lapses(), "after a pop, waiters need claims again")
}

func TestTheClaimOfADeadServerEndsWithItsLease(t *testing.T) {
	one, two := startTwo(t)
	one.raw().send(opQueuePush, "/q", "item").inStep()
	claim, err := one.claims.acquire(t.Context(), []byte("/q"), true)
	require.NoError(t, err)
	require.NotNil(t, claim)
	waiter := two.raw().send(opWait, 1, "/q").stillParked().send(opWait, 1, "/q")
	_, err = one.store.Do(t.Context(), ops.Abandon(one.claims.lease))
	require.NoError(t, err)
	waiter.expect(ready).send(opQueuePop, "/q").expect(1, "item")
}

func TestAPopWhoseClientHasDiedDoesNotReorderTheQueue(t *testing.T) {
	p := start(t)
	woken := p.raw().send(opQueuePush, "/q", "first", opQueuePush, "/q", "second", opWait, 1, "/q").expect(ready)
	release, seen := p.store.hold(), len(p.store.seen())
	require.NoError(t, woken.send(opQueuePop, "/q").Close())
	p.eventually("the pop is held", func() bool { return len(p.store.seen()) > seen })
	release()
	p.eventually("the connection has ended", func() bool { return p.connCount() == 0 })
	p.raw().send(opQueuePop, "/q").expect(1, "second").send(opQueuePop, "/q").expect(0)
}

// fullStore refuses whatever would take room.
type fullStore struct{ *spy }

func (s fullStore) Do(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	if req.GetLeaseGrant() != nil {
		return nil, pb.Errorf(pb.Code_CODE_NO_SPACE, "the store is full")
	}
	return s.spy.Do(ctx, req)
}

func TestAStoreWithNoRoomForAClaimIsStillDrained(t *testing.T) {
	p := serve(t, fullStore{start(t).store})
	p.raw().send(opQueuePush, "/q", "item", opWait, 1, "/q").expect(ready).send(opQueuePop, "/q").expect(1, "item")
}
