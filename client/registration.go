package client

import (
	"bytes"
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Registration keeps keys in the store, under one lease, for as long as this
// process lives: a worker's address and its changing status, say.
//
// A key that goes missing, because the lease was lost or somebody deleted it, is
// written again. A key that somebody else has written is not overwritten while it exists, so a worker that was paused
// does not displace its successor.
//
// It stops restoring its keys once the view's round or token has ended, and Set then returns the cause.
//
// It is safe for concurrent use.
type Registration struct {
	client *Client
	ttl    time.Duration
	// maintenance is nil until the first Set, and after an end.
	maintenance atomic.Pointer[maintenance]

	// lock is a mutex whose wait can be canceled. It orders the writes, and guards the fields below.
	lock   chan struct{}
	lease  LeaseID // zero until a write needs one
	keeper *Keeper
	values map[string][]byte
}

// maintenance is the background work that renews the lease and restores the keys. Stopping it does not take the lock,
// because a guard holds the lock throughout an outage.
type maintenance struct {
	ctx  context.Context
	stop context.CancelFunc
	// guards has the function that stops each key's guard. It is used under the lock.
	guards map[string]context.CancelFunc
}

// NewRegistration returns an empty Registration whose keys outlive this process
// by at most ttl. End it with Close or Abandon.
func (c *Client) NewRegistration(ttl time.Duration) *Registration {
	return &Registration{client: c, ttl: ttl, lock: make(chan struct{}, 1), values: map[string][]byte{}}
}

// Set writes a key and keeps it. ctx bounds this write alone.
func (r *Registration) Set(ctx context.Context, key string, value []byte) error {
	return r.withLock(ctx, func() error {
		u := r.maintenance.Load()
		if u == nil {
			u = &maintenance{guards: map[string]context.CancelFunc{}}
			u.ctx, u.stop = context.WithCancel(context.Background())
			r.maintenance.Store(u)
			r.lease = 0 // an earlier one is no longer renewed
		}
		if err := r.write(ctx, u, If(), key, value); err != nil {
			return err
		}
		r.values[key] = bytes.Clone(value)
		if u.guards[key] == nil {
			var guarding context.Context
			guarding, u.guards[key] = context.WithCancel(u.ctx)
			go r.guard(guarding, u, key)
		}
		return nil
	})
}

// SetFinal writes a key that outlives the Registration, such as the status COMPLETED.
func (r *Registration) SetFinal(ctx context.Context, key string, value []byte) error {
	return r.withLock(ctx, func() error {
		if err := r.client.Set(ctx, key, value); err != nil {
			return err
		}
		if u := r.maintenance.Load(); u != nil && u.guards[key] != nil {
			u.guards[key]()
			delete(u.guards, key)
		}
		delete(r.values, key)
		return nil
	})
}

// Close removes the keys, and any record that they were lost. If it fails, they
// go when the lease expires.
func (r *Registration) Close(ctx context.Context) error {
	return r.end(ctx, func() error {
		if err := r.endLease(ctx, ops.Revoke); err != nil || len(r.values) == 0 {
			return err
		}
		var forget []Op
		for key := range r.values {
			forget = append(forget, OpTxn(If(Absent(key)).Then(OpDelete(key))))
		}
		_, err := r.client.Txn(ctx, If().Then(forget...))
		if err == nil {
			clear(r.values)
		}
		return err
	})
}

// Abandon removes the keys of a worker that has failed. They count as lost, as
// if the lease had expired, until they are Set again or Close is called.
func (r *Registration) Abandon(ctx context.Context) error {
	return r.end(ctx, func() error { return r.endLease(ctx, ops.Abandon) })
}

func (r *Registration) end(ctx context.Context, finish func() error) error {
	stop := func() {
		if u := r.maintenance.Swap(nil); u != nil {
			u.stop()
		}
	}
	stop()
	return r.withLock(ctx, func() error {
		stop() // a Set may have taken the lock first
		return finish()
	})
}

func (r *Registration) endLease(ctx context.Context, end func(lease int64) *pb.Request) error {
	if r.lease == 0 {
		return nil
	}
	r.keeper.Stop()
	if _, err := r.client.Do(ctx, end(int64(r.lease))); err != nil && !errors.Is(err, ErrLeaseNotFound) {
		return err
	}
	r.lease = 0
	return nil
}

func (r *Registration) withLock(ctx context.Context, act func() error) error {
	select {
	case r.lock <- struct{}{}:
		defer func() { <-r.lock }()
		return act()
	case <-ctx.Done():
		return backend.Interrupted(ctx, r.client.link.Trouble(), false)
	}
}

// write sets a key if txn's conditions hold, under a new lease if the last has ended.
func (r *Registration) write(ctx context.Context, u *maintenance, txn Txn, key string, value []byte) error {
	for {
		if r.lease == 0 {
			lease, err := r.client.Grant(ctx, r.ttl)
			if err != nil {
				return err
			}
			r.lease, r.keeper = lease, r.client.KeepAlive(u.ctx, lease)
		}
		_, err := r.client.Txn(ctx, txn.Then(OpSet(key, value, WithLease(r.lease))))
		if !errors.Is(err, ErrLeaseNotFound) {
			return err
		}
		r.keeper.Stop()
		r.lease = 0
	}
}

// guard restores a key whenever it goes, which is also how the lease's end is noticed.
func (r *Registration) guard(ctx context.Context, u *maintenance, key string) {
	for {
		err := r.restoreOnce(ctx, u, key)
		if err != nil && (permanent(err) || !wake.After(ctx, renewalRetryPause)) {
			return
		}
	}
}

// restoreOnce restores the key if it is missing, and returns when it next goes.
func (r *Registration) restoreOnce(ctx context.Context, u *maintenance, key string) error {
	watcher, err := r.client.Watch(ctx, key, WatchOptions{})
	if err != nil {
		return err
	}
	defer watcher.Close()
	err = r.withLock(ctx, func() error {
		if ctx.Err() != nil { // the key was released while this waited for the lock
			return ctx.Err()
		}
		return r.write(ctx, u, If(Absent(key)), key, r.values[key])
	})
	if err != nil {
		return err
	}
	for event, err := range watcher.Events() {
		if err != nil || event.Deleted {
			return err
		}
	}
	return nil
}
