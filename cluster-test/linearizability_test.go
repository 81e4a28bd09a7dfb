package clustertest

import (
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/chaos"
	"github.com/muster/muster/internal/tools/chaos/check"
	"github.com/muster/muster/internal/tools/chaos/fault"
	"github.com/muster/muster/internal/tools/chaos/report"
	"github.com/muster/muster/internal/tools/chaos/schedule"
)

// faultLength outlasts an election, so that both sides of a cut have time to act.
const faultLength = 1500 * time.Millisecond

func TestLinearizableThroughFailover(t *testing.T) {
	t.Parallel()
	steps, err := schedule.Parse([]byte("[{fault: kill-leader, after: 2s}, {fault: isolate-leader-silently, after: 2s}]"), false)
	require.NoError(t, err)
	passChaos(t, chaos.Config{Members: 3, Seed: 1, Schedule: steps})
}

// A member gives its callers up after 7 s, and etcd's Go client then decides whether to send their writes again.
func TestLinearizableThroughOutagesLongerThanACallIsHeld(t *testing.T) {
	t.Parallel()
	needs.Long(t)
	steps, err := schedule.Parse([]byte("[{fault: pause-followers, for: 9s}, {fault: cut-to-leader-silently, for: 9s}]"), false)
	require.NoError(t, err)
	passChaos(t, chaos.Config{Members: 3, Seed: 1, Schedule: steps})
}

func TestLinearizableUnderEveryFault(t *testing.T) {
	t.Parallel()
	needs.Long(t)
	for name, config := range map[string]chaos.Config{
		"three members": {Members: 3, Seed: 2},
		"three members on Bolt with constant snapshots": {Members: 3, Seed: 4, LogStore: "bolt", SnapshotCount: 30},
		"five members with frequent snapshots":          {Members: 5, Seed: 3, SnapshotCount: 200},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			faults := fault.All()
			for _, i := range rand.New(rand.NewPCG(config.Seed, 0)).Perm(len(faults)) {
				config.Schedule = append(config.Schedule, schedule.Step{Fault: faults[i], After: 100 * time.Millisecond, For: faultLength})
			}
			result := passChaos(t, config)
			assert.Positive(t, result.Snapshots)
			assert.Positive(t, result.Installs)
		})
	}
}

// passChaos requires that muster keeps every promise in a run. If it does not,
// the report, the logs and the data outlive the test.
func passChaos(t *testing.T, config chaos.Config) *chaos.Result {
	t.Helper()
	dir, err := os.MkdirTemp("", "muster-chaos-")
	require.NoError(t, err)
	config.Binary, config.Dir, config.Patience = binary(t), dir, patience
	result, err := chaos.Run(t.Context(), config)
	require.NoError(t, err)
	t.Log(result.Summary())
	if result.Verdict() == check.Pass {
		require.NoError(t, os.RemoveAll(dir))
		return result
	}
	for _, finding := range result.Findings {
		t.Log(finding)
	}
	page, err := os.Create(filepath.Join(dir, "report.html"))
	require.NoError(t, err)
	require.NoError(t, errors.Join(report.Write(page, result, "go test -run "+t.Name()), page.Close()))
	require.Failf(t, "the run did not pass", "%s: %s; see %s", result.Subject(), result.Verdict(), page.Name())
	return nil
}
