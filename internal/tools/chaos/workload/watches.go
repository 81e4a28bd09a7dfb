package workload

import (
	"cmp"
	"context"
	"fmt"
	"sync"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// progressEvery is how many responses pass between requests for progress.
const progressEvery = 20

// watcher records one watch on the whole keyspace.
type watcher struct {
	mu      sync.Mutex
	watch   check.Watch
	reached int64
	err     error
}

// startWatchers starts a roaming and a tied watch for each protocol that has them.
func (r *Run) startWatchers() {
	started := map[driver.Client]bool{}
	for _, client := range r.config.Clients {
		kind := driver.Client{Protocol: client.Protocol, Tied: client.Tied}
		if started[kind] || client.LongTimeout || client.Protocol == driver.TCPStore {
			continue
		}
		started[kind] = true
		w := &watcher{watch: check.Watch{Client: client.String()}, reached: r.history.Before.Revision}
		stream := client.OpenWatch(r.ctx, &pb.WatchRequest{End: []byte(keyrange.ToEnd), StartRevision: w.reached + 1})
		r.watchers = append(r.watchers, w)
		go func() {
			for n := 1; w.record(stream.Recv()); n++ {
				if n%progressEvery == 0 {
					stream.RequestProgress()
				}
			}
		}()
	}
}

func (w *watcher) record(response *pb.WatchResponse, err error) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err = err; err != nil {
		return false
	}
	w.watch.Responses = append(w.watch.Responses, response)
	if !response.GetCreated() {
		w.reached = response.GetRevision()
	}
	return true
}

// finishWatchers reads the whole store, and waits for the watches to get as far.
func (r *Run) finishWatchers(ctx context.Context) (err error) {
	if r.history.After, err = r.snapshot(ctx); err != nil {
		return err
	}
	for _, w := range r.watchers {
		watch, failure := w.finish(ctx, r.history.After.Revision)
		r.history.Watches = append(r.history.Watches, watch)
		err = cmp.Or(err, failure)
	}
	return err
}

func (w *watcher) finish(ctx context.Context, revision int64) (check.Watch, error) {
	for {
		w.mu.Lock()
		watch, reached, err := w.watch, w.reached, w.err
		w.mu.Unlock()
		switch {
		case reached >= revision:
			return watch, nil
		case err != nil:
			return watch, fmt.Errorf("the watch of %s ended at revision %d of %d: %w",
				watch.Client, reached, revision, err)
		case !wake.After(ctx, pollPause):
			return watch, fmt.Errorf("the watch of %s is stuck at revision %d of %d", watch.Client, reached, revision)
		}
	}
}

func (r *Run) snapshot(ctx context.Context) (check.Snapshot, error) {
	o := r.retry(ctx, 5*callTimeout, r.config.Clients[0], ops.Batch(readAll()))
	if o.Err != nil {
		return check.Snapshot{}, fmt.Errorf("read the whole store: %w", o.Err)
	}
	return check.Snapshot{Revision: o.Response.GetRevision(), KVs: ops.First(o.Response).GetKvs()}, nil
}
