package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strconv"
	"sync/atomic"
	"time"
)

// repeat has each client begin an operation as soon as its last has ended.
func (r *run) repeat(ctx context.Context, operation func(ctx context.Context, c conn, serial int64) error) error {
	var serials atomic.Int64
	return r.measure(func() error {
		return each(ctx, r.Clients, r.Clients, func(ctx context.Context, client int) error {
			for turn := client; !r.timeIsUp(); {
				serial := serials.Add(1)
				if r.Count > 0 && serial > r.Count {
					break
				}
				began := time.Now()
				if err := operation(ctx, r.conn(turn), serial); err != nil {
					return err
				}
				r.latencies.record(time.Since(began))
				r.operations.Add(1)
				if r.Clients < len(r.conns) {
					turn += r.Clients
				}
			}
			return nil
		})
	})
}

func (r *run) put(ctx context.Context) error {
	if err := r.connectClients(ctx); err != nil {
		return err
	}
	return r.repeat(ctx, func(ctx context.Context, c conn, serial int64) error {
		return c.put(ctx, strconv.FormatInt(serial%int64(r.Keys), 10), r.value)
	})
}

func (r *run) get(ctx context.Context) error {
	if err := r.connectClients(ctx); err != nil {
		return err
	}
	if err := r.conn(0).put(ctx, "key", r.value); err != nil {
		return err
	}
	return r.repeat(ctx, func(ctx context.Context, c conn, _ int64) error {
		value, err := c.get(ctx, "key")
		if err == nil && !bytes.Equal(value, r.value) {
			return errors.New("a read did not return what was written")
		}
		return err
	})
}

// add has all clients share one counter, which must end up right.
func (r *run) add(ctx context.Context) error {
	if err := r.connectClients(ctx); err != nil {
		return err
	}
	if err := r.repeat(ctx, func(ctx context.Context, c conn, _ int64) error {
		_, err := c.increment(ctx, "counter")
		return err
	}); err != nil {
		return err
	}
	next, err := r.conn(0).increment(ctx, "counter")
	if err == nil && next-1 != r.operations.Load() {
		return fmt.Errorf("the counter is at %d after %d adds", next-1, r.operations.Load())
	}
	return err
}
