// Package schedule decides which fault happens when. A schedule is generated from a seed or read from a file.
package schedule

import (
	"math/rand/v2"
	"time"

	"github.com/muster/muster/internal/tools/chaos/fault"
)

const (
	minCalm, maxCalm     = 200 * time.Millisecond, 1500 * time.Millisecond
	minLength, maxLength = 200 * time.Millisecond, 3 * time.Second
	// One fault in longOneIn lasts longer than the TTL of the renewed leases, and than the 7 s that a member holds a
	// call.
	longOneIn  = 8
	longLength = 9 * time.Second
)

// Step is one fault. It begins After the cluster has recovered from the previous step, and lasts For.
type Step struct {
	Fault      fault.Fault
	After, For time.Duration
}

type Schedule []Step

// Length is how long the schedule takes, not counting recoveries.
func (s Schedule) Length() (total time.Duration) {
	for _, step := range s {
		total += step.After + step.For
	}
	return total
}

// Draw returns a schedule of exactly the given length. It is deterministic. No fault repeats before all have occurred.
func Draw(seed uint64, length time.Duration, faults []fault.Fault) Schedule {
	random := rand.New(rand.NewPCG(seed, 0))
	between := func(least, most time.Duration) time.Duration {
		return (least + time.Duration(random.Int64N(int64(most-least)))).Truncate(10 * time.Millisecond)
	}
	var schedule Schedule
	for order := []int(nil); length > 0; order = order[1:] {
		if len(order) == 0 {
			order = random.Perm(len(faults))
		}
		step := Step{Fault: faults[order[0]], After: between(minCalm, maxCalm), For: between(minLength, maxLength)}
		if random.IntN(longOneIn) == 0 {
			step.For = longLength
		}
		step.After = min(step.After, length/2)
		step.For = min(step.For, length-step.After)
		length -= step.After + step.For
		schedule = append(schedule, step)
	}
	return schedule
}
