package bench

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

// barrier times each round from the first arrival to the last release.
func (r *run) barrier(ctx context.Context) error {
	if err := r.connectClients(ctx); err != nil {
		return err
	}
	for round := range r.Rounds {
		if err := r.barrierRound(ctx, fmt.Sprint("barrier", round)); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) barrierRound(ctx context.Context, name string) error {
	// One rank's failure must end the others' waits.
	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	passes := make([]func() error, r.Clients)
	if err := each(ctx, r.Clients, setUpWidth, func(_ context.Context, rank int) (err error) {
		passes[rank], err = r.conn(rank).barrier(ctx, name, rank, r.Clients)
		return err
	}); err != nil {
		return err
	}
	var arrived atomic.Int64
	return r.measure(func() error {
		_ = each(ctx, r.Clients, r.Clients, func(_ context.Context, rank int) error {
			arrived.Add(1)
			if err := passes[rank](); err != nil {
				fail(err)
			} else if arrived.Load() < int64(r.Clients) {
				fail(errors.New("a rank was released before all had arrived"))
			}
			r.operations.Add(1)
			return nil
		})
		r.latencies.record(time.Since(r.began))
		return context.Cause(ctx)
	})
}

// idleGap lets the waiter park, and the cluster fall idle, before each write.
const idleGap = 20 * time.Millisecond

// wake times from the start of a write at the first endpoint until a waiter at
// the last hears of it.
func (r *run) wake(ctx context.Context) error {
	endpoints := r.Endpoints
	var pair []conn
	for _, endpoint := range []string{endpoints[0], endpoints[len(endpoints)-1]} {
		r.Endpoints = []string{endpoint}
		err := r.connect(ctx, 1)
		if pair = append(pair, r.conns...); err != nil {
			r.conns = pair
			return err
		}
	}
	r.conns, r.Clients = pair, 1
	return r.measure(func() error {
		for !r.timeIsUp() && (r.Count == 0 || r.operations.Load() < r.Count) {
			if err := r.wakeOnce(ctx, pair[0], pair[1], fmt.Sprint(r.operations.Load())); err != nil {
				return err
			}
			r.operations.Add(1)
		}
		return nil
	})
}

func (r *run) wakeOnce(ctx context.Context, writer, waiter conn, key string) error {
	wait, err := waiter.expect(ctx, key)
	if err != nil {
		return err
	}
	var woke time.Time
	waited := make(chan error, 1)
	go func() {
		err := wait()
		woke = time.Now()
		waited <- err
	}()
	wake.After(ctx, idleGap)
	began := time.Now()
	if err := writer.put(ctx, key, r.value); err != nil {
		return err
	}
	err = <-waited
	r.latencies.record(woke.Sub(began))
	return err
}
