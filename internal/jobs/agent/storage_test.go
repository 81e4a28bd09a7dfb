package agent

import (
	"context"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/storage"
	pb "github.com/muster/muster/proto/muster/v1"
)

// savesOnSignal returns a job that writes its checkpoint only when it is told to stop.
func savesOnSignal(id, host string) *pb.JobSpec {
	spec := script(id, 1, 2, `trap 'echo saved $MUSTER_ATTEMPT >$MUSTER_MODELS_DIR/last.pt; exit' TERM
		echo ready; while :; do sleep 0.05; done`)
	spec.CheckpointStorage = &pb.CheckpointStorage{Type: "shared_fs", HostPath: host,
		SyncPeriodMs: time.Hour.Milliseconds()}
	return spec
}

func (l *lab) startReady(spec *pb.JobSpec) *pb.Job {
	job := l.start(spec)
	l.line(l.workspace(job, 0).Log(0))
	return job
}

func (l *lab) storedCheckpoint(job *pb.Job) string {
	layout := storage.Layout{Job: job}
	layout.Cluster, _, _ = l.store.Identity()
	return filepath.Join(job.GetSpec().GetCheckpointStorage().GetHostPath(), layout.Node(job.GetTasks()[0].GetNode()),
		"ranks/0/models/last.pt")
}

func (l *lab) awaitNote(job *pb.Job, prefix string) (note string) {
	l.t.Helper()
	require.Eventually(l.t, func() bool {
		now, _ := l.store.Job(l.ctx, job.GetSpec().GetId())
		for _, task := range now.GetTasks() {
			note = task.GetStatus().GetStorageNote()
		}
		return strings.HasPrefix(note, prefix)
	}, testTimeout, 5*time.Millisecond, prefix)
	return note
}

func TestAnEvictedOrStoppedJobIsSavedAndAnOutageHoldsNoGPUs(t *testing.T) {
	t.Parallel()
	l, host := startLab(t, 1), filepath.Join(t.TempDir(), "mount")
	spot := savesOnSignal("spot", host)
	spot.Tier = pb.Tier_TIER_SPOT
	evicted := l.startReady(spot)
	urgent := l.startReady(savesOnSignal("urgent", host))
	assert.Contains(t, l.awaitNote(evicted, "storage is failing"), "no such file")
	require.NoError(t, os.Mkdir(host, 0o700))
	l.awaitNote(evicted, pb.StorageSaved)
	assert.Equal(t, "saved 1", l.line(l.storedCheckpoint(evicted)))

	for _, job := range []*pb.Job{evicted, urgent} {
		_, err := l.store.StopJob(l.ctx, job.GetSpec().GetId())
		require.NoError(t, err)
	}
	l.awaitNote(urgent, pb.StorageSaved)
	assert.Equal(t, "saved 1", l.line(l.storedCheckpoint(urgent)))
}

func TestTheNextAttemptTakesOverALastCopy(t *testing.T) {
	t.Parallel()
	l, host := startLab(t, 1), filepath.Join(t.TempDir(), "mount")
	spec := savesOnSignal("again", host)
	spec.MaxRestarts = new(uint32(1))
	spec.Command = `cd $MUSTER_MODELS_DIR; echo $MUSTER_ATTEMPT | tee last.pt >>../logs/$MUSTER_ATTEMPT
		mkfifo pipe; [ $MUSTER_ATTEMPT = 2 ]`
	job, err := l.store.SubmitJob(l.ctx, spec)
	require.NoError(t, err)
	l.await("again", func(job *pb.Job) bool { return job.GetStatus().GetSaving() })
	assert.Contains(t, l.why("again"), "it will be succeeded once n0 has made the last copy to storage")
	require.NoError(t, os.Mkdir(host, 0o700))
	job = l.wait(job, pb.JobState_JOB_STATE_SUCCEEDED)
	assert.Contains(t, l.awaitNote(job, pb.StorageSaved),
		`leaving out 1, such as "ranks/0/models/pipe": it is no regular file`)
	assert.Equal(t, "2", l.line(l.storedCheckpoint(job)))
	assert.Equal(t, "1", l.line(filepath.Join(l.storedCheckpoint(job), "../../logs/1")))
}

func TestTheLastCopyIsBounded(t *testing.T) {
	was := lastSyncLimit
	t.Cleanup(func() { lastSyncLimit = was })
	lastSyncLimit = 50 * time.Millisecond
	l := startLab(t, 1)
	spec := savesOnSignal("short", filepath.Join(t.TempDir(), "mount"))
	spec.Command = "true"
	job := l.wait(l.start(spec), pb.JobState_JOB_STATE_SUCCEEDED)
	l.awaitNote(job, "not all saved to storage: gave up after 50ms")
	assert.True(t, job.GetTasks()[0].Unsaved())
}

func TestALeavingAgentSavesWhatItCanAndItDownloads(t *testing.T) {
	was := leavingSyncLimit
	t.Cleanup(func() { leavingSyncLimit = was })
	leavingSyncLimit = 3 * time.Second
	l := startLab(t, 0)
	cfg, registered, ended := l.config("n0"), make(chan struct{}), make(chan error, 1)
	cfg.Registered, l.workDirs["n0"] = func() { close(registered) }, cfg.WorkDir
	ctx, leave := context.WithCancel(l.ctx)
	defer leave()
	go func() { ended <- Run(ctx, cfg) }()
	<-registered
	for id, host := range map[string]string{"kept": t.TempDir(), "cut-off": filepath.Join(t.TempDir(), "mount")} {
		spec := savesOnSignal(id, host)
		spec.Resources.GpusPerInstance = 1
		l.startReady(spec)
	}
	leave()
	require.NoError(t, <-ended)

	var notes []string
	dir, opts := t.TempDir(), client.DownloadOptions{Note: func(note string) { notes = append(notes, note) }}
	_, err := l.store.DownloadJob(l.ctx, "kept", dir, opts)
	require.NoError(t, err)
	assert.Equal(t, "saved 1", l.line(filepath.Join(dir, "rank-0/models/last.pt")))
	assert.Regexp(t, "node n0 from /[^;]*$", strings.Join(notes, "\n"))
	_, err = l.store.DownloadJob(l.ctx, "cut-off", dir, opts)
	assert.ErrorIs(t, err, client.ErrNodeAway)
	assert.ErrorContains(t, err, "host_path")
}

func TestAJobWithNoCheckpointDoesNotWaitForStorageThatNeverWorked(t *testing.T) {
	t.Parallel()
	l := startLab(t, 1)
	job := l.start(stored(script("short", 1, 0, "echo hello"), filepath.Join(t.TempDir(), "mount")))
	job = l.wait(job, pb.JobState_JOB_STATE_SUCCEEDED)
	assert.Regexp(t, "^not all saved to storage: .*never worked.*host_path",
		job.GetTasks()[0].GetStatus().GetStorageNote())
	assert.True(t, job.GetTasks()[0].Unsaved())
}
