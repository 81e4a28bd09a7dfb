package check

import (
	"time"
)

const (
	// maxWakeDelay is how long a wait may stay blocked after its key is set, counted while its client is being served.
	// A member that can read the key has applied the write, so this is only slack for a client that is failing over.
	maxWakeDelay = 3 * time.Second

	// A pass takes minWakeUps waits that began at least minHeadStart before their key was set. A later one may have
	// found its key there, and so needed no wake-up.
	minWakeUps   = 3
	minHeadStart = 50 * time.Millisecond
)

// Wait is a wait with no deadline for a key that another client set, and that nobody deleted.
type Wait struct {
	Client, Key string
	Span
	// Err is how it ended. One that the workload gave up on has an error too.
	Err error
	// Set runs from the first attempt to set the key until one was acknowledged.
	Set Span
	// Reads are those by the waiter's own client, after Set and before the wait returned, in order.
	Reads []Span
}

// Overdue reports whether the wait has stayed blocked for longer than maxWakeDelay.
func (w Wait) Overdue() bool { return timeServed(w.Set, w.Reads) > maxWakeDelay }

// Waits requires that every wait returned once its key was set, and no sooner.
func Waits(waits []Wait) error {
	woken := 0
	for _, w := range waits {
		steps := []Step{
			w.Set.describe("another client", false, "set %q → ok", w.Key),
			w.describe(w.Client, true, "wait for %q", w.Key),
		}
		switch {
		case w.Overdue():
			return violation(steps, "a wake-up was lost: a wait slept through %v of service after its key was set",
				timeServed(w.Set, w.Reads).Round(time.Millisecond))
		case w.Err != nil:
			return violation(steps, "a wait with no deadline failed: %v", w.Err)
		case w.Returned < w.Set.Called:
			return violation(steps, "a wait returned %v before its key was set", w.Set.Called-w.Returned)
		case w.Set.Called-w.Called >= minHeadStart:
			woken++
		}
	}
	if woken < minWakeUps {
		return tooFew("waits were woken", woken, minWakeUps)
	}
	return nil
}

// timeServed sums the gaps between a client's answered calls, each up to MaxServedStep. So an outage counts for little.
func timeServed(previous Span, calls []Span) (served time.Duration) {
	for _, call := range calls {
		served += min(call.Called-previous.Returned, MaxServedStep)
		previous = call
	}
	return served
}
