package agent

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/util/iofunc"
)

// detached reads a store whose calls may never return, as on a dead mount. It abandons a call when its context ends,
// or when it has been silent for limit.
type detached struct {
	open  func() (storage.Store, error)
	limit time.Duration
}

func detach(ctx context.Context, open func(context.Context) (storage.Store, error), limit time.Duration) detached {
	return detached{sync.OnceValues(func() (storage.Store, error) { return open(ctx) }), limit}
}

// call runs one call of the store. Nothing is written to the writer after call has returned.
func (d detached) call(ctx context.Context, to io.Writer,
	run func(context.Context, storage.Store, io.Writer) error) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	moved, stop := storage.Watchdog(d.limit, cancel)
	defer stop()
	writing := semaphore.NewWeighted(1)
	defer func() { _ = writing.Acquire(context.Background(), 1) }() // never released, so later writes fail
	gate := iofunc.Writer(func(data []byte) (int, error) {
		if !writing.TryAcquire(1) {
			return 0, io.ErrClosedPipe
		}
		defer writing.Release(1)
		defer moved()
		return to.Write(data)
	})
	done := make(chan error, 1)
	go func() {
		store, err := d.open()
		if err == nil {
			err = run(ctx, store, gate)
		}
		done <- err
	}()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (d detached) Get(ctx context.Context, key string, to io.Writer) error {
	return d.call(ctx, to, func(ctx context.Context, store storage.Store, to io.Writer) error {
		return store.Get(ctx, key, to)
	})
}

func (d detached) List(ctx context.Context, folder string) ([]storage.Object, error) {
	var found []storage.Object
	err := d.call(ctx, io.Discard, func(ctx context.Context, store storage.Store, _ io.Writer) (err error) {
		found, err = store.List(ctx, folder)
		return err
	})
	if err != nil {
		return nil, err // an abandoned call may still set found
	}
	return found, nil
}

func (detached) Put(context.Context, string, int64, io.Reader) error { return errors.ErrUnsupported }

// Close does not wait for the store, which may hang.
func (d detached) Close() error {
	go func() {
		if store, err := d.open(); err == nil {
			_ = store.Close() // it was only read
		}
	}()
	return nil
}
