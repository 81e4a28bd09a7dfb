// Package awake has timers that count only the time in which this process was running.
//
// The monotonic clock goes on while a process is stopped, frozen or swapped out. When a suspended job resumes, its
// timeouts would all have run out, although its ranks have had no chance to meet them.
package awake

import (
	"context"
	"sync"
	"time"

	"github.com/muster/muster/internal/util/wake"
)

const (
	// Period is how often a Clock must be read.
	Period = 250 * time.Millisecond
	// longestGap is the most that the time between two readings counts for.
	longestGap = 2 * Period
)

// Clock treats a long gap between two readings as a pause of the process. The zero value is ready for use.
type Clock struct {
	mu        sync.Mutex
	read, now time.Time
}

// Now returns a time that can be compared only with others of the same clock.
func (c *Clock) Now() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	read := time.Now()
	if c.read.IsZero() {
		c.read, c.now = read, read
	}
	c.now = c.now.Add(min(read.Sub(c.read), longestGap))
	c.read = read
	return c.now
}

// Since returns how long the process has run since a time of this clock.
func (c *Clock) Since(then time.Time) time.Duration { return c.Now().Sub(then) }

// Sleep waits until the process has run for d, and reports whether ctx is still live.
func Sleep(ctx context.Context, d time.Duration) bool {
	var clock Clock
	start := clock.Now()
	for left := d; left > 0; left = d - clock.Since(start) {
		if !wake.After(ctx, min(left, Period)) {
			return false
		}
	}
	return ctx.Err() == nil
}

// WithTimeout returns a context that is cancelled once the process has run for d.
func WithTimeout(parent context.Context, d time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(parent)
	if d <= 0 {
		cancel()
	}
	go func() {
		defer cancel()
		Sleep(ctx, d)
	}()
	return ctx, cancel
}
