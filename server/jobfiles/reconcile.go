package jobfiles

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	reconcilePeriod = 2 * time.Second
	// repairPause is the delay before retrying a failed fetch.
	repairPause = 10 * time.Second
	scrubPeriod = 24 * time.Hour
	// For settleTime after an outage nothing is collected, so that the submissions that it delayed can reach the log.
	settleTime = time.Minute
	// holdAllTimeout is short, because other membership changes wait meanwhile.
	holdAllTimeout = time.Second
)

// KeepReconciled matches this member's copies to the jobs until ctx ends: it fetches the code that they need, and
// removes the rest.
func (s *Service) KeepReconciled(ctx context.Context) {
	t := reconciler{Service: s, lastBehind: time.Now()}
	for wake.After(ctx, reconcilePeriod) {
		t.round(ctx)
	}
}

type reconciler struct {
	*Service
	// lastBehind is when the member last failed to confirm that it knew every job.
	lastBehind time.Time
	// failed has when each repair last failed.
	failed map[codeKey]time.Time
}

func (t *reconciler) round(ctx context.Context) {
	t.mu.Lock()
	maps.DeleteFunc(t.replicatedAt, func(_ codeKey, at time.Time) bool { return time.Since(at) >= replicatedTTL })
	t.mu.Unlock()
	if t.store.Used() == 0 && len(t.cluster.NeededCode()) == 0 {
		return // a cluster without jobs sends no messages
	}
	began := time.Now()
	bounded, cancel := context.WithTimeout(ctx, reconcilePeriod)
	defer cancel()
	if !t.cluster.CatchUp(bounded) {
		t.lastBehind = time.Now()
		return
	}
	unverified := t.wantNeeded()
	if began.Sub(t.lastBehind) > settleTime {
		if err := t.store.Collect(began.Add(-keepTime)); err != nil {
			t.logger.Warn("cannot collect jobs' code", "cause", err)
		}
	}
	t.repair(ctx, unverified)
}

// wantNeeded protects the jobs' code from collection, and returns the archives that are missing or due for
// verification.
func (s *Service) wantNeeded() (unverified []*pb.JobCode) {
	seen := map[codeKey]bool{} // the jobs of a sweep share their code
	for _, code := range s.neededCode() {
		if !seen[keyOf(code)] && time.Since(s.store.Want(code)) >= scrubPeriod {
			unverified = append(unverified, code)
		}
		seen[keyOf(code)] = true
	}
	return unverified
}

func (t *reconciler) repair(ctx context.Context, unverified []*pb.JobCode) {
	failed, lost := map[codeKey]time.Time{}, map[codeKey]bool{}
	for _, code := range unverified {
		last, again := t.failed[keyOf(code)]
		if time.Since(last) < repairPause {
			failed[keyOf(code)] = last
			lost[keyOf(code)] = t.isLost(code)
		} else if err := t.obtain(ctx, code, 0, scrubPeriod); err != nil && ctx.Err() == nil {
			// If the code was lost before, it still is, even if a member that had no copy is now unreachable.
			lost[keyOf(code)] = noMemberHas(err) || t.isLost(code)
			if failed[keyOf(code)] = time.Now(); !again {
				t.logger.Warn("this member lacks a job's code, and will keep trying", "cause", err)
			}
		}
	}
	t.failed = failed
	t.mu.Lock()
	defer t.mu.Unlock()
	t.lost = lost
}

func noMemberHas(err error) bool { return backend.HasCode(err, pb.Code_CODE_NOT_FOUND) }

func (s *Service) isLost(code *pb.JobCode) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lost[keyOf(code)]
}

// HoldsAll fails unless a member has the code of every job that has not ended, or fetches it within a second. It
// ignores code that no member has.
func (s *Service) HoldsAll(ctx context.Context, member uint64) error {
	if len(s.cluster.NeededCode()) == 0 {
		return nil
	}
	if self, _ := s.cluster.Members(); member == self.ID {
		return s.holdAll(ctx)
	}
	holdAll := &peerpb.FilesCall{Call: &peerpb.FilesCall_HoldAll{HoldAll: true}}
	_, err := s.call(ctx, member, holdAll, holdAllTimeout+pingTimeout)
	return err
}

func (s *Service) holdAll(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, holdAllTimeout, errCopying)
	defer cancel()
	if !s.cluster.CatchUp(ctx) {
		return errors.New("it cannot tell which jobs there are")
	}
	for _, code := range slices.DeleteFunc(s.wantNeeded(), s.isLost) {
		if err := s.obtain(ctx, code, 0, scrubPeriod); err != nil && !noMemberHas(err) {
			return err
		}
	}
	return nil
}

var errCopying = errors.New("it is still copying")
