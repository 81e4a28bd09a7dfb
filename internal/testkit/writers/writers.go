// Package writers keeps a cluster busy with writes, and checks afterwards that each was applied once.
package writers

import (
	"context"
	"fmt"
	"strconv"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Group is a set of writers. Each write of writer w adds 1 to "count/w" and
// sets "seen/w/N" in one transaction, where N counts w's writes from 1.
type Group struct {
	acknowledged []atomic.Int64
	stopping     atomic.Bool
	cancel       context.CancelFunc
	running      errgroup.Group
}

// Start starts four writers on each client. A writer ends at its first error.
func Start(ctx context.Context, stores ...*client.Client) *Group {
	const perClient, maxWrites = 4, 1_000_000
	g := &Group{acknowledged: make([]atomic.Int64, perClient*len(stores))}
	ctx, g.cancel = context.WithCancel(ctx)
	for i := range g.acknowledged {
		g.running.Go(func() error {
			for n := int64(1); n <= maxWrites && !g.stopping.Load(); n++ {
				if _, err := stores[i/perClient].Do(ctx, ops.Batch(
					ops.Add(countKey(i), 1, pb.AddOp_ENCODING_DECIMAL),
					ops.Put(fmt.Appendf(seenPath(i), "/%d", n), nil, 0),
				)); err != nil {
					return err
				}
				g.acknowledged[i].Store(n)
			}
			return nil
		})
	}
	return g
}

func countKey(writer int) []byte { return fmt.Append(nil, "count/", writer) }
func seenPath(writer int) []byte { return fmt.Append(nil, "seen/", writer) }

// Abandon gives up on the calls in flight.
func (g *Group) Abandon() {
	g.cancel()
	_ = g.running.Wait()
}

// Finish lets the calls in flight end, and returns the first failure of any call.
func (g *Group) Finish(ctx context.Context) error {
	g.stopping.Store(true)
	defer context.AfterFunc(ctx, g.cancel)()
	return g.running.Wait()
}

// Progress returns a condition that holds once every writer has had n more writes acknowledged.
func (g *Group) Progress(n int64) func() bool {
	targets := make([]int64, len(g.acknowledged))
	for i := range targets {
		targets[i] = g.acknowledged[i].Load() + n
	}
	return func() bool {
		for i, target := range targets {
			if g.acknowledged[i].Load() < target {
				return false
			}
		}
		return true
	}
}

// Check requires that store holds every acknowledged write exactly once, and at most unknown more from each writer.
func (g *Group) Check(ctx context.Context, store *client.Client, unknown int64) error {
	for i := range g.acknowledged {
		acknowledged := g.acknowledged[i].Load()
		key, end := ops.Below(seenPath(i))
		countSeen := ops.Range(&pb.RangeOp{Key: key, End: end, CountOnly: true})
		response, err := store.Do(ctx, ops.Batch(ops.Get(countKey(i)), countSeen))
		if err != nil {
			return err
		}
		seen := response.GetTxn().GetResults()[1].GetCount()
		switch count := string(ops.Found(ops.First(response)).GetValue()); {
		case seen < acknowledged:
			return fmt.Errorf("writer %d lost a write: %d were acknowledged and %d are there", i, acknowledged, seen)
		case seen > acknowledged+unknown:
			return fmt.Errorf("writer %d has extra writes: %d were acknowledged and %d are there", i, acknowledged, seen)
		case count != strconv.FormatInt(seen, 10):
			return fmt.Errorf("writer %d's %d adds came to %q", i, seen, count)
		}
	}
	return nil
}
