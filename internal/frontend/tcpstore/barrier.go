package tcpstore

import (
	"context"
	"slices"
	"sync"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// barrier counts the arrival exactly once, and then waits for the count to reach the barrier's size. The arrival is an
// ordinary write, so cancelling the wait does not undo it.
func (c *conn) barrier(cmd *command) error {
	key := cmd.keys[0]
	size := cmd.number
	commit, err := c.takeTurn(cmd, cmd.size, func() (*pb.Response, error) {
		s := c.server
		return s.arrivals.count(key, func(add *pb.Request) (*pb.Response, error) {
			return s.Store.Start(s.writing, add)()
		})
	})
	if err != nil {
		return err
	}
	barriers := &c.server.barriers
	complete := func(arrival *pb.Response) bool { return ops.First(arrival).GetSum() >= size }

	arrived := make(chan *pb.Response, 1)
	c.server.goroutines.Go(func() {
		if arrival, err := commit(); err == nil {
			arrived <- arrival
			if complete(arrival) {
				barriers.release(string(key), arrival.GetRevision())
			}
		}
	})
	// This runs only if the arrival has committed.
	c.park(cmd, func(ctx context.Context) error {
		arrival := <-arrived
		if complete(arrival) {
			return nil
		}
		return barriers.await(ctx, string(key), size, c.waiter, arrival.GetRevision())
	})
	return nil
}

// barriers lets the ranks of one host share one wait in the backend, where each arrival has to be checked against every
// wait on its key.
type barriers struct {
	server *Server

	mu      sync.Mutex
	watches map[string][]*countWatch // those not yet done, by key
}

// countWatch waits for a counter to reach size, at revision since or later.
type countWatch struct {
	key, waiter string
	size, since int64
	ranks       int
	cancel      context.CancelFunc

	done    chan struct{}
	reached int64 // the revision that opened the barrier
	err     error
}

// await returns once the barrier has opened at revision arrival or later.
func (b *barriers) await(ctx context.Context, key string, size int64, waiter string, arrival int64) error {
	for {
		w := b.join(key, size, waiter, arrival)
		select {
		case <-w.done:
		case <-ctx.Done():
			b.leave(w)
			return ctx.Err()
		}
		// If the barrier opened before this arrival, that was an earlier use of the key.
		if w.err != nil || w.reached >= arrival {
			return w.err
		}
	}
}

func (b *barriers) join(key string, size int64, waiter string, arrival int64) *countWatch {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, w := range b.watches[key] {
		if w.size == size && w.waiter == waiter && w.since <= arrival {
			w.ranks++
			return w
		}
	}
	ctx, cancel := context.WithCancel(b.server.serving)
	w := &countWatch{
		key: key, waiter: waiter, size: size, since: arrival, ranks: 1, cancel: cancel, done: make(chan struct{}),
	}
	b.watches[key] = append(b.watches[key], w)
	b.server.goroutines.Go(func() {
		resp, err := b.server.Store.Do(ctx, ops.Wait(&pb.Wait{
			Keys: [][]byte{[]byte(key)}, AtLeast: &size, SinceRevision: arrival, ReturnValues: true, Waiter: waiter,
		}))
		b.mu.Lock()
		defer b.mu.Unlock()
		b.finish(w, max(ops.Awaited(resp).GetModRevision(), arrival), err)
	})
	return w
}

func (b *barriers) leave(w *countWatch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if w.ranks--; w.ranks == 0 {
		b.finish(w, 0, context.Canceled)
	}
}

// release wakes this server's waiting ranks whatever size they gave, as PyTorch's server does when an arrival reaches
// the size that it gave. This also saves them a round trip to the cluster.
func (b *barriers) release(key string, revision int64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	for _, w := range slices.Clone(b.watches[key]) {
		if w.since <= revision {
			b.finish(w, revision, nil)
		}
	}
}

// finish requires b.mu to be held. Only the first call for a watch has any effect.
func (b *barriers) finish(w *countWatch, reached int64, err error) {
	i := slices.Index(b.watches[w.key], w)
	if i < 0 {
		return
	}
	if b.watches[w.key] = slices.Delete(b.watches[w.key], i, i+1); len(b.watches[w.key]) == 0 {
		delete(b.watches, w.key)
	}
	w.reached = reached
	w.err = err
	w.cancel()
	close(w.done)
}
