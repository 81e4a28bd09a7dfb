// Package wake has the small pieces with which goroutines wait for each other.
package wake

import (
	"context"
	"time"
)

// Signal wakes one receiver. Raising it never blocks, and raises that the
// receiver has yet to see count as one.
type Signal chan struct{}

// NewSignal returns a signal that is not raised.
func NewSignal() Signal { return make(Signal, 1) }

// Raise makes the next receive succeed.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// Wait reports whether the signal was raised before ctx ended.
func (s Signal) Wait(ctx context.Context) bool {
	select {
	case <-s:
		return true
	case <-ctx.Done():
		return false
	}
}

// After sleeps, and reports whether ctx is still live.
func After(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

// Either returns a context with ctx's values that also ends when limit does.
func Either(ctx, limit context.Context) (_ context.Context, release func()) {
	ctx, cancel := context.WithCancel(ctx)
	stop := context.AfterFunc(limit, cancel)
	return ctx, func() { stop(); cancel() }
}

// Ended returns ctx if that has ended, and otherwise limit.
func Ended(ctx, limit context.Context) context.Context {
	if ctx.Err() != nil {
		return ctx
	}
	return limit
}

// Backoff is the pause after a run of failures: none after the first, then a
// millisecond, doubling up to limit.
func Backoff(failures int, limit time.Duration) time.Duration {
	if failures <= 1 {
		return 0
	}
	return min(time.Millisecond<<min(failures-2, 20), limit)
}

// Closed reports whether a channel that is only ever closed has been.
func Closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
