package workload

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/muster/muster/internal/backend"
	"github.com/muster/muster/internal/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// progressEvery is how many responses pass between requests for progress.
const progressEvery = 20

// watcher records one watch on the whole keyspace.
type watcher struct {
	mu        sync.Mutex
	responses []*pb.WatchResponse
	reached   int64
	err       error
}

func startWatcher(ctx context.Context, store backend.Backend, after int64) *watcher {
	w := &watcher{reached: after}
	stream := store.OpenWatch(ctx, &pb.WatchRequest{End: []byte(keyrange.ToEnd), StartRevision: after + 1})
	go func() {
		for n := 1; w.record(stream.Recv()); n++ {
			if n%progressEvery == 0 {
				stream.RequestProgress()
			}
		}
	}()
	return w
}

func (w *watcher) record(response *pb.WatchResponse, err error) bool {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.err = err; err != nil {
		return false
	}
	w.responses = append(w.responses, response)
	if !response.GetCreated() {
		w.reached = response.GetRevision()
	}
	return true
}

// finish returns the responses once they reach a revision.
func (w *watcher) finish(ctx context.Context, revision int64) ([]*pb.WatchResponse, error) {
	for {
		w.mu.Lock()
		responses, reached, err := w.responses, w.reached, w.err
		w.mu.Unlock()
		if reached >= revision {
			return responses, nil
		}
		if err == nil {
			err = ctx.Err()
		}
		if err != nil {
			return nil, fmt.Errorf("stopped at revision %d of %d: %w", reached, revision, err)
		}
		time.Sleep(10 * time.Millisecond)
	}
}
