package workload

import (
	"fmt"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	leasePrefix = "leases"
	// keptTTL is shorter than the longest faults, and shortTTL is etcd's minimum.
	keptTTL, shortTTL = 5 * time.Second, 2 * time.Second
	renewalPause      = 500 * time.Millisecond
	// etcdRenewalTimeout is how long an etcd client waits for one member, which matches a native client.
	etcdRenewalTimeout = time.Second
	sightingPause      = 100 * time.Millisecond
	// maxStall leaves a holder enough of keptTTL to get past two bad members.
	maxStall = 1500 * time.Millisecond
)

// startLeases gives each roaming client one lease to keep renewing, a series of leases to renew a few times and then
// drop, and a series never to renew.
func (r *Run) startLeases() {
	stalled := r.watchForStalls()
	for _, client := range r.roaming(notTorch...) {
		r.loop(func(*rand.Rand) error { return r.keepLease(client, stalled) })
		r.loop(func(random *rand.Rand) error { return r.dropLease(client, 1+random.IntN(3)) })
		r.loop(func(*rand.Rand) error { return r.dropLease(client, 0) })
	}
}

// watchForStalls tracks when this process last resumed after a stall. If the machine does not schedule a lease's
// holder, that is not the store's fault.
func (r *Run) watchForStalls() *atomic.Int64 {
	stalled, last := &atomic.Int64{}, r.Now()
	r.loop(func(*rand.Rand) error {
		wake.After(r.working, sightingPause)
		now := r.Now()
		if now-last > maxStall {
			stalled.Store(int64(now))
		}
		last = now
		return nil
	})
	return stalled
}

// untilNextSighting has a run in bursts write as seldom as the checker allows, and all holders together.
func (r *Run) untilNextSighting() time.Duration {
	if r.config.Burst == 0 {
		return sightingPause
	}
	return check.MaxServedStep - r.Now()%check.MaxServedStep
}

// grant returns nil if the run stops first.
func (r *Run) grant(client driver.Client, ttl time.Duration) (*check.Lease, error) {
	o := r.retry(r.working, callTimeout, client, ops.Grant(&pb.LeaseGrant{TtlMs: ttl.Milliseconds()}))
	switch {
	case o.Outcome() != check.Answered:
		return nil, nil
	case o.Err != nil:
		return nil, fmt.Errorf("%s was refused a lease: %w", client, o.Err)
	}
	return &check.Lease{
		Client: client.String(), ID: o.Response.GetLease().GetId(), TTL: ttl, Renewals: []check.Span{o.Span},
	}, nil
}

// underLease makes a call that fails if the lease has ended, and reports whether the lease is alive and the run
// continues. Any other rejection is an error.
func (r *Run) underLease(client driver.Client, lease *check.Lease, req *pb.Request,
	acknowledged *[]check.Span) (bool, error) {
	timeout := keptTTL
	if client.Protocol == driver.Etcd {
		timeout = etcdRenewalTimeout
	}
	o := r.retry(r.working, timeout, client, req)
	switch {
	case o.Err == nil:
		*acknowledged = append(*acknowledged, o.Span)
	case pb.AsError(o.Err).GetCode() == pb.Code_CODE_LEASE_NOT_FOUND:
		lease.Gone = new(o.Span)
	case o.Outcome() == check.Answered:
		return false, fmt.Errorf("%s was refused the use of lease %d: %w", client, lease.ID, o.Err)
	}
	return o.Err == nil && r.working.Err() == nil, nil
}

func (r *Run) keepLease(client driver.Client, stalled *atomic.Int64) error {
	lease, err := r.grant(client, keptTTL)
	if lease == nil {
		return err
	}
	for alive := true; alive; {
		if alive, err = r.underLease(client, lease, ops.Renew(lease.ID), &lease.Renewals); alive {
			wake.After(r.working, renewalPause)
		}
	}
	wake.After(r.working, 2*sightingPause) // for a stall to be noticed
	lease.Kept = true
	lease.Stalled = time.Duration(stalled.Load()) > lease.Renewals[len(lease.Renewals)-1].Called
	r.record(func() { r.history.Leases = append(r.history.Leases, *lease) })
	return err
}

// dropLease renews a lease the given number of times, and then writes under it until it expires.
func (r *Run) dropLease(client driver.Client, renewals int) error {
	lease, err := r.grant(client, shortTTL)
	if lease == nil {
		return err
	}
	lease.Untouched = renewals == 0
	alive := true
	for ; alive && renewals > 0 && wake.After(r.working, renewalPause); renewals-- {
		alive, err = r.underLease(client, lease, ops.Renew(lease.ID), &lease.Renewals)
	}
	write := under(leasePrefix, ops.Batch(ops.Put(fmt.Appendf(nil, "%x", lease.ID), nil, lease.ID)))
	for alive {
		if alive, err = r.underLease(client, lease, write, &lease.Sightings); alive {
			wake.After(r.working, r.untilNextSighting())
		}
	}
	r.record(func() { r.history.Leases = append(r.history.Leases, *lease) })
	return err
}
