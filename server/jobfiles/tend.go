package jobfiles

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	tendPeriod = 2 * time.Second
	// repairPause follows a failure to get a copy.
	repairPause = 10 * time.Second
	scrubPeriod = 24 * time.Hour
	// settleTime is how long after an outage the submissions that it held up have to reach the log.
	settleTime = time.Minute
	// holdAllPatience is short, since other changes of members wait meanwhile.
	holdAllPatience = time.Second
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
	doubtful := t.wantNeeded()
	if began.Sub(t.unsure) > settleTime {
		if err := t.store.Collect(began.Add(-keepTime)); err != nil {
			t.logger.Warn("cannot collect jobs' code", "cause", err)
		}
	}
	t.repair(ctx, doubtful)
}

// wantNeeded puts off the collection of the jobs' code, and returns what is missing or due to be verified.
func (s *Service) wantNeeded() (doubtful []*pb.JobCode) {
	seen := map[codeKey]bool{} // the jobs of a sweep share their code
	for _, code := range s.neededCode() {
		if !seen[keyOf(code)] && time.Since(s.store.Want(code)) >= scrubPeriod {
			doubtful = append(doubtful, code)
		}
		seen[keyOf(code)] = true
	}
	return doubtful
}

func (t *tender) repair(ctx context.Context, doubtful []*pb.JobCode) {
	failed, lost := map[codeKey]time.Time{}, map[codeKey]bool{}
	for _, code := range doubtful {
		last, again := t.failed[keyOf(code)]
		if time.Since(last) < repairPause {
			failed[keyOf(code)], lost[keyOf(code)] = last, t.isLost(code)
		} else if err := t.obtain(ctx, code, 0, scrubPeriod); err != nil && ctx.Err() == nil {
			// A member that has gone down since it had no copy has none now.
			lost[keyOf(code)] = nowhere(err) || t.isLost(code)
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

func nowhere(err error) bool { return pb.AsError(err).GetCode() == pb.Code_CODE_NOT_FOUND }

func (s *Service) isLost(code *pb.JobCode) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.lost[keyOf(code)]
}

// HoldsAll fails unless a member has the code of every job that has not ended, or
// gets it within a second. Code that no member has does not count.
func (s *Service) HoldsAll(ctx context.Context, member uint64) error {
	if len(s.cluster.NeededCode()) == 0 {
		return nil
	}
	if self, _ := s.cluster.Members(); member == self.ID {
		return s.holdAll(ctx)
	}
	_, err := s.call(ctx, Member{ID: member}, &peerpb.FilesCall{Call: &peerpb.FilesCall_HoldAll{HoldAll: true}}, holdAllPatience+pingPatience)
	return err
}

func (s *Service) holdAll(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, holdAllPatience, errCopying)
	defer cancel()
	if !s.cluster.CatchUp(ctx) {
		return errors.New("it cannot tell which jobs there are")
	}
	for _, code := range slices.DeleteFunc(s.wantNeeded(), s.isLost) {
		if err := s.obtain(ctx, code, 0, scrubPeriod); err != nil && !nowhere(err) {
			return err
		}
	}
	return nil
}

var errCopying = errors.New("it is still copying")
