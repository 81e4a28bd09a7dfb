package clustertest

import (
	"errors"
	"fmt"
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

// Each fault of muster chaos is done once, to one of three clusters. Package simulation has the many combinations.
func TestLinearizableUnderEveryFault(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	configs := []chaos.Config{
		{Members: 3, Seed: 2, LogStore: "wal"},
		{Members: 3, Seed: 4, LogStore: "bolt", SnapshotCount: 30},
		{Members: 5, Seed: 3, LogStore: "wal"},
	}
	for i, f := range fault.All() {
		for n := range configs {
			// That one makes sure that each cluster sends a snapshot.
			if i%len(configs) == n || f.Name == "crash-after-install" {
				step := schedule.Step{Fault: f, After: 100 * time.Millisecond, For: faultLength}
				configs[n].Schedule = append(configs[n].Schedule, step)
			}
		}
	}
	for _, config := range configs {
		t.Run(fmt.Sprintf("%d members on %s", config.Members, config.LogStore), func(t *testing.T) {
			t.Parallel()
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
	config.Binary, config.Dir, config.RecoveryTimeout = binary(t), dir, testTimeout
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
