package bench

import (
	"bytes"
	"context"
	"strconv"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

// The works here are meant to run while someone else breaks the cluster.

const (
	// tryTimeout is how long a write of etcd's protocol waits before trying the next member.
	tryTimeout = 50 * time.Millisecond
	// leasesPerHolder are renewed together.
	leasesPerHolder = 500
)

// holder is a client that uses one connection until a call on it fails.
type holder struct {
	*run
	turn int
}

// persist tries an operation that is safe to repeat until it succeeds. Only
// etcd's protocol needs that: with the others, the client or proxy moves on.
func (h *holder) persist(ctx context.Context, timeout time.Duration, try func(context.Context, conn) error) error {
	if h.Protocol != Etcd {
		return try(ctx, h.conn(h.turn))
	}
	for ; ; h.turn++ {
		tryCtx, cancel := context.WithTimeout(ctx, timeout)
		err := try(tryCtx, h.conn(h.turn))
		cancel()
		if err == nil || !wake.After(ctx, time.Millisecond) {
			return err
		}
	}
}

// failover has one client write without pause, so the longest write is the
// longest gap in service. Every acknowledged write is then read back.
func (r *run) failover(ctx context.Context) error {
	r.Clients = 1
	if err := r.connectClients(ctx); err != nil {
		return err
	}
	writer := &holder{run: r}
	if err := r.repeat(ctx, func(ctx context.Context, _ conn, serial int64) error {
		return writer.persist(ctx, tryTimeout, func(ctx context.Context, c conn) error {
			return c.put(ctx, strconv.FormatInt(serial, 10), r.value)
		})
	}); err != nil {
		return err
	}
	// The connection that served last is known to work.
	r.conns[0], r.conns[writer.turn%len(r.conns)] = r.conn(writer.turn), r.conns[0]
	width := setUpWidth
	if r.Protocol == TCPStore {
		width = 1
	}
	return each(ctx, int(r.operations.Load()), width, func(ctx context.Context, i int) error {
		value, err := r.conns[0].get(ctx, strconv.Itoa(i+1))
		if err == nil && !bytes.Equal(value, r.value) {
			r.lost.Add(1)
		}
		return err
	})
}

// leases keeps one lease for each client alive, renewing three times in a TTL.
func (r *run) leases(ctx context.Context) error {
	if err := r.connectClients(ctx); err != nil {
		return err
	}
	r.Keep = true // there are no keys, and the first connection may be to a dead member
	holders := (r.Clients + leasesPerHolder - 1) / leasesPerHolder
	return r.measure(func() error {
		return each(ctx, holders, holders, func(ctx context.Context, i int) error {
			// Holders are spread over the interval, as independent ones would be.
			wake.After(ctx, r.TTL/3*time.Duration(i)/time.Duration(holders))
			h := &holder{run: r, turn: i}
			return h.keepAlive(ctx, min(leasesPerHolder, r.Clients-i*leasesPerHolder))
		})
	})
}

func (h *holder) keepAlive(ctx context.Context, count int) error {
	leases := make([]int64, count)
	due := time.Now()
	if err := each(ctx, count, setUpWidth, func(ctx context.Context, i int) (err error) {
		leases[i], err = h.conn(h.turn).(leaser).grant(ctx, h.TTL)
		return err
	}); err != nil {
		return err
	}
	for last := false; !last; {
		wake.After(ctx, time.Until(due.Add(h.TTL/3)))
		due = time.Now()
		last = h.timeIsUp()
		if err := h.persist(ctx, h.TTL/3, func(ctx context.Context, c conn) error {
			alive, err := c.(leaser).renew(ctx, leases)
			if err == nil {
				leases = alive
			}
			return err
		}); err != nil {
			return err
		}
		h.latencies.record(time.Since(due))
		h.operations.Add(int64(len(leases)))
	}
	h.lost.Add(int64(count - len(leases)))
	return nil
}
