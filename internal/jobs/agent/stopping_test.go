package agent

import (
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/tools/testbed/torchclient"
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
	assert.Contains(t, string(log), "rank 0 was killed after a grace period of 500ms, so a save may be incomplete; "+
		"limits.stop_grace")
}

func TestStoreStaysOpenWhileAStoppedJobsLastRankSaves(t *testing.T) {
	t.Parallel()
	l := startLab(t, 2)
	spec := script("saving", 2, 2, `[ $RANK = 0 ] || trap 'echo >told; until [ -e saved ]; do sleep 0.05; done; exit' TERM
		echo $MASTER_ADDR $MASTER_PORT >store; echo $$ >pid; while :; do sleep 600 & wait; done`)
	spec.Distribution = &pb.Distribution{Type: pb.Distribution_TYPE_PYTORCH, ProcessCountPerInstance: 1}
	spec.StopGraceMs = new(testTimeout.Milliseconds())
	job := l.start(spec)
	slow := l.workspace(job, 1).Code()
	quick := l.pid(filepath.Join(l.workspace(job, 0).Code(), "pid"))
	host, port, _ := strings.Cut(l.line(filepath.Join(slow, "store")), " ")

	_, err := l.store.StopJob(l.ctx, "saving")
	require.NoError(t, err)
	l.line(filepath.Join(slow, "told"))
	l.awaitDeath(quick)
	require.Eventually(t, func() bool {
		log, _ := os.ReadFile(l.workspace(job, 0).NodeLog())
		return strings.Contains(string(log), "serving the store until")
	}, testTimeout, 10*time.Millisecond)
	store, err := torchclient.Dial(l.ctx, net.JoinHostPort(host, port))
	require.NoError(t, err)
	defer store.Close()
	_, err = store.Add("counter", 1)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(slow, "saved"), nil, 0o600))
	l.wait(job, pb.JobState_JOB_STATE_CANCELLED)
}
