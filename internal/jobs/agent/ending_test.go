package agent

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

// deaf notes its process id in "pid", and answers SIGTERM only by writing the file "told".
const deaf = `trap 'echo >told' TERM; echo $$ >pid; while :; do sleep 600 & wait; done`

func (l *lab) pid(path string) int {
	l.t.Helper()
	pid, err := strconv.Atoi(l.line(path))
	require.NoError(l.t, err)
	return pid
}

func (l *lab) awaitDeath(pid int) {
	l.t.Helper()
	require.Eventually(l.t, func() bool { return syscall.Kill(pid, 0) != nil }, testTimeout/2, 5*time.Millisecond)
}

func TestAStatusOverTheLimitStillFreesTheGPUs(t *testing.T) {
	t.Parallel()
	l := startLab(t, 1)
	spec := script("wordy", 1, 2, "sleep 600")
	spec.Services = map[string]*pb.JobService{"web": {Type: string(make([]byte, 20<<10)), Command: "sleep 600"}}
	job := l.wait(l.start(spec), pb.JobState_JOB_STATE_FAILED)
	assert.Contains(t, job.GetStatus().GetReason(), "over the limit")
	l.wait(l.start(script("next", 1, 2, "true")), pb.JobState_JOB_STATE_SUCCEEDED)
}

func TestAServiceThatWillNotDieShieldsNoRank(t *testing.T) {
	t.Parallel()
	l := startLab(t, 1)
	spec := script("stuck", 1, 2, deaf)
	spec.Services = map[string]*pb.JobService{"web": {Type: "custom", Command: "echo $PPID >guard; sleep 600"}}
	job := l.start(spec)
	code := l.workspace(job, 0).Code()
	rank, guard := l.pid(filepath.Join(code, "pid")), l.pid(filepath.Join(code, "guard"))
	func() {
		require.NoError(t, syscall.Kill(guard, syscall.SIGSTOP))
		defer func() { assert.NoError(t, syscall.Kill(guard, syscall.SIGCONT)) }()
		_, err := l.store.KillJob(l.ctx, "stuck")
		require.NoError(t, err)
		l.awaitDeath(rank)
		nodes, err := l.store.Nodes(l.ctx)
		require.NoError(t, err)
		assert.Zero(t, nodes[0].GetFreeGpus())
	}()
	l.wait(job, pb.JobState_JOB_STATE_CANCELLED)
}

func TestALeavingAgentStillHearsTheCluster(t *testing.T) {
	t.Parallel()
	l := startLab(t, 0)
	all := l.ctx
	var leave context.CancelFunc
	l.ctx, leave = context.WithCancel(all)
	defer leave()
	l.startAgent(l.config("n0"))
	l.ctx = all
	var folders []string
	var ranks []int
	for i := range 2 {
		spec := script(fmt.Sprint("job", i), 1, 1, deaf)
		spec.StopGraceMs = new(testTimeout.Milliseconds())
		folders = append(folders, l.workspace(l.start(spec), 0).Code())
		ranks = append(ranks, l.pid(filepath.Join(folders[i], "pid")))
	}
	leave()
	for _, folder := range folders {
		l.line(filepath.Join(folder, "told"))
	}

	_, err := l.store.KillJob(l.ctx, "job0")
	require.NoError(t, err)
	l.awaitDeath(ranks[0])
	require.NoError(t, syscall.Kill(ranks[1], 0))
	nodes, err := l.store.Nodes(l.ctx)
	require.NoError(t, err)
	require.NoError(t, l.store.Revoke(l.ctx, client.LeaseID(nodes[0].GetNode().GetLease())))
	l.awaitDeath(ranks[1])
}

func TestReadOnlyTemporaryFilesAreDeleted(t *testing.T) {
	t.Parallel()
	l := startLab(t, 1)
	job := l.start(script("cache", 1, 0, `mkdir -p $TMPDIR/a/b && chmod 500 $TMPDIR/a && echo $TMPDIR`))
	assert.NoDirExists(t, l.line(l.workspace(l.wait(job, pb.JobState_JOB_STATE_SUCCEEDED), 0).Log(0)))
}

func TestAnotherClustersWorkspaceIsNotReused(t *testing.T) {
	d, err := openWorkDir(t.TempDir())
	require.NoError(t, err)
	defer d.close()
	w := workspace.Of(d.path, "train", 1)
	attempt := func(submittedMs int64) (foundCode bool) {
		release, err := d.use(w, submittedMs)
		require.NoError(t, err)
		defer release()
		return os.IsExist(os.Mkdir(w.Code(), 0o700))
	}
	assert.Equal(t, []bool{false, true, false, true}, []bool{attempt(1), attempt(1), attempt(2), attempt(2)})
	require.NoError(t, os.Truncate(filepath.Join(string(w), stampName), 0))
	assert.True(t, attempt(2), "after a power cut")
}

func TestNoPatternPassesOnTheAgentsCredentials(t *testing.T) {
	environ := []string{"MUSTER_PASSWORD=a", "MUSTER_TOKEN=b", "MUSTER_CACERT=c", "NVIDIA_API_KEY=d",
		"NVIDIA_VISIBLE_DEVICES=all"}
	assert.Equal(t, environ[4:], Inheritable(environ, []string{"MUSTER_*"}))
	assert.Equal(t, environ[2:], Inheritable(environ, []string{"*", "MUSTER_CACERT"}))
}
