package agent

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (l *lab) await(id string, condition func(*pb.Job) bool) (job *pb.Job) {
	l.t.Helper()
	require.Eventually(l.t, func() bool {
		job, _ = l.store.Job(l.ctx, id)
		return condition(job)
	}, testTimeout, 5*time.Millisecond)
	return job
}

func (l *lab) awaitAttempt(id string, attempt uint32) *pb.Job {
	l.t.Helper()
	job := l.await(id, func(job *pb.Job) bool {
		s := job.GetStatus()
		return s.GetState().Final() || s.GetAttempt() == attempt && s.GetState() == pb.JobState_JOB_STATE_RUNNING
	})
	require.False(l.t, job.GetStatus().GetState().Final(), job.GetStatus().GetReason())
	return job
}

func (l *lab) why(id string) string {
	why, err := l.store.ExplainJob(l.ctx, id)
	require.NoError(l.t, err)
	return why.String()
}

func (l *lab) awaitContent(path, want string) {
	l.t.Helper()
	require.EventuallyWithT(l.t, func(t *assert.CollectT) {
		content, _ := os.ReadFile(path)
		assert.Equal(t, want, string(content))
	}, testTimeout, 5*time.Millisecond, path)
}

func (l *lab) evict(node string) {
	_, err := l.store.DrainNode(l.ctx, &pb.DrainNode{Name: node, Evict: true})
	require.NoError(l.t, err)
}

// startStoppableAgent starts an agent that leaves when the returned function is called.
func (l *lab) startStoppableAgent(cfg Config) (leave func()) {
	registered, ended := make(chan struct{}), make(chan error, 1)
	cfg.Registered, l.workDirs[cfg.Name] = sync.OnceFunc(func() { close(registered) }), cfg.WorkDir
	ctx, cancel := context.WithCancel(l.ctx)
	go func() { ended <- Run(ctx, cfg) }()
	<-registered
	leave = sync.OnceFunc(func() {
		cancel()
		assert.NoError(l.t, <-ended)
	})
	l.t.Cleanup(leave)
	return leave
}

func stored(spec *pb.JobSpec, host string) *pb.JobSpec {
	spec.CheckpointStorage = &pb.CheckpointStorage{Type: "shared_fs", HostPath: host, SyncPeriodMs: 100}
	return spec
}

// counts goes on from its checkpoint, saves when it is told to stop, and keeps only its latest numbered file.
const counts = `cd $MUSTER_MODELS_DIR; step=$(cat last.pt 2>/dev/null || echo $((NODE_RANK * 1000)))
out=${{outputs.o}}; found="$step $(ls | xargs) $(cat $out/rank) $(stat -c %a last.pt)"
save() { step=$((step + 1)); rm -f *.ckpt; echo >$step.ckpt; echo $step >last.pt; chmod 640 last.pt; }
trap 'save; exit 143' TERM
save; echo $NODE_RANK >$out/rank; echo $found >../logs/found-$MUSTER_ATTEMPT; while :; do sleep 0.05; done`

func counting(id string, nodes uint32) *pb.JobSpec {
	spec := script(id, nodes, 2, counts)
	spec.Outputs = map[string]*pb.JobData{"o": {}}
	return spec
}

// found is what an attempt of counts began with, once it has written its first checkpoint.
func (l *lab) found(id string, attempt uint32, rank int) string {
	l.t.Helper()
	logs := l.workspace(l.awaitAttempt(id, attempt), rank).Folder(rank, workspace.Logs)
	return l.line(filepath.Join(logs, "found-"+string(rune('0'+attempt))))
}

func needLinux(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the test needs GNU tools, and a system that tells which files are open")
	}
	t.Parallel()
}

func TestAnEvictedJobFindsItsFilesOnItsNextNodes(t *testing.T) {
	needLinux(t)
	for _, from := range []string{"storage", "node n0"} {
		l, spec := startLab(t, 3), counting("moves", 2)
		if from == "storage" {
			stored(spec, t.TempDir())
		}
		l.start(spec)
		l.found("moves", 1, 0)
		l.found("moves", 1, 1)

		l.evict("n0")
		assert.Equal(t, "2 2.ckpt last.pt 0 640", l.found("moves", 2, 0), from)
		assert.Equal(t, "1002 1002.ckpt last.pt 1 640", l.found("moves", 2, 1), from)
		job := l.awaitAttempt("moves", 2)
		assert.Equal(t, "n1", job.GetTasks()[1].GetNode(), "it keeps the rank whose files it has")
		assert.Contains(t, l.line(l.workspace(job, 0).NodeLog()), "in 3 files from "+from)

		// n0 still has the files of attempt 1, which are out of date.
		err := l.store.ResumeNode(l.ctx, "n0")
		require.NoError(t, err)
		l.evict("n2")
		assert.Equal(t, "4 4.ckpt last.pt 0 640", l.found("moves", 3, 0), from)
		if from != "storage" {
			continue
		}
		_, err = l.store.StopJob(l.ctx, "moves")
		require.NoError(t, err)
		job = l.wait(job, pb.JobState_JOB_STATE_CANCELLED)
		assert.Equal(t, "2", l.line(l.storedCheckpoint(job)), "attempt 3 has a folder of its own")
		require.NoError(t, os.RemoveAll(string(l.workspace(job, 0))))
		dir := t.TempDir()
		_, err = l.store.DownloadJob(l.ctx, "moves", dir, client.DownloadOptions{})
		require.NoError(t, err)
		assert.Equal(t, "6", l.line(filepath.Join(dir, "rank-0/models/last.pt")))
	}
}

func TestAJobResumesFromTheSaveOfAnAgentThatLeft(t *testing.T) {
	needLinux(t)
	l := startLab(t, 0)
	leave := l.startStoppableAgent(l.config("n0"))
	l.start(stored(counting("moves", 1), t.TempDir()))
	l.found("moves", 1, 0)
	leave()
	l.startAgent(l.config("n0")) // with an empty disk
	assert.Equal(t, "2 2.ckpt last.pt 0 640", l.found("moves", 2, 0))
}

func TestAJobWaitsForItsCheckpointsAndThenFailsNamingTheNode(t *testing.T) {
	needLinux(t)
	l := startLab(t, 0)
	old := l.config("old")
	leave := l.startStoppableAgent(old)
	spec := counting("returns", 1)
	spec.Resources.GpusPerInstance = 1
	l.start(spec)
	l.found("returns", 1, 0)
	l.startReady(script("blank", 1, 0, "echo 1 >logs/metrics.csv; echo ready; sleep 600"))
	leave()

	leaveNew := l.startStoppableAgent(l.config("new"))
	l.awaitAttempt("blank", 2)
	l.await("returns", func(job *pb.Job) bool { return job.GetTasks()[0].GetStatus().GetRestoreNote() != "" })
	assert.Contains(t, l.why("returns"), "waiting for the checkpoints that attempt 1 had on node old, and failing in")
	leave = l.startStoppableAgent(old)
	assert.Equal(t, "2 2.ckpt last.pt 0 640", l.found("returns", 2, 0))

	leave()
	leaveNew()
	hasty := l.config("hasty")
	hasty.RestoreWait = time.Millisecond
	l.startAgent(hasty)
	job := l.wait(l.await("returns", func(*pb.Job) bool { return true }), pb.JobState_JOB_STATE_FAILED)
	assert.Contains(t, job.GetStatus().GetReason(), "the checkpoints that attempt 2 had on node new could not be fetched")
	assert.NoFileExists(t, filepath.Join(l.workspace(job, 0).Folder(0, workspace.Models), "last.pt"))
}

func TestAFileThatIsCutOffNeverReplacesItsLastWholeVersion(t *testing.T) {
	needLinux(t)
	for name, test := range map[string]struct{ rewrite, left string }{
		"stopped": {"exec 3>last.pt; echo >../cut; sleep 600", ""},
		"longer":  {"exec 3>last.pt; echo half of a larger one >&3; echo >../cut; sleep 600", "half of a larger one\n"},
		"exits 0": {"trap exit TERM; exec 3>last.pt; echo half >&3; echo >../cut; sleep 600 & wait", "half\n"},
		"crashed": {"exec 3>last.pt; echo half of a larger one >&3; echo >../cut; kill -9 $$",
			"half of a larger one\n"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l := startLab(t, 1)
			spec := stored(script("torn", 1, 2, `cd $MUSTER_MODELS_DIR
				if [ $MUSTER_ATTEMPT = 2 ]; then cp last.pt ../result/found; exit; fi
				echo step 1000 >last.pt; until [ -e ../next ]; do sleep 0.02; done; `+test.rewrite), t.TempDir())
			spec.MaxRestarts = new(uint32(1))
			job := l.start(spec)
			rank := filepath.Dir(l.workspace(job, 0).Folder(0, workspace.Models))
			l.awaitContent(l.storedCheckpoint(job), "step 1000\n")
			require.Eventually(t, func() bool {
				manifest, _ := os.ReadFile(filepath.Join(l.storedCheckpoint(job), "../../../..", outputs.ManifestName))
				return len(manifest) > len("{}")
			}, testTimeout, 5*time.Millisecond)
			if name == "crashed" {
				_, err := l.store.DrainNode(l.ctx, &pb.DrainNode{Name: "n0"})
				require.NoError(t, err)
			}
			require.NoError(t, os.WriteFile(filepath.Join(rank, "next"), nil, 0o600))
			l.line(filepath.Join(rank, "cut"))
			if name != "crashed" {
				assert.Contains(t, l.awaitNote(job, "storage is behind"), "last.pt")
				l.evict("n0")
			}
			assert.Contains(t, l.awaitNote(job, pb.StorageSaved),
				`1 may have been cut off, such as "ranks/0/models/last.pt"`)
			l.awaitContent(l.storedCheckpoint(job), "step 1000\n")
			assert.FileExists(t, l.storedCheckpoint(job)+outputs.CutOffSuffix)
			l.awaitContent(l.storedCheckpoint(job)+outputs.CutOffSuffix, test.left)

			err := l.store.ResumeNode(l.ctx, "n0")
			require.NoError(t, err)
			l.wait(job, pb.JobState_JOB_STATE_SUCCEEDED)
			assert.Equal(t, "step 1000", l.line(filepath.Join(rank, "result/found")),
				"the restart has the whole one too")
		})
	}
}

func TestOnlySpareWorkspacesOfEndedJobsArePruned(t *testing.T) {
	was := leavingSyncLimit
	t.Cleanup(func() { leavingSyncLimit = was })
	leavingSyncLimit = 0
	l, host := startLab(t, 0), filepath.Join(t.TempDir(), "mount")
	cfg := l.config("n0")
	leave := l.startStoppableAgent(cfg)
	const writes = "echo model >$MUSTER_MODELS_DIR/last.pt; "
	saved := l.wait(l.start(stored(script("saved", 1, 0, writes), t.TempDir())), pb.JobState_JOB_STATE_SUCCEEDED)
	only := l.wait(l.start(script("only", 1, 0, writes)), pb.JobState_JOB_STATE_SUCCEEDED)
	result := l.wait(l.start(script("result", 1, 0, "echo 1 >$MUSTER_RESULT_DIR/score")),
		pb.JobState_JOB_STATE_SUCCEEDED)
	waiting := l.startReady(script("waiting", 1, 0, "echo ready; sleep 600"))
	l.start(stored(script("pending", 1, 0, writes), host))
	l.await("pending", func(job *pb.Job) bool { return job.GetStatus().GetSaving() })
	pending, err := l.store.KillJob(l.ctx, "pending")
	require.NoError(t, err)
	_, err = l.store.DrainNode(l.ctx, &pb.DrainNode{Name: "n0"})
	require.NoError(t, err)
	leave()

	for _, job := range []*pb.Job{saved, only, result, waiting, pending} {
		require.NoError(t, os.Chtimes(string(l.workspace(job, 0)), time.Time{}, time.Now().Add(-2*DefaultKeepFor)))
	}
	cfg.KeepBytes = 0
	leave = l.startStoppableAgent(cfg)
	require.Eventually(t, func() bool {
		_, err := os.Stat(string(l.workspace(saved, 0)))
		return err != nil
	}, testTimeout, 5*time.Millisecond)
	leave()
	for _, job := range []*pb.Job{only, result, waiting, pending} {
		assert.DirExists(t, string(l.workspace(job, 0)))
	}

	require.NoError(t, os.Mkdir(host, 0o700))
	l.startStoppableAgent(cfg)
	l.await("pending", func(job *pb.Job) bool { return !job.GetTasks()[0].Unsaved() })
	assert.Equal(t, "model", l.line(l.storedCheckpoint(pending)),
		"the next agent makes the copy, though the job has ended")
}

func TestAnAgentMayReadOnlyTheFilesOfAJobThatIsMoving(t *testing.T) {
	needLinux(t)
	l := startLab(t, 0)
	require.NoError(t, errors.Join(
		l.store.AddUser(l.ctx, "root", "pw"), l.store.GrantRole(l.ctx, "root", "root"),
		l.store.AddRole(l.ctx, "agents"),
		l.store.GrantPermission(l.ctx, "agents", &pb.Permission{Kind: pb.Permission_KIND_AGENT}),
		l.store.AddUser(l.ctx, "agent", "pw"), l.store.GrantRole(l.ctx, "agent", "agents"), l.store.EnableAuth(l.ctx),
	))
	as := func(user string) *client.Client {
		return membertest.Connect(t, client.Config{Endpoints: l.cluster.Endpoints(), User: user, Password: "pw"})
	}
	agent := as("agent")
	l.store = agent
	l.startAgent(l.config("n0"))
	l.startAgent(l.config("n1"))
	l.store = as("root")
	l.start(counting("moves", 1))
	l.found("moves", 1, 0)
	l.evict("n0")
	assert.Equal(t, "2 2.ckpt last.pt 0 640", l.found("moves", 2, 0))
	_, err := agent.QueryFiles(l.ctx, &pb.FileQuery{Job: "moves", Node: "n0"})
	assert.ErrorIs(t, err, client.ErrPermissionDenied)
}

func TestOnlyWhatMayBeACheckpointIsWaitedFor(t *testing.T) {
	spec := &pb.JobSpec{Outputs: map[string]*pb.JobData{"a": {Path: ".state"}, "b": {Path: "logs/saves"}}}
	for name, want := range map[string]bool{
		"ranks/0/models/state":                     true,
		"ranks/0/result/score.json":                false,
		"ranks/0/checkpoint.py":                    false,
		"ranks/0/conf.json":                        false,
		"ranks/0/out/model.pt":                     true,
		"code/outputs/state.json":                  true,
		"code/outputs/day/time/.hydra/config.yaml": false,
		"code/outputs/day/time/train.log":          false,
		"code/outputs/events.out.tfevents.1":       false,
		"code/logs/train.txt":                      false,
		"code/logs/metrics.csv":                    false,
		"code/logs/version_0/epoch=1.ckpt":         true,
		"code/logs/checkpoint-500/state.json":      true,
		"code/logs/model.pt":                       true,
		"code/logs/saves/state":                    true,
		"code/.state/step":                         true,
	} {
		assert.True(t, follows(spec, name), name)
		assert.Equal(t, want, isCheckpoint(spec, name), name)
	}
}

// awaitPruned restarts the agent of a job's first node with limits that keep no workspace which may go.
func (l *lab) awaitPruned(job *pb.Job, cfg Config) (leave func()) {
	l.t.Helper()
	cfg.KeepFor = time.Nanosecond
	leave = l.startStoppableAgent(cfg)
	require.Eventually(l.t, func() bool {
		_, err := os.Stat(string(l.workspace(job, 0)))
		return err != nil
	}, testTimeout, 5*time.Millisecond)
	return leave
}

func TestASavedWorkspaceIsSpareOnceItsJobHasMovedOn(t *testing.T) {
	needLinux(t)
	l := startLab(t, 0)
	cfg := l.config("n0")
	leave := l.startStoppableAgent(cfg)
	job := l.start(stored(counting("moves", 1), t.TempDir()))
	l.found("moves", 1, 0)
	leave()
	l.startStoppableAgent(l.config("n1"))
	l.found("moves", 2, 0)
	l.awaitPruned(job, cfg)
}

func TestAWorkspaceWithAPendingUploadIsPrunedOnceItIsSuperseded(t *testing.T) {
	needLinux(t)
	l, host := startLab(t, 0), t.TempDir()
	cfg := l.config("n0")
	leave := l.startStoppableAgent(cfg)
	job := l.start(stored(counting("moves", 1), host))
	l.found("moves", 1, 0)
	leave()
	l.startStoppableAgent(l.config("n1"))
	l.found("moves", 2, 0)
	_, err := l.store.StopJob(l.ctx, "moves")
	require.NoError(t, err)
	l.wait(job, pb.JobState_JOB_STATE_CANCELLED)
	require.NoError(t, os.RemoveAll(host))

	forgotten := workspace.Of(cfg.WorkDir, "forgotten", 99)
	for _, w := range []workspace.Dir{l.workspace(job, 0), forgotten} {
		require.NoError(t, os.MkdirAll(string(w), 0o700))
		pending := `{"attempt": 1, "written": true, "pending": true, "failing": true}`
		require.NoError(t, os.WriteFile(filepath.Join(string(w), recordName), []byte(pending), 0o600))
	}
	l.awaitPruned(job, cfg)()
	assert.DirExists(t, string(forgotten), "nothing shows that its files are anywhere else")
}
