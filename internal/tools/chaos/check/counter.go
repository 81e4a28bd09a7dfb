package check

import (
	"cmp"
	"fmt"
	"slices"
)

// minAdds is how many acknowledged adds a counter needs for a pass.
const minAdds = 20

// Counter is a number that started at zero, and to which clients added one at a time.
type Counter struct {
	Name string
	// Adds are the acknowledged adds. Unknown counts further adds, which may or may not have been applied.
	Adds    []Add
	Unknown int64
	// Final is the value read after all the adds, or nil if that read failed.
	Final *int64
}

// Add is an acknowledged add, and the sum that it returned.
type Add struct {
	Client string
	Sum    int64
	Span
}

func (a Add) step(offending bool) Step { return a.describe(a.Client, offending, "add 1 → %d", a.Sum) }

// Counters requires that every add was counted exactly once: no two returned the same sum, none is missing at the end,
// and only adds of unknown outcome left gaps.
func Counters(counters []Counter) error {
	for _, c := range counters {
		if err := c.check(); err != nil {
			return fmt.Errorf("the counter %q: %w", c.Name, err)
		}
	}
	for _, c := range counters {
		if c.Final == nil {
			return fmt.Errorf("%w: the counter %q could not be read at the end", ErrInconclusive, c.Name)
		}
	}
	return EnoughAdds(counters)
}

// EnoughAdds is the part of Counters that can be checked during the run.
func EnoughAdds(counters []Counter) error {
	for _, c := range counters {
		if len(c.Adds) < minAdds {
			return tooFew(fmt.Sprintf("adds to %q were acknowledged", c.Name), len(c.Adds), minAdds)
		}
	}
	if len(counters) == 0 {
		return tooFew("counters were kept", 0, 1)
	}
	return nil
}

func (c Counter) check() error {
	previous := Add{Client: "(the start)"}
	bySum := func(a, b Add) int { return cmp.Compare(a.Sum, b.Sum) }
	for i, add := range slices.SortedStableFunc(slices.Values(c.Adds), bySum) {
		steps := []Step{previous.step(false), add.step(true)}
		switch counted := int64(i + 1); {
		case add.Sum <= previous.Sum:
			return violation(steps, "two adds were told the sum %d, so one was lost", add.Sum)
		case c.Final != nil && add.Sum > *c.Final:
			return violation(steps, "an add was told the sum %d, but the counter ends at %d, so adds were lost",
				add.Sum, *c.Final)
		case add.Sum > counted+c.Unknown:
			return violation(steps,
				"it reached %d after %d acknowledged adds and %d of unknown outcome, so an add counted twice",
				add.Sum, counted, c.Unknown)
		}
		previous = add
	}
	if c.Final != nil && *c.Final > int64(len(c.Adds))+c.Unknown {
		return violation([]Step{previous.step(true)},
			"it ends at %d after %d acknowledged adds and %d of unknown outcome, so an add counted twice",
			*c.Final, len(c.Adds), c.Unknown)
	}
	return nil
}
