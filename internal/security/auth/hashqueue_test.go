package auth

import (
	"context"
	"fmt"
	"net/netip"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/bubble"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestHashingHasABoundedShareAndQueue(t *testing.T) {
	bubble.Test(t, func(t *testing.T) {
		const cores = 2
		queue := newHashQueue(cores)
		ctx, cancel := context.WithCancel(t.Context())
		working := make(chan struct{}, cores+maxQueued)
		var all sync.WaitGroup
		for range cores + maxQueued {
			all.Go(func() {
				_ = queue.run(ctx, netip.AddrPort{}, "", func() error { working <- struct{}{}; <-ctx.Done(); return nil })
			})
		}
		synctest.Wait()
		assert.Len(t, working, cores)
		assert.Equal(t, pb.Code_CODE_BUSY, pb.AsError(queue.run(ctx, netip.AddrPort{}, "", nil)).GetCode())
		cancel()
		all.Wait()
		assert.Equal(t, cores, queue.idle)
		assert.Empty(t, queue.records)
	})
}

func TestWrongPasswordsHoldUpOnlyTheirSenders(t *testing.T) {
	const hashTime = time.Second // of the bubble's clock
	// The rightful caller is ana, at 10.0.0.1:1.
	for name, guess := range map[string]func(i int) (address, user string){
		"from another host":        func(i int) (string, string) { return fmt.Sprint("10.0.0.2:", i+2), "ana" },
		"from all of a network":    func(i int) (string, string) { return fmt.Sprintf("[2001:db8::%x]:1", i), fmt.Sprint(i) },
		"on one other connection":  func(i int) (string, string) { return "10.0.0.1:2", fmt.Sprint(i) },
		"for another user, nearby": func(i int) (string, string) { return fmt.Sprint("10.0.0.1:", i+2), "root" },
		"through the same proxy":   func(int) (string, string) { return "10.0.0.1:1", "root" },
	} {
		bubble.Test(t, func(t *testing.T) {
			queue := newHashQueue(1)
			ctx, cancel := context.WithCancel(t.Context())
			var guessing sync.WaitGroup
			guessAll := func(first, count int) {
				for i := first; i < first+count; i++ {
					address, user := guess(i)
					guessing.Go(func() {
						_ = queue.run(ctx, netip.MustParseAddrPort(address), user, func() error { time.Sleep(hashTime); return request.ErrWrongPassword })
					})
				}
				synctest.Wait()
			}
			guessAll(0, maxQueued)
			time.Sleep(hashTime + hashTime/2)
			guessAll(maxQueued, 10) // the queue is full again

			began := time.Now()
			assert.NoError(t, queue.run(ctx, netip.MustParseAddrPort("10.0.0.1:1"), "ana", func() error { return nil }), name)
			assert.LessOrEqual(t, time.Since(began), hashTime, name)
			cancel()
			guessing.Wait()
		})
	}
}
