package tcpstore

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// claimTTL is how long the claims of a dead server keep items from others. It is
	// cluster time, so an outage does not use it up, and it outlasts a failover.
	claimTTL = 10 * time.Second
	// claimLeaseReuse is how long new claims share a lease. None is ever renewed.
	claimLeaseReuse = 2 * time.Second
	// maxClaimPause bounds the pause between looks at a queue whose items are all claimed.
	maxClaimPause = 100 * time.Millisecond
	// plainWaitLapses is how many claims must go unused, with no pop between, to show that
	// a queue's waiters do not mean to pop. A few may only be consumers that have stalled, as
	// PyTorch's do for seconds between a timeout and its CANCEL_WAIT where reverse DNS is slow.
	plainWaitLapses = 8
)

// claims reserves the items of queues, among all the servers of a namespace.
//
// PyTorch's blocking pop is a WAIT and then a QUEUE_POP, and only the WAIT can time
// out. So a waiter may be woken only if an item will be there for it. Popping the
// item beforehand would lose it with a waiter or server that dies. A claim is
// instead a leased key, and a queue has no more valid claims than items.
type claims struct {
	server *Server

	// granting guards the lease. It is held across a call, so waiting for it must be cancellable.
	granting  *semaphore.Weighted
	lease     int64
	grantedAt time.Time
}

func newClaims(s *Server) *claims { return &claims{server: s, granting: semaphore.NewWeighted(1)} }

// claimsOn returns the range of keys that are claims on a queue.
func claimsOn(queue []byte) (key, end []byte) {
	key = fmt.Appendf(nil, "%sclaims/%x/", reservedKeys, sha256.Sum256(queue))
	return key, keyrange.End(key)
}

// lapsesOn returns the key whose version counts a queue's unused claims since its last pop.
func lapsesOn(queue []byte) []byte {
	return fmt.Appendf(nil, "%slapses/%x", reservedKeys, sha256.Sum256(queue))
}

// errUnclaimed says that a queue has items, but that the caller is to go on without a claim.
var errUnclaimed = errors.New("every item is claimed")

// acquire claims an item, and returns the claim's key; nil if the queue is empty. While every
// item is claimed a patient caller waits, since any of those claims may be given up. That ends
// with errUnclaimed if nobody pops.
func (cs *claims) acquire(ctx context.Context, queue []byte, patient bool) (claim []byte, err error) {
	var lapses int64
	key, end := claimsOn(queue)
	// count returns the queue's length and claims once the steps have run.
	count := func(steps ...*pb.Op) (items, claimed int64, err error) {
		counts := []*pb.Op{ops.QueueLength(queue), ops.Range(&pb.RangeOp{Key: key, End: end, CountOnly: true}), ops.Get(lapsesOn(queue))}
		resp, err := cs.server.Store.Do(ctx, ops.Batch(append(steps, counts...)...))
		if err != nil {
			return 0, 0, err
		}
		results := resp.GetTxn().GetResults()[len(steps):]
		lapses = ops.Found(results[2]).GetVersion()
		return results[0].GetCount(), results[1].GetCount(), nil
	}
	for attempt := 1; ; attempt++ {
		items, claimed, err := count()
		if err != nil || items == 0 {
			return nil, err
		}
		if claimed < items {
			lease, err := cs.currentLease(ctx)
			if err != nil {
				return nil, err
			}
			claim = fmt.Appendf(nil, "%s%s", key, rand.Text())
			if items, claimed, err = count(ops.Put(claim, nil, lease)); err == nil && claimed <= items {
				return claim, nil
			}
			cs.releaseLater(claim)
			// The lease is gone if this server was cut off for a while. The next one is new.
			if err != nil && pb.AsError(err).GetCode() != pb.Code_CODE_LEASE_NOT_FOUND {
				return nil, err
			}
		}
		if claimed >= items && (!patient || items > 0 && lapses >= plainWaitLapses) {
			return nil, errUnclaimed
		}
		if !wake.After(ctx, wake.Backoff(attempt, maxClaimPause)) {
			return nil, ctx.Err()
		}
	}
}

func (cs *claims) currentLease(ctx context.Context) (int64, error) {
	if err := cs.granting.Acquire(ctx, 1); err != nil {
		return 0, err
	}
	defer cs.granting.Release(1)
	if now := time.Now(); now.Sub(cs.grantedAt) >= claimLeaseReuse {
		resp, err := cs.server.Store.Do(ctx, ops.Grant(&pb.LeaseGrant{TtlMs: claimTTL.Milliseconds()}))
		if err != nil {
			return 0, err
		}
		cs.lease, cs.grantedAt = resp.GetLease().GetId(), now
	}
	return cs.lease, nil
}

// release gives a claim up. If that fails, the claim goes with its lease.
func (cs *claims) release(claim []byte) {
	ctx, cancel := context.WithTimeout(cs.server.writing, claimTTL)
	defer cancel()
	_, _ = cs.server.Store.Do(ctx, ops.Batch(ops.Delete(claim)))
}

// lapse releases a claim whose client has stayed silent, and counts it.
func (cs *claims) lapse(queue, claim []byte) {
	ctx, cancel := context.WithTimeout(cs.server.writing, claimTTL)
	defer cancel()
	if lease, err := cs.currentLease(ctx); err == nil {
		_, _ = cs.server.Store.Do(ctx, ops.Batch(ops.Put(lapsesOn(queue), nil, lease))) // or the next lapse is counted
	}
	cs.release(claim)
}

func (cs *claims) releaseLater(claim []byte) { cs.server.goroutines.Go(func() { cs.release(claim) }) }
