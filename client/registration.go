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
// written again. One that somebody else has written is left to them while it
// exists, so a worker that was paused does not displace its successor.
//
// It gives its keys up once the view's round or token has ended; Set then says why.
//
// It is safe for concurrent use.
type Registration struct {
	client *Client
	ttl    time.Duration
	// upkeep is nil until the first Set, and after an end.
	upkeep atomic.Pointer[upkeep]

	// turn is a lock that can be given up on. It orders the writes, and guards the rest.
	turn   chan struct{}
	lease  LeaseID // zero until a write needs one
	keeper *Keeper
	values map[string][]byte
}

// upkeep is the renewals and guards. Stopping it takes no turn, since a guard
// keeps its turn through an outage.
type upkeep struct {
	ctx  context.Context
	stop context.CancelFunc
	// guards stops each key's own. It is used in turn.
	guards map[string]context.CancelFunc
}

// NewRegistration returns an empty Registration whose keys outlive this process
// by at most ttl. End it with Close or Abandon.
func (c *Client) NewRegistration(ttl time.Duration) *Registration {
	return &Registration{client: c, ttl: ttl, turn: make(chan struct{}, 1), values: map[string][]byte{}}
}

// Set writes a key and keeps it. ctx bounds this write alone.
func (r *Registration) Set(ctx context.Context, key string, value []byte) error {
	return r.inTurn(ctx, func() error {
		u := r.upkeep.Load()
		if u == nil {
			u = &upkeep{guards: map[string]context.CancelFunc{}}
			u.ctx, u.stop = context.WithCancel(context.Background())
			r.upkeep.Store(u)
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
	return r.inTurn(ctx, func() error {
		if err := r.client.Set(ctx, key, value); err != nil {
			return err
		}
		if u := r.upkeep.Load(); u != nil && u.guards[key] != nil {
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
		if u := r.upkeep.Swap(nil); u != nil {
			u.stop()
		}
	}
	stop()
	return r.inTurn(ctx, func() error {
		stop() // a Set may have had its turn first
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

func (r *Registration) inTurn(ctx context.Context, act func() error) error {
	select {
	case r.turn <- struct{}{}:
		defer func() { <-r.turn }()
		return act()
	case <-ctx.Done():
		return backend.Interrupted(ctx, r.client.link.Trouble(), false)
	}
}

// write sets a key if txn's conditions hold, under a new lease if the last has ended.
func (r *Registration) write(ctx context.Context, u *upkeep, txn Txn, key string, value []byte) error {
	for {
		if r.lease == 0 {
			lease, err := r.client.Grant(ctx, r.ttl)
			if err != nil {
				return err
			}
			r.lease, r.keeper = lease, r.client.KeepAlive(u.ctx, lease)
		}
		if _, err := r.client.Txn(ctx, txn.Then(OpSet(key, value, WithLease(r.lease)))); !errors.Is(err, ErrLeaseNotFound) {
			return err
		}
		r.keeper.Stop()
		r.lease = 0
	}
}

// guard restores a key whenever it goes, which is also how the lease's end is noticed.
func (r *Registration) guard(ctx context.Context, u *upkeep, key string) {
	for {
		err := r.restoreOnce(ctx, u, key)
		if err != nil && (permanent(err) || !wake.After(ctx, renewalRetryPause)) {
			return
		}
	}
}

// restoreOnce restores the key if it is missing, and returns when it next goes.
func (r *Registration) restoreOnce(ctx context.Context, u *upkeep, key string) error {
	watcher, err := r.client.Watch(ctx, key, WatchOptions{})
	if err != nil {
		return err
	}
	defer watcher.Close()
	err = r.inTurn(ctx, func() error {
		if ctx.Err() != nil { // the key was let go while this waited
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
