package agent

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestANodeWithNoRoomForAJobsFilesPassesTheJobOn(t *testing.T) {
	needs.Root(t)
	disk := t.TempDir()
	require.NoError(t, syscall.Mount("small", disk, "tmpfs", 0, "size=8m")) // room for the agent's probe
	t.Cleanup(func() { assert.NoError(t, syscall.Unmount(disk, syscall.MNT_DETACH)) })
	l := startLab(t, 1)
	job := l.startReady(stored(script("large", 1, 2, `cd $MUSTER_MODELS_DIR; [ -s last.pt ] && exit
		head -c 11M /dev/zero >last.pt; echo ready; sleep 600`), t.TempDir()))
	small := l.config("n1")
	small.WorkDir = disk
	l.startLeaver(small)
	roomy := l.config("n2")
	roomy.GPUs = append(roomy.GPUs, "GPU-c") // a worse fit
	l.startLeaver(roomy)

	l.evict("n0")
	job = l.wait(job, pb.JobState_JOB_STATE_SUCCEEDED)
	assert.Contains(t, job.GetHistory()[1].GetReason(), "node n1 is faulty")
	assert.Zero(t, job.GetStatus().GetRestarts())
}
