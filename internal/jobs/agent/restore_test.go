package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

const models = "ranks/0/models/"

// restorerFor returns that of a job's next attempt, on a node of its own.
func (l *lab) restorerFor(job *pb.Job, source *pb.WorkSource) *restorer {
	cfg := l.config("next")
	cfg.RestoreWait = time.Millisecond
	dir, err := openWorkDir(cfg.WorkDir)
	require.NoError(l.t, err)
	l.t.Cleanup(dir.close)
	job.Sources = []*pb.WorkSource{source}
	s := &session{agent: &agent{Config: cfg, dir: dir}}
	at := newAttempt(l.ctx, s, &pb.TaskAssignment{Job: job}, source.GetAttempt()+1)
	require.NoError(l.t, os.MkdirAll(string(at.Workspace), 0o700))
	return at.acquire(true).restorers()[0]
}

// afterLoss returns the restorer of a job whose node is gone, and whose storage holds the given files.
func (l *lab) afterLoss(files map[string]string, folders ...string) *restorer {
	host := l.t.TempDir()
	for name, content := range files {
		require.NoError(l.t, os.MkdirAll(filepath.Dir(filepath.Join(host, name)), 0o700))
		require.NoError(l.t, os.WriteFile(filepath.Join(host, name), []byte(content), 0o600))
	}
	return l.restorerFor(&pb.Job{Spec: stored(script("moved", 1, 0, "true"), host), Serial: 1}, &pb.WorkSource{
		Node: "gone", Attempt: 1, Lost: true, Work: &pb.TaskWork{Written: true, Save: pb.TaskWork_SAVE_DONE,
			Folders: folders},
	})
}

func TestARestoreWaitsFromItsFirstErrorWithoutProgress(t *testing.T) {
	t.Parallel()
	l := startLab(t, 0)
	// download breaks off after so many bytes in each try. Its second is slower than the wait.
	download := func(lengths ...int) error {
		r, tries := l.afterLoss(nil), 0
		file := wanted{outputs.Mirrored{Name: models + "last.pt", Size: 10},
			func(_ context.Context, to io.Writer) error {
				length := lengths[min(tries, len(lengths)-1)]
				if tries++; tries == 2 {
					assert.Eventually(t, func() bool { return r.left() <= 0 }, testTimeout, 5*time.Millisecond)
				}
				if _, err := to.Write(make([]byte, length)); err != nil || length == 10 {
					return err
				}
				return errors.New("connection reset")
			}}
		return r.persist(l.ctx, func(ctx context.Context) error {
			return r.bring(ctx, "storage", []wanted{file}, true)
		})
	}
	assert.NoError(t, download(3, 6, 10))
	assert.ErrorAs(t, download(3), new(lostWork), "getting the same bytes again is no progress")
}

// deadMount hangs in the middle of a checkpoint, and heeds no context.
type deadMount struct {
	storage.Store
	hang func(io.Writer)
}

func (m deadMount) Get(ctx context.Context, key string, to io.Writer) error {
	if filepath.Base(key) == outputs.ManifestName {
		return m.Store.Get(ctx, key, to)
	}
	m.hang(to)
	return nil
}

func TestARestoreAbandonsADeadMount(t *testing.T) {
	t.Parallel()
	l := startLab(t, 0)
	r := l.afterLoss(map[string]string{
		"a/" + outputs.ManifestName: `{"` + models + `last.pt": {}}`, "a/" + models + "last.pt": "step 100",
	}, "a")
	ctx, kill := context.WithCancel(l.ctx)
	defer kill()
	open, revived, late := r.outputs.Open, make(chan struct{}), make(chan error)
	r.outputs.Open = func(ctx context.Context) (storage.Store, error) {
		store, err := open(ctx)
		return deadMount{store, func(to io.Writer) {
			_, _ = to.Write([]byte("step"))
			kill()
			<-revived
			_, err := to.Write([]byte(" 100"))
			late <- err
		}}, err
	}
	require.ErrorIs(t, r.persist(ctx, r.fetch), context.Canceled)

	silent := detach(l.ctx, func(context.Context) (storage.Store, error) {
		<-revived
		return nil, errors.New("too late")
	}, time.Millisecond)
	_, err := silent.List(l.ctx, "a")
	assert.ErrorContains(t, err, "the storage has not answered for 1ms")

	close(revived)
	assert.ErrorIs(t, <-late, io.ErrClosedPipe)
	assert.Empty(t, workFiles(r.Workspace, r.job.GetSpec()))
}

func TestAFolderWithoutAManifestIsLaidOverTheOneBefore(t *testing.T) {
	t.Parallel()
	l := startLab(t, 0)
	r := l.afterLoss(map[string]string{
		"a/" + outputs.ManifestName:       `{"` + models + `last.pt": {}, "` + models + `best.pt": {}}`,
		"a/" + models + "last.pt":         "100",
		"a/" + models + "best.pt":         "100",
		"a/" + models + "deleted.pt":      "50",
		"b/" + models + "best.pt":         "200",
		"b/" + models + "ckpt-200.pt":     "200",
		"b/" + models + "last.pt.cut-off": "2",
	}, "b", "a")
	require.NoError(t, r.restore(l.ctx))
	found := map[string]string{}
	for name := range workFiles(r.Workspace, r.job.GetSpec()) {
		content, err := os.ReadFile(filepath.Join(string(r.Workspace), name))
		require.NoError(t, err)
		found[filepath.Base(name)] = string(content)
	}
	assert.Equal(t, map[string]string{"last.pt": "100", "best.pt": "200", "ckpt-200.pt": "200"}, found)

	r.announce(true, []string{"d", "c", "b", "a"})
	assert.Equal(t, []string{r.outputs.To, "d", "c", "a"}, r.snapshot().GetWork().GetFolders())
}

func TestARestartInPlaceGetsBackWhatWasDeletedMeanwhile(t *testing.T) {
	needLinux(t)
	for name, deleted := range map[string][]string{
		"a file": {models + "last.pt"}, "the record too": {models + "last.pt", recordName},
		"no storage": {"ranks", "code"}, "no storage, and a small file is left": {models + "last.pt"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l, spec := startLab(t, 0), counting("stays", 1)
			if !strings.HasPrefix(name, "no storage") {
				stored(spec, t.TempDir())
			}
			cfg := l.config("n0")
			cfg.RestoreWait = time.Millisecond
			leave := l.startStoppableAgent(cfg)
			job := l.start(spec)
			l.found("stays", 1, 0)
			leave()
			for _, name := range deleted {
				require.NoError(t, workspace.RemoveTree(filepath.Join(string(l.workspace(job, 0)), name)))
			}
			l.startStoppableAgent(cfg)
			if strings.HasPrefix(name, "no storage") {
				assert.Contains(t, l.wait(job, pb.JobState_JOB_STATE_FAILED).GetStatus().GetReason(),
					"have been deleted")
			} else {
				assert.Equal(t, "2 2.ckpt last.pt 0 640", l.found("stays", 2, 0))
			}
		})
	}
}

func TestARestoreBelievesTheOldNodeThatThereAreCheckpoints(t *testing.T) {
	needLinux(t)
	l := startLab(t, 1)
	l.start(stored(counting("moves", 1), t.TempDir()))
	job := l.await("moves", func(job *pb.Job) bool {
		held, _ := (&workDir{}).record(l.workspace(job, 0))
		return held.Written
	})
	r := l.restorerFor(job, &pb.WorkSource{Node: "n0", Attempt: 1, Work: &pb.TaskWork{Save: pb.TaskWork_SAVE_PENDING}})
	assert.ErrorIs(t, r.fetch(l.ctx), errCopying)

	onDisk := &workDir{unwritten: map[workspace.Dir]record{}}
	require.NoError(t, onDisk.updateRecord(l.workspace(job, 0), func(r *record) { r.Failing = true }))
	assert.ErrorContains(t, r.fetch(l.ctx), "node n0 has yet to check which of its files are whole")
}

func TestStorageIsAskedForCheckpointsThatALostNodeNeverReported(t *testing.T) {
	t.Parallel()
	l := startLab(t, 0)
	r := l.afterLoss(map[string]string{
		"a/" + outputs.ManifestName: `{"` + models + `last.pt": {}}`, "a/" + models + "last.pt": "step 100\n",
	}, "a")
	r.written, r.source.Work.Written, r.source.Work.Save = false, false, pb.TaskWork_SAVE_PENDING
	r.session.RestoreWait = testTimeout
	open, outage := r.outputs.Open, true
	r.outputs.Open = func(ctx context.Context) (storage.Store, error) {
		if outage {
			outage = false
			return nil, errors.New("connection refused")
		}
		return open(ctx)
	}
	require.NoError(t, r.persist(l.ctx, r.fetch))
	assert.True(t, r.hasCheckpoint())

	r.written, r.outputs = false, nil
	require.NoError(t, r.persist(l.ctx, r.fetch))
	assert.Contains(t, l.line(r.Workspace.NodeLog()), "starting without the files of attempt 1 on node gone")
}

func TestALastCopyDoesNotTakeOthersDeletionsForTheJobs(t *testing.T) {
	needLinux(t)
	for _, test := range []string{"stored", "agent killed", "never stored"} {
		t.Run(test, func(t *testing.T) {
			t.Parallel()
			l := startLab(t, 0)
			cfg := l.config("n0")
			leave := l.startStoppableAgent(cfg)
			job := l.start(stored(counting("moves", 1), t.TempDir()))
			l.found("moves", 1, 0)
			leave()
			// Put the workspace back to before its last copy, and delete from it.
			w, dir := l.workspace(job, 0), &workDir{unwritten: map[workspace.Dir]record{}}
			require.NoError(t, os.Remove(filepath.Join(string(w), models, "last.pt")))
			require.NoError(t, dir.updateRecord(w, func(r *record) {
				r.Pending, r.Saved, r.Running = true, false, test == "agent killed"
			}))
			if test == "never stored" {
				require.NoError(t, os.Remove(filepath.Join(string(w), "synced-outputs.json")))
			}
			_, err := l.store.DrainNode(l.ctx, &pb.DrainNode{Name: "n0"})
			require.NoError(t, err)
			l.startStoppableAgent(cfg)
			next := l.config("n1")
			if test == "never stored" {
				l.awaitNote(job, pb.StorageNotSaved)
				next.RestoreWait = time.Millisecond
				l.startStoppableAgent(next)
				assert.Contains(t, l.wait(job, pb.JobState_JOB_STATE_FAILED).GetStatus().GetReason(),
					"have been deleted")
				return
			}
			require.Eventually(t, func() bool {
				r, _ := dir.record(w)
				return r.Saved
			}, testTimeout, 5*time.Millisecond)
			l.startStoppableAgent(next)
			assert.Equal(t, "2 2.ckpt last.pt 0 640", l.found("moves", 2, 0))
		})
	}
}

func TestLinksFollowAJob(t *testing.T) {
	needLinux(t)
	for _, from := range []string{"storage", "the node"} {
		t.Run(from, func(t *testing.T) {
			t.Parallel()
			l := startLab(t, 2)
			spec := script("linked", 1, 2, `cd $MUSTER_MODELS_DIR
				if [ $MUSTER_ATTEMPT = 1 ]; then
					mkdir step-900; echo weights >step-900/w
					ln -s step-900/ latest; ln -s $PWD/step-900 best; ln -s /usr data
				fi
				echo $(readlink latest best data) $(cat latest/w best/w) >../logs/found-$MUSTER_ATTEMPT; sleep 600`)
			if from == "storage" {
				stored(spec, t.TempDir())
			}
			l.start(spec)
			l.found("linked", 1, 0)
			l.evict("n0")
			assert.Equal(t, "step-900/ step-900 /usr weights weights", l.found("linked", 2, 0))

			// n0 has out-of-date links, and a folder where one belongs.
			old := workspace.Of(l.workDirs["n0"], "linked", 1).Folder(0, workspace.Models)
			require.NoError(t, errors.Join(os.Remove(old+"/latest"), os.MkdirAll(old+"/latest/deep", 0o700)))
			require.NoError(t, l.store.ResumeNode(l.ctx, "n0"))
			l.evict("n1")
			assert.Equal(t, "step-900/ step-900 /usr weights weights", l.found("linked", 3, 0))
		})
	}
}

func TestEggrollRanksKeepTheirFilesWhenTheyAreDividedDifferently(t *testing.T) {
	needLinux(t)
	l := startLab(t, 2)
	python := filepath.Join(t.TempDir(), "python")
	require.NoError(t, os.WriteFile(python, []byte(`#!/bin/sh
		echo $RANK.$MUSTER_ATTEMPT >>models/history
		echo $(cat models/history) >logs/found-$MUSTER_ATTEMPT; exec sleep 600`), 0o700))
	l.start(&pb.JobSpec{Id: "split", Resources: &pb.JobResources{TotalGpus: 4}, Distribution: &pb.Distribution{
		Type: pb.Distribution_TYPE_EGGROLL, Options: map[string]string{pb.EggrollPythonOption: python},
	}})
	check := func(attempt uint32, nodeOfRank []int, history string) {
		job := l.awaitAttempt("split", attempt)
		for rank, node := range nodeOfRank {
			found := filepath.Join(l.workspace(job, node).Folder(rank, workspace.Logs), fmt.Sprint("found-", attempt))
			assert.Equal(t, strings.ReplaceAll(history, "R", fmt.Sprint(rank)), l.line(found))
		}
	}
	check(1, []int{0, 0, 1, 1}, "R.1")
	large := l.config("n2")
	large.GPUs = append(large.GPUs, "GPU-c")
	l.startAgent(large)
	l.evict("n0")
	check(2, []int{0, 0, 0, 1}, "R.1 R.2") // n2 takes ranks from n0 and n1
	require.NoError(t, l.store.ResumeNode(l.ctx, "n0"))
	l.evict("n2")
	check(3, []int{0, 0, 1, 1}, "R.1 R.2 R.3") // n1 keeps one rank, and has old files of the other
}

// writeOnly refuses to be read.
type writeOnly struct{ storage.Store }

func (writeOnly) List(context.Context, string) ([]storage.Object, error) {
	return nil, fs.ErrPermission
}

func TestARestartThatMayNotReadStorageKeepsItsFilesAndTakesANewFolder(t *testing.T) {
	t.Parallel()
	l := startLab(t, 0)
	r := l.afterLoss(nil)
	last := filepath.Join(string(r.Workspace), models, "last.pt")
	require.NoError(t, errors.Join(os.MkdirAll(filepath.Dir(last), 0o700), os.WriteFile(last, []byte("half\n"), 0o600)))
	r.updateRecord(func(held *record) {
		*held = record{Attempt: 1, Written: true, CutOff: []string{models + "last.pt"}, Checkpoints: new(1)}
	})
	open, folder := r.outputs.Open, r.outputs.To
	r.outputs.Open = func(ctx context.Context) (storage.Store, error) {
		store, err := open(ctx)
		return writeOnly{store}, err
	}
	require.NoError(t, r.restore(l.ctx))
	assert.Equal(t, "half", l.line(last))
	assert.Contains(t, l.line(r.Workspace.NodeLog()), `the job gets "ranks/0/models/last.pt" as it is`)
	assert.NotEqual(t, folder, r.outputs.To)
}
