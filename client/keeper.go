package client

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/util/wake"
)

const (
	// renewalsPerTTL leaves two thirds of the TTL for a renewal to get through.
	renewalsPerTTL = 3
	// renewalRetryPause is the delay before retrying a renewal that failed temporarily.
	renewalRetryPause = 250 * time.Millisecond
)

// Keeper renews a lease, and reports when it is uncertain and when it is lost.
//
// The lease is uncertain when a whole TTL has passed here since the last
// confirmed renewal was sent. It may have ended, if this client is cut off, or
// be intact, if the cluster is down; the Keeper goes on trying. It is lost when
// the cluster says that it has ended, or will never take a renewal from this
// view of the client again, and that is final.
type Keeper struct {
	stop    context.CancelFunc
	stopped chan struct{}
	lost    chan struct{}
	changed wake.Signal
	cause   error // set before lost is closed

	mu           sync.Mutex
	certainUntil time.Time
	alarm        *time.Timer // signals changed at certainUntil
}

// KeepAlive renews a lease three times per TTL, until it is lost, ctx ends, Stop
// is called or the client is closed. It begins at once, unless the lease is the
// last that this client granted.
func (c *Client) KeepAlive(ctx context.Context, id LeaseID) *Keeper {
	var known grant
	if latest := c.granted.Load(); latest != nil && latest.id == id {
		known = *latest
	}
	return startKeeper(ctx, known, func(ctx context.Context) (time.Duration, error) { return c.Renew(ctx, id) })
}

func startKeeper(ctx context.Context, known grant, renew func(context.Context) (time.Duration, error)) *Keeper {
	// The first renewal tells the TTL. Until then, assume the shortest.
	const shortestTTL = request.MinLeaseTTLMillis * time.Millisecond
	ctx, stop := context.WithCancel(ctx)
	k := &Keeper{
		stop:         stop,
		stopped:      make(chan struct{}),
		lost:         make(chan struct{}),
		changed:      wake.NewSignal(),
		certainUntil: time.Now().Add(shortestTTL),
	}
	k.alarm = time.AfterFunc(shortestTTL, k.changed.Raise)
	k.confirm(known.sent.Add(known.ttl))
	go k.run(ctx, time.Until(known.sent.Add(known.ttl/renewalsPerTTL)), renew)
	return k
}

func (k *Keeper) run(ctx context.Context, pause time.Duration, renew func(context.Context) (time.Duration, error)) {
	defer close(k.stopped)
	for wake.After(ctx, pause) {
		sent := time.Now()
		ttl, err := renew(ctx)
		pause = renewalRetryPause
		switch {
		case err == nil:
			k.confirm(sent.Add(ttl))
			pause = time.Until(sent.Add(ttl / renewalsPerTTL))
		case errors.Is(err, ErrClosed):
			return
		case errors.Is(err, ErrLeaseNotFound), permanent(err):
			k.lose(err)
			return
		}
	}
}

func (k *Keeper) confirm(until time.Time) {
	k.mu.Lock()
	defer k.mu.Unlock()
	now := time.Now()
	if !until.After(now) {
		return // the answer took longer than the TTL, and proves nothing about the present
	}
	if !k.certainUntil.After(now) {
		k.changed.Raise()
	}
	k.certainUntil = until
	k.alarm.Reset(until.Sub(now))
}

func (k *Keeper) lose(cause error) {
	k.cause = cause
	close(k.lost)
	if !k.alarm.Stop() {
		k.changed.Raise() // it was uncertain, and no longer is
	}
}

// Lost is closed once the lease has ended, or can no longer be renewed. Err says which.
func (k *Keeper) Lost() <-chan struct{} { return k.lost }

// Err is nil until Lost is closed, and then the cause. ErrLeaseNotFound means
// that the lease has ended. After any other, such as ErrFenced for a round that
// is over or ErrUnauthenticated for a token that has ended, it runs out by itself.
func (k *Keeper) Err() error {
	if !wake.Closed(k.lost) {
		return nil
	}
	return k.cause
}

// Uncertain reports whether the lease may have ended without this client knowing.
// It reads the clock, so it is right even just after the process was paused. A
// lease that is lost is not uncertain.
func (k *Keeper) Uncertain() bool {
	k.mu.Lock()
	defer k.mu.Unlock()
	return !wake.Closed(k.lost) && !k.certainUntil.After(time.Now())
}

// Changed receives after Uncertain has changed; call that for the new value. Changes that nobody has received merge
// into one. It is never closed, and is for one receiver.
func (k *Keeper) Changed() <-chan struct{} { return k.changed }

// Stop ends the renewals, and waits until they have ended. The lease then runs
// out by itself; Revoke ends it sooner. Stop may be called more than once.
func (k *Keeper) Stop() {
	k.stop()
	<-k.stopped
	k.alarm.Stop()
}
