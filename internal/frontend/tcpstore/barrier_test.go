package tcpstore

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/membertest"
)

func TestBarrierAcrossProxies(t *testing.T) {
	cluster := membertest.Start(t, 1)
	here, there := serve(t, cluster.Client().WithPrefix("job")), serve(t, cluster.Client().WithPrefix("job"))
	first := here.raw().send(opBarrier, "/b", 5)
	here.waitBlocked(1)
	second, quitter := here.raw().send(opBarrier, "/b", 5), here.raw().send(opBarrier, "/b", 5)
	here.waitValue("/b", "3")

	there.raw().send(opAdd, "/b", 0).expect(3)
	quitter.stillParked()
	here.waitBlocked(1) // the two that remain share a wait

	other := there.raw().send(opBarrier, "/b", 5)
	here.waitValue("/b", "4")
	// The last rank removes the counter before the other proxy need have seen it.
	there.raw().send(opBarrier, "/b", 5).expect(ready).send(opDeleteKey, "/b").expect(1)
	for _, rank := range []raw{first, second, other} {
		rank.expect(ready).inStep()
	}
}

func TestBarrierOpensAtTheLastArrivalsOwnSize(t *testing.T) {
	p := start(t)
	early := p.raw().send(opBarrier, "/b", 100)
	p.waitBlocked(1)
	p.raw().send(opBarrier, "/b", 2).expect(ready).send(opBarrier, "/b", 2).expect(ready)
	early.expect(ready).send(opGet, "/b").expect("3")
	p.waitBlocked(0)
}

func TestBarrierIgnoresAnEarlierOpening(t *testing.T) {
	p := start(t)
	put := func(count string) int64 {
		resp, err := p.store.Do(t.Context(), ops.Batch(ops.Put([]byte("/b"), []byte(count), 0)))
		require.NoError(t, err)
		return resp.GetRevision()
	}
	old, opening, arrival := put("1"), put("2"), put("1")
	// A rank of the key's new use joins a watch that has yet to hear of the opening.
	stale := &countWatch{key: "/b", size: 2, since: old, cancel: func() {}, done: make(chan struct{})}
	p.barriers.watches["/b"] = []*countWatch{stale}
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	passed := make(chan error, 1)
	go func() { passed <- p.barriers.await(ctx, "/b", 2, "", arrival) }()
	p.eventually("the rank has joined", func() bool {
		p.barriers.mu.Lock()
		defer p.barriers.mu.Unlock()
		return stale.ranks == 1
	})
	p.barriers.release("/b", opening)
	p.waitBlocked(1)
	require.Empty(t, passed)
	put("2")
	require.NoError(t, <-passed)
}
