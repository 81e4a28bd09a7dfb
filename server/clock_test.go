package server

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
)

func TestClusterTimeDropsWhatCouldNotBeApplied(t *testing.T) {
	start := time.Now()
	clock := clusterClock{term: 3, baseMillis: 1000, baseAt: start}
	for _, step := range []struct {
		why                     string
		elapsed, applied, stamp int64
		idle, outage            bool
	}{
		{why: "it follows real time", elapsed: 100, applied: 1000, stamp: 1100},
		{why: "also ahead of Apply", elapsed: 200, applied: 1000, stamp: 1200},
		{why: "ticks behind a stall do not add up", elapsed: 400, applied: 1000, stamp: 1250},
		{why: "a long stall is an outage", elapsed: 15_000, applied: 1250, stamp: 1500, outage: true},
		{why: "and is not made up later", elapsed: 15_100, applied: 1500, stamp: 1600},
		{why: "idleness is no outage", elapsed: 99_000, applied: 1600, stamp: 1850, idle: true},
	} {
		stamp := clock.stamp(start.Add(time.Duration(step.elapsed)*time.Millisecond),
			fsm.Position{TimeMillis: step.applied, HasDeadlines: !step.idle})
		require.Equal(t, []any{uint64(3), step.stamp, step.outage},
			[]any{stamp.GetTerm(), stamp.GetTimeMs(), stamp.GetAfterOutage()}, step.why)
	}
}
