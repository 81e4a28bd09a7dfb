package agent

import (
	"context"
	"errors"
	"io"
	"sync"
	"time"

	"github.com/muster/muster/internal/jobs/storage"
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
	g := &gate{to: to, moved: moved}
	defer g.shut()
	done := make(chan error, 1)
	go func() {
		store, err := d.open()
		if err == nil {
			err = run(ctx, store, g)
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

// gate passes writes on until it is shut.
type gate struct {
	mu    sync.Mutex
	to    io.Writer
	moved func()
}

func (g *gate) Write(data []byte) (int, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.to == nil {
		return 0, io.ErrClosedPipe
	}
	defer g.moved()
	return g.to.Write(data)
}

func (g *gate) shut() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.to = nil
}
