package workload

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/driver"
)

// The promises that a history is checked against.
const (
	Linearizable = "calls are linearizable"
	AddsCount    = "every add counts once"
	WatchesWhole = "watches are ordered and gapless"
	LeasesLast   = "no lease ends while renewed"
	LeasesEnd    = "no lease overstays"
	BarriersHold = "no barrier opens early"
	RanksUnique  = "no rank has two holders"
	WaitsWake    = "no wake-up is lost"
)

// minOfEachKind is how often each operation must succeed, over each protocol, for a pass.
const minOfEachKind = 3

// Judge runs every check that applies to the run's clients. The search for a linearization takes at most limit.
func (r *Run) Judge(h *check.History, limit time.Duration) []check.Finding {
	var adds, answered, renewals, expiries int
	for _, counter := range h.Counters {
		adds += len(counter.Adds)
	}
	counted := check.Judge(AddsCount, check.Counters(h.Counters), count(adds, "adds"))
	if r.config.Light {
		return []check.Finding{counted}
	}

	for _, o := range h.Operations {
		if o.Outcome() == check.Answered {
			answered++
		}
	}
	for _, lease := range h.Leases {
		renewals += len(lease.Renewals) - 1
		if lease.Untouched && lease.Gone != nil {
			expiries++
		}
	}
	findings := []check.Finding{
		worse(
			check.Judge(Linearizable, check.Linearizable(h.Operations, limit), count(answered, "calls")),
			check.Judge(Linearizable, cmp.Or(check.RevisionsAdvance(h.Operations), r.enoughOfEachKind(h)), ""),
		),
		counted,
		check.Judge(WatchesWhole, check.Watches(h),
			count(len(h.Watches), "watches of ")+count(int(h.After.Revision-h.Before.Revision), "revisions")),
		check.Judge(LeasesLast, check.LeasesLast(h.Leases), count(renewals, "renewals")),
		check.Judge(LeasesEnd, check.LeasesEnd(h.Leases), count(expiries, "expiries")),
	}
	if len(r.roaming(driver.Native)) == 0 {
		return findings
	}
	return append(findings,
		check.Judge(BarriersHold, check.Barriers(h.Barriers), count(len(h.Barriers), "barriers")),
		check.Judge(RanksUnique, check.Rounds(h.Seats), count(len(h.Seats), "places in rounds")),
		check.Judge(WaitsWake, check.Waits(h.Waits), count(len(h.Waits), "waits")),
	)
}

func (r *Run) enoughOfEachKind(h *check.History) error {
	var kinds []string
	for _, client := range r.config.Clients {
		for _, op := range operationsOf(client.Protocol) {
			kinds = append(kinds, op.fullName(client.Protocol))
		}
	}
	return check.Enough(h.Operations, kinds, minOfEachKind)
}

// HasEnough reports whether the run has done enough work for every check to be conclusive.
func (r *Run) HasEnough() bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	h := &r.history
	lack := check.EnoughAdds(h.Counters)
	if !r.config.Light {
		lack = errors.Join(lack, r.enoughOfEachKind(h), check.LeasesEnd(h.Leases))
		if len(r.roaming(driver.Native)) > 0 {
			lack = errors.Join(lack, check.Barriers(h.Barriers), check.Rounds(h.Seats), check.Waits(h.Waits))
		}
	}
	return !errors.Is(lack, check.ErrInconclusive)
}

func worse(a, b check.Finding) check.Finding {
	if b.Verdict > a.Verdict {
		return b
	}
	return a
}

func count(n int, things string) string { return fmt.Sprint(humanize.Comma(int64(n)), " ", things) }
