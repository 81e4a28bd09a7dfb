package server

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestRetentionKeepsAllThatItPromises(t *testing.T) {
	byAge, began := retention{age: 10 * time.Minute}, time.Now()
	for minute := range int64(30) {
		oldest := byAge.oldestKept(began.Add(time.Duration(minute)*time.Minute), 100+minute)
		if minute < 10 {
			require.Zero(t, oldest)
		} else {
			require.Equal(t, 100+minute-10, oldest)
		}
	}
	require.Len(t, byAge.samples, 10)

	byCount := retention{revisions: 100}
	require.Zero(t, byCount.oldestKept(began, 60))
	require.EqualValues(t, 60, byCount.oldestKept(began, 160))
}

func TestEachLeaderCompactsByAge(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3, func(config *Config) { config.HistoryAge = 200 * time.Millisecond })
		for range 2 {
			leader := c.leader()
			c.do(leader, add("counter"))
			latest := c.members[leader].machine.History().Revision
			require.Eventually(t, func() bool { return c.members[leader].machine.History().Compacted == latest },
				time.Minute, 10*time.Millisecond)
			c.stop(leader)
		}
	})
}
