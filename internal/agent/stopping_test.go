package agent

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func TestARankThatOutlastsItsGraceIsReportedAsKilled(t *testing.T) {
	t.Parallel()
	l := startLab(t, 1)
	spec := script("slow", 1, 1, deaf)
	spec.StopGraceMs = new(int64(500))
	job := l.start(spec)
	l.pid(filepath.Join(l.workspace(job, 0).Code(), "pid"))
	_, err := l.store.StopJob(l.ctx, "slow")
	require.NoError(t, err)
	l.wait(job, pb.JobState_JOB_STATE_CANCELLED)
	log, err := os.ReadFile(l.workspace(job, 0).NodeLog())
	require.NoError(t, err)
	assert.Contains(t, string(log), "rank 0 was killed after a grace period of 500ms, so a save may be incomplete; limits.stop_grace")
}
