package workload

import (
	"context"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	waitPrefix = "waits"
	// Half the keys are set as their wait begins. The others are set up to maxSetDelay later, so that faults
	// come while a wait is parked.
	maxSetDelay = time.Second
)

// startWaits makes each client that supports waits wait for a series of keys, which the first client sets.
func (r *Run) startWaits() {
	for i, client := range r.config.Clients {
		if client.Protocol == driver.Etcd {
			continue
		}
		waits := 0
		r.loop(func(random *rand.Rand) error {
			r.awaitBurst()
			waits++
			delay := upTo(random, maxPause)
			if random.IntN(2) == 0 {
				delay = upTo(random, maxSetDelay)
			}
			return r.waitForKey(client, fmt.Appendf(nil, "%d.%d", i, waits), delay)
		})
	}
}

// waitForKey sets a key after a delay, and then reads it until the wait for it has returned or is overdue.
func (r *Run) waitForKey(client driver.Client, key []byte, delay time.Duration) error {
	waiting, giveUp := context.WithCancel(r.ctx)
	defer giveUp()
	ended := make(chan check.Operation, 1)
	go func() {
		ended <- r.call(waiting, client, under(waitPrefix, ops.Wait(&pb.Wait{Keys: [][]byte{key}})))
		giveUp()
	}()

	wake.After(r.working, delay)
	wait := check.Wait{Client: client.String(), Key: string(key), Set: check.Span{Called: r.Now()}}
	set := r.retry(r.ctx, callTimeout, r.config.Clients[0], under(waitPrefix, ops.Batch(ops.Put(key, key, 0))))
	if set.Err != nil {
		return fmt.Errorf("set a key that %s waits for: %w", client, set.Err)
	}
	wait.Set.Returned = set.Returned
	for !wait.Overdue() && wake.After(waiting, sightingPause) {
		read := r.callWithin(callTimeout, client, under(waitPrefix, ops.Batch(ops.Get(key))))
		if read.Err == nil && waiting.Err() == nil {
			wait.Reads = append(wait.Reads, read.Span)
		}
	}
	giveUp()
	o := <-ended
	wait.Span, wait.Err = o.Span, o.Err
	// A wait that the end of the run cut short is reported by Finish.
	if r.ctx.Err() == nil {
		r.record(func() { r.history.Waits = append(r.history.Waits, wait) })
	}
	return nil
}
