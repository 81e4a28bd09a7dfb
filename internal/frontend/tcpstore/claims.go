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
	// claimTTL is how long a dead server's claims keep items reserved. It is in cluster time, so it does not run out
	// during an outage or a failover.
	claimTTL = 10 * time.Second
	// claimLeaseReuse is how long new claims share a lease. None is ever renewed.
	claimLeaseReuse = 2 * time.Second
	// maxClaimPause limits the delay between polls of a queue whose items are all claimed.
	maxClaimPause = 100 * time.Millisecond
	// After plainWaitLapses claims in a row expire without a pop, the queue's waiters are assumed to be only waiting,
	// not popping. A few unused claims may just be stalled consumers: where reverse DNS is slow, PyTorch stalls for
	// seconds between a timeout and its CANCEL_WAIT.
	plainWaitLapses = 8
)

// claims reserves queue items, across all the servers of a namespace.
//
// PyTorch's blocking pop is a WAIT followed by a QUEUE_POP, and only the WAIT can time out. So a waiter may be woken
// only if an item will be there for it. Popping the item in advance would lose it if the waiter or the server died.
// Instead, a claim is a leased key, and a queue never has more valid claims than items.
type claims struct {
	server *Server

	// granting guards the lease. It is a semaphore because it is held across a call, so waiting must be cancellable.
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

// lapsesOn returns the key whose version counts the claims that expired unused since the queue's last pop.
func lapsesOn(queue []byte) []byte {
	return fmt.Appendf(nil, "%slapses/%x", reservedKeys, sha256.Sum256(queue))
}

// errUnclaimed means that a queue has items, but the caller must continue without a claim.
var errUnclaimed = errors.New("every item is claimed")

// acquire claims an item and returns the claim's key, or nil if the queue is empty. If every item is claimed, it
// returns errUnclaimed. With wait, it first waits for a claim to be released, for as long as someone is popping.
func (cs *claims) acquire(ctx context.Context, queue []byte, wait bool) (claim []byte, err error) {
	var lapses int64
	key, end := claimsOn(queue)
	// count returns the queue's length and claims once the steps have run.
	count := func(steps ...*pb.Op) (items, claimed int64, err error) {
		counts := []*pb.Op{
			ops.QueueLength(queue), ops.Range(&pb.RangeOp{Key: key, End: end, CountOnly: true}),
			ops.Get(lapsesOn(queue)),
		}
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
			// The lease is gone if this server was disconnected for a while. The next attempt grants a new one.
			if err != nil && pb.AsError(err).GetCode() != pb.Code_CODE_LEASE_NOT_FOUND {
				return nil, err
			}
		}
		if claimed >= items && (!wait || items > 0 && lapses >= plainWaitLapses) {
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
		cs.lease = resp.GetLease().GetId()
		cs.grantedAt = now
	}
	return cs.lease, nil
}

// release deletes a claim. If that fails, the claim expires with its lease.
func (cs *claims) release(claim []byte) {
	ctx, cancel := context.WithTimeout(cs.server.writing, claimTTL)
	defer cancel()
	_, _ = cs.server.Store.Do(ctx, ops.Batch(ops.Delete(claim)))
}

// lapse releases a claim whose client never popped, and counts it.
func (cs *claims) lapse(queue, claim []byte) {
	ctx, cancel := context.WithTimeout(cs.server.writing, claimTTL)
	defer cancel()
	if lease, err := cs.currentLease(ctx); err == nil {
		// If this fails, the lapse is not counted.
		_, _ = cs.server.Store.Do(ctx, ops.Batch(ops.Put(lapsesOn(queue), nil, lease)))
	}
	cs.release(claim)
}

func (cs *claims) releaseLater(claim []byte) { cs.server.goroutines.Go(func() { cs.release(claim) }) }
