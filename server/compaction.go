package server

import (
	"context"
	"time"

	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// revisionCheckInterval is etcd's. A shorter one would break more paged reads.
const revisionCheckInterval = 5 * time.Minute

// retention turns HistoryAge and HistoryRevisions into a revision to compact to.
type retention struct {
	age       time.Duration
	revisions int64
	// samples has, oldest first, the revisions seen within the age.
	samples []revisionSample
}

type revisionSample struct {
	at       time.Time
	revision int64
}

func (r *retention) interval() time.Duration {
	if r.age <= 0 {
		return revisionCheckInterval
	}
	return min(max(r.age/10, 100*time.Millisecond), revisionCheckInterval)
}

// oldestKept is told the revision once in each interval. It returns zero if it has nothing to add.
func (r *retention) oldestKept(now time.Time, revision int64) (oldest int64) {
	if r.revisions > 0 {
		oldest = max(revision-r.revisions, 0)
	}
	if r.age > 0 {
		r.samples = append(r.samples, revisionSample{now, revision})
		for ; now.Sub(r.samples[0].at) >= r.age; r.samples = r.samples[1:] {
			oldest = max(oldest, r.samples[0].revision)
		}
	}
	return oldest
}

// compactOnSchedule samples on every member, so that a new leader carries on.
func (s *Server) compactOnSchedule(ctx context.Context) {
	r := retention{age: s.config.HistoryAge, revisions: s.config.HistoryRevisions}
	for (r.age > 0 || r.revisions > 0) && wake.After(ctx, r.interval()) {
		history := s.machine.History()
		oldest := r.oldestKept(time.Now(), history.Revision)
		if oldest <= max(history.Compacted, 1) || !s.node.Leadership().Local {
			continue
		}
		// After a failure the next interval tries again.
		compact := &pb.Request{Body: &pb.Request_Compact{Compact: &pb.Compact{Revision: oldest}}}
		_, err := s.Do(auth.AsMember(ctx), compact)
		s.config.Logger.Debug("scheduled compaction", "revision", oldest, "error", err)
	}
}
