package agent

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/outputs"
)

func TestAFileWrittenWellBeforeItsAgentDiedIsDoubtedLess(t *testing.T) {
	t.Parallel()
	l := startLab(t, 1)
	w := l.workspace(l.startReady(stored(script("train", 1, 0, "echo ready; sleep 600"), t.TempDir())), 0)
	mark, saved := filepath.Join(string(w), aliveName), outputs.Change{Modified: time.Now().Add(-time.Minute)}
	require.Eventually(t, func() bool {
		return os.Chtimes(mark, time.Time{}, saved.Modified) == nil
	}, testTimeout, 5*time.Millisecond)
	require.Eventually(t, func() bool {
		return doubtAfterDeath(w)(saved) == outputs.SomeDoubt
	}, testTimeout, 5*time.Millisecond, "the agent keeps the mark fresh")
	assert.Equal(t, outputs.StrongDoubt, doubtAfterDeath(w)(outputs.Change{Modified: time.Now()}))

	require.NoError(t, os.Remove(mark))
	assert.Equal(t, outputs.StrongDoubt, doubtAfterDeath(w)(saved), "the time of death is unknown")
}
