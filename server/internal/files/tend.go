package files

import (
	"context"
	"maps"
	"time"

	"github.com/muster/muster/internal/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	tendPeriod = 2 * time.Second
	// repairPause follows a failure to get a copy.
	repairPause = 10 * time.Second
	scrubPeriod = 24 * time.Hour
	// settleTime is how long after an outage the submissions that it held up have to reach the log.
	settleTime = time.Minute
)

// Tend keeps this member's copies in step with the jobs until ctx ends: it
// fetches what they need, and removes the rest.
func (s *Service) Tend(ctx context.Context) {
	t := tender{Service: s, unsure: time.Now()}
	for wake.After(ctx, tendPeriod) {
		t.round(ctx)
	}
}

type tender struct {
	*Service
	// unsure is when the member last could not tell that it knew every job.
	unsure time.Time
	// failed has when each repair last failed.
	failed map[codeKey]time.Time
}

func (t *tender) round(ctx context.Context) {
	t.mu.Lock()
	maps.DeleteFunc(t.vouched, func(_ codeKey, at time.Time) bool { return time.Since(at) >= vouchTime })
	t.mu.Unlock()
	if t.store.Used() == 0 && len(t.cluster.NeededCode()) == 0 {
		return // a cluster without jobs stays silent
	}
	began := time.Now()
	bounded, cancel := context.WithTimeout(ctx, tendPeriod)
	defer cancel()
	if !t.cluster.CatchUp(bounded) {
		t.unsure = time.Now()
		return
	}
	var doubtful []*pb.JobCode
	seen := map[codeKey]bool{} // the jobs of a sweep share their code
	for _, code := range t.cluster.NeededCode() {
		if !seen[keyOf(code)] && time.Since(t.store.Want(code)) >= scrubPeriod {
			doubtful = append(doubtful, code)
		}
		seen[keyOf(code)] = true
	}
	if began.Sub(t.unsure) > settleTime {
		if err := t.store.Collect(began.Add(-keepTime)); err != nil {
			t.logger.Warn("cannot collect jobs' code", "cause", err)
		}
	}
	t.repair(ctx, doubtful)
}

func (t *tender) repair(ctx context.Context, doubtful []*pb.JobCode) {
	failed := map[codeKey]time.Time{}
	for _, code := range doubtful {
		last, again := t.failed[keyOf(code)]
		if time.Since(last) < repairPause {
			failed[keyOf(code)] = last
		} else if err := t.obtain(ctx, code, 0, scrubPeriod); err != nil && ctx.Err() == nil {
			if failed[keyOf(code)] = time.Now(); !again {
				t.logger.Warn("this member lacks a job's code, and will keep trying", "cause", err)
			}
		}
	}
	t.failed = failed
}
