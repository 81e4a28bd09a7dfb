package check

import (
	"fmt"
	"time"
)

// The bounds on a lease. docs/testing.md gives the argument for each.
const (
	// clockSlack covers cluster time's rounding to milliseconds.
	clockSlack = 10 * time.Millisecond
	// MaxServedStep is the most that cluster time is sure to advance between two writes.
	MaxServedStep = 250 * time.Millisecond
	// expirySlack is how long past its TTL a lease may live, counted while the cluster is serving: 3 s of grace period
	// after an outage, and 2 s for the cluster time that elections lose.
	expirySlack = 5 * time.Second

	minRenewals = 3
)

// Lease is the life of one lease, as its holder saw it.
type Lease struct {
	Client string
	ID     int64
	TTL    time.Duration
	// Renewals are the acknowledged ones, in order. The first is the grant.
	Renewals []Span
	// Kept is set if the holder kept renewing until the run or the lease ended.
	Kept bool
	// Stalled is set if the machine did not schedule the holder for a while after its last renewal.
	Stalled bool
	// Untouched is set if no renewal was ever sent, so none can arrive late.
	Untouched bool
	// Sightings are the writes that found the lease still alive, in order.
	Sightings []Span
	// Gone is the call that found the lease ended, if one did.
	Gone *Span
}

// steps shows the last renewal, and the call that contradicts it.
func (l Lease) steps(offender Span, found string) []Step {
	return []Step{
		l.lastRenewal().describe(l.Client, false, "grant or renew lease %d → ok", l.ID),
		offender.describe(l.Client, true, "lease %d is %s", l.ID, found),
	}
}

func (l Lease) lastRenewal() Span { return l.Renewals[len(l.Renewals)-1] }

// LeasesLast requires that no lease ended sooner than its TTL after an
// acknowledged renewal was sent, nor at all while its holder kept renewing.
func LeasesLast(leases []Lease) error {
	var undecided error
	renewals := 0
	for _, l := range leases {
		if l.Kept {
			renewals += len(l.Renewals) - 1
		}
		if l.Gone == nil {
			continue
		}
		steps := l.steps(*l.Gone, "gone")
		switch lasted := l.Gone.Returned - l.lastRenewal().Called; {
		case lasted < l.TTL-clockSlack:
			return violation(steps, "a lease of %v was gone %v after its last acknowledged renewal was sent",
				l.TTL, lasted.Round(time.Millisecond))
		case l.Kept && !l.Stalled:
			return violation(steps, "a lease of %v was lost while its holder kept renewing it", l.TTL)
		case l.Kept:
			undecided = fmt.Errorf("%w: a lease was lost, but this machine had stalled its holder", ErrInconclusive)
		}
	}
	if undecided == nil && renewals < minRenewals {
		return tooFew("renewals of kept leases were acknowledged", renewals, minRenewals)
	}
	return undecided
}

// LeasesEnd requires that a lease that was never renewed ended within its TTL plus expirySlack, counting only the time
// during which its holder was being served. A lease that was renewed and then dropped gets twice that, since a fault
// may delay a duplicate renewal until the lease has nearly expired.
func LeasesEnd(leases []Lease) error {
	ended := 0
	for _, l := range leases {
		limit, which := l.TTL+expirySlack, "nobody renewed"
		if !l.Untouched {
			limit, which = 2*limit, "its holder had dropped"
		}
		served, previous := time.Duration(0), l.lastRenewal()
		for _, sighting := range l.Sightings {
			if served > limit {
				return violation(l.steps(sighting, "still alive"),
					"a lease of %v that %s was alive after %v of service",
					l.TTL, which, served.Round(time.Millisecond))
			}
			served += min(sighting.Called-previous.Returned, MaxServedStep)
			previous = sighting
		}
		if l.Untouched && l.Gone != nil {
			ended++
		}
	}
	if ended == 0 {
		return tooFew("leases were seen to expire", 0, 1)
	}
	return nil
}
