package server

import (
	"time"

	"github.com/muster/muster/fsm"
	logpb "github.com/muster/muster/proto/muster/log/v1"
)

const (
	// maxStepMillis is how far a stamp may run ahead of the applied time. The
	// rest is dropped: renewals could not have been applied in it either.
	maxStepMillis = 250
	// outageMillis of dropped time count as an outage.
	outageMillis = 500
)

// clusterClock is a leader's source of cluster time. It never runs faster than
// the real one, and stands still while entries are not being applied.
type clusterClock struct {
	term uint64
	// Cluster time was baseMillis at baseAt.
	baseMillis int64
	baseAt     time.Time
}

func (c *clusterClock) stamp(now time.Time, applied fsm.Position) *logpb.Stamp {
	elapsed := now.Sub(c.baseAt).Milliseconds()
	stamp := &logpb.Stamp{Term: c.term, TimeMs: c.baseMillis + elapsed, UnixMs: now.UnixMilli()}
	if limit := applied.TimeMillis + maxStepMillis; stamp.GetTimeMs() > limit {
		// Without deadlines there are no ticks, and a long gap is only idleness.
		stamp.AfterOutage = applied.HasDeadlines && stamp.GetTimeMs()-limit >= outageMillis
		stamp.TimeMs, c.baseMillis, c.baseAt = limit, limit, now
	}
	return stamp
}
