package storage

import (
	"context"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/wake"
)

// Watchdog calls expired each time that limit passes without a call of moved. Time in which this process is paused
// does not count. Once stop has returned, expired is not called.
func Watchdog(limit time.Duration, expired func(error)) (moved, stop func()) {
	var progress atomic.Bool
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	go func() {
		defer close(done)
		var clock awake.Clock
		for last := clock.Now(); wake.After(ctx, min(limit, awake.Period)); {
			if now := clock.Now(); progress.Swap(false) {
				last = now
			} else if now.Sub(last) >= limit {
				last = now
				expired(fmt.Errorf("the storage has not answered for %s", limit))
			}
		}
	}()
	return func() { progress.Store(true) }, func() {
		cancel()
		<-done
	}
}
