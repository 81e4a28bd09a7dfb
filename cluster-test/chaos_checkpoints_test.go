package clustertest

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	"github.com/muster/muster/internal/tools/chaos"
)

const oneFault = "[{fault: kill-leader, after: 3s}]"

func TestChaosLosesNoSavedCheckpoint(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	ended := run(t, newChaosRun(t).command(oneFault, "--checkpoints", "--recovery-timeout=3m"))
	assert.Zero(t, ended.status)
	assert.Regexp(t, `pass +`+chaos.CheckpointsKept, ended.stdout)
	t.Log(ended.stdout)
}

// The planted bug is a storage that acknowledges a checkpoint, and later has an older one.
func TestChaosCatchesACheckpointThatGoesBackwards(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	c := newChaosRun(t)
	running := start(t, c.command(oneFault, "--checkpoints", "--json"))
	old := filepath.Join(c.dir, "old")
	eventually(t, "the run has ended", func() bool {
		stored, err := filepath.Glob(filepath.Join(c.dir, "muster-chaos-*/storage/*/outputs/*/*/*/*/*/*/ranks/0/models/last.pt"))
		require.NoError(t, err)
		for _, path := range stored {
			// The first few are left alone, so that there is something to go back from.
			if text, _ := os.ReadFile(path); len(text) > len("9-9") || string(text) > "4-4" {
				require.NoError(t, os.WriteFile(old, []byte("1-1"), 0o600))
				_ = os.Rename(old, path) // the run may be ending
			}
		}
		return running.Exited()
	})
	assert.Equal(t, "fail", verdicts(t, running.Stdout())[chaos.CheckpointsKept])
	assert.Contains(t, running.Stdout(), "1-1")
}
