package client

import (
	"context"
	"iter"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// WatchOptions adjust a watch. The zero value reports what happens from now on.
type WatchOptions struct {
	// StartRevision is the first revision to report.
	StartRevision int64
	// Previous fills in Event.Previous.
	Previous bool
}

// Event is one change to a key.
type Event struct {
	// KeyValue is the key after the change; if Deleted, only Key and ModRevision.
	KeyValue
	Deleted bool
	// Previous is the key before the change, if it existed and was asked for.
	Previous KeyValue
}

// Watcher reports changes in revision order, with no gap or repeat, through any
// failover. One that is read slowly costs no memory, but fails with ErrCompacted
// if history moves on without it. It is for one goroutine at a time, Close aside.
type Watcher struct {
	stream   backend.WatchStream
	cancel   context.CancelFunc
	unread   []Event // taken from stream, but left over by a loop over Events
	revision int64
}

// Watch watches one key, until ctx ends or the Watcher is closed. It returns
// once the watch is in place, so no later write is missed.
func (c *Client) Watch(ctx context.Context, key string, opts WatchOptions) (*Watcher, error) {
	return c.newWatcher(ctx, []byte(key), nil, opts)
}

// WatchPrefix is Watch for every key below a path, in the sense of DeletePrefix.
func (c *Client) WatchPrefix(ctx context.Context, path string, opts WatchOptions) (*Watcher, error) {
	key, end := ops.Below([]byte(path))
	return c.newWatcher(ctx, key, end, opts)
}

func (c *Client) newWatcher(ctx context.Context, key, end []byte, opts WatchOptions) (*Watcher, error) {
	ctx, cancel := context.WithCancel(ctx)
	stream := c.OpenWatch(ctx, &pb.WatchRequest{
		Key: key, End: end, StartRevision: opts.StartRevision, ReturnPrevious: opts.Previous,
	})
	created, err := stream.Recv()
	if err != nil {
		cancel()
		return nil, err
	}
	w := &Watcher{stream: stream, cancel: cancel, revision: created.GetRevision()}
	if opts.StartRevision > 0 {
		w.revision = opts.StartRevision - 1
	}
	return w, nil
}

// Next waits for changes and returns at least one, never splitting a revision.
// An error is final.
func (w *Watcher) Next() ([]Event, error) {
	err := w.fill()
	events := w.unread
	w.unread = nil
	return events, err
}

// Events yields changes one by one. An error is the last thing that it yields.
// After a break, another loop goes on from the next change.
func (w *Watcher) Events() iter.Seq2[Event, error] {
	return func(yield func(Event, error) bool) {
		for {
			if err := w.fill(); err != nil {
				yield(Event{}, err)
				return
			}
			event := w.unread[0]
			w.unread = w.unread[1:]
			if !yield(event, nil) {
				return
			}
		}
	}
}

func (w *Watcher) fill() error {
	for len(w.unread) == 0 {
		resp, err := w.stream.Recv()
		if err != nil {
			w.cancel()
			return err
		}
		w.revision = max(w.revision, resp.GetRevision())
		w.unread = convertAll(resp.GetEvents(), func(e *pb.Event) Event {
			return Event{
				KeyValue: keyValueOf(e.GetKv()), Deleted: e.GetDeleted(), Previous: keyValueOf(e.GetPrevious()),
			}
		})
	}
	return nil
}

// Revision is the last one whose changes have all been handed out. A new watch
// from the one after it misses nothing.
func (w *Watcher) Revision() int64 {
	if len(w.unread) > 0 {
		return w.unread[0].ModRevision - 1
	}
	return w.revision
}

// Close ends the watch, and any wait for its next change.
func (w *Watcher) Close() { w.cancel() }
