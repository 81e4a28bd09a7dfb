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
	l.startStoppableAgent(small)
	roomy := l.config("n2")
	roomy.Labels = map[string]string{"busy": "true"}
	l.startStoppableAgent(roomy)
	hog := script("hog", 1, 2, "sleep 600")
	hog.Resources.NodeLabels = roomy.Labels
	l.start(hog)

	l.evict("n0")
	l.await("large", func(job *pb.Job) bool { return job.GetStatus().GetRequeues() == 1 })
	reason := func() string {
		nodes, err := l.store.Nodes(l.ctx)
		assert.NoError(t, err)
		return nodes[1].GetNode().GetDrainReason()
	}
	assert.Contains(t, reason(), "no room for a job's files; to free space, save what you need from the folders of "+
		"ended jobs in "+disk)
	assert.Never(t, func() bool { return reason() == "" }, 2*probePeriod, probePeriod/10, "it takes the job again")
	_, err := l.store.KillJob(l.ctx, "hog")
	require.NoError(t, err)
	job = l.wait(job, pb.JobState_JOB_STATE_SUCCEEDED)
	assert.EqualValues(t, 1, job.GetStatus().GetRequeues())
	assert.Eventually(t, func() bool {
		return reason() == ""
	}, testTimeout, probePeriod/10, "the job no longer needs the room")
	assert.Contains(t, job.GetHistory()[1].GetReason(), "node n1 is faulty")
	assert.Zero(t, job.GetStatus().GetRestarts())
}
