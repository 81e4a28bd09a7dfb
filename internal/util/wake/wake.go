// Package wake has small helpers for goroutines that wait for each other.
package wake

import (
	"context"
	"iter"
	"time"
)

// Signal wakes one receiver. Raise never blocks, and several raises before a receive count as one.
type Signal chan struct{}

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

// Either returns a child of ctx that is also cancelled when limit ends.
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

// Backoff returns the delay after consecutive failures: none after the first, then 1 ms, doubling up to limit.
func Backoff(failures int, limit time.Duration) time.Duration {
	if failures <= 1 {
		return 0
	}
	return min(time.Millisecond<<min(failures-2, 20), limit)
}

// Closed reports whether c is closed. Nothing may ever be sent on c.
func Closed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// AskAll asks all the parties at the same time, and yields the answers that come without an error within the timeout.
// It does not end the calls that are still under way.
func AskAll[P, A any](ctx context.Context, parties []P, timeout time.Duration, ask func(P) (A, error)) iter.Seq2[P, A] {
	type answer struct {
		from  P
		value A
		err   error
	}
	return func(yield func(P, A) bool) {
		answers := make(chan answer, len(parties))
		for _, party := range parties {
			go func() {
				value, err := ask(party)
				answers <- answer{party, value, err}
			}()
		}
		ctx, cancel := context.WithTimeout(ctx, timeout)
		defer cancel()
		for range parties {
			select {
			case a := <-answers:
				if a.err == nil && !yield(a.from, a.value) {
					return
				}
			case <-ctx.Done():
				return
			}
		}
	}
}
