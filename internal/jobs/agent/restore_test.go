package agent

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/outputs"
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
	return at.keep(true).restorer()
}

// afterLoss returns the restorer of a job whose node is gone, and whose storage holds the given files.
func (l *lab) afterLoss(files map[string]string, folders ...string) *restorer {
	host := l.t.TempDir()
	for name, content := range files {
		require.NoError(l.t, os.MkdirAll(filepath.Dir(filepath.Join(host, name)), 0o700))
		require.NoError(l.t, os.WriteFile(filepath.Join(host, name), []byte(content), 0o600))
	}
	return l.restorerFor(&pb.Job{Spec: stored(script("moved", 1, 0, "true"), host), Serial: 1}, &pb.WorkSource{
		Node: "gone", Attempt: 1, Lost: true, Work: &pb.TaskWork{Written: true, Save: pb.TaskWork_SAVE_DONE, Folders: folders},
	})
}

func TestARestoreWaitsFromItsFirstErrorWithoutProgress(t *testing.T) {
	t.Parallel()
	l := startLab(t, 0)
	// download breaks off after so many bytes in each try. Its second is slower than the wait.
	download := func(lengths ...int) error {
		r, tries := l.afterLoss(nil), 0
		file := wanted{outputs.Mirrored{Name: models + "last.pt", Size: 10}, func(_ context.Context, to io.Writer) error {
			length := lengths[min(tries, len(lengths)-1)]
			if tries++; tries == 2 {
				assert.Eventually(t, func() bool { return r.left() <= 0 }, patience, 5*time.Millisecond)
			}
			if _, err := to.Write(make([]byte, length)); err != nil || length == 10 {
				return err
			}
			return errors.New("connection reset")
		}}
		return r.persist(l.ctx, func(ctx context.Context) error { return r.bring(ctx, "storage", []wanted{file}, true) })
	}
	assert.NoError(t, download(3, 6, 10))
	assert.ErrorAs(t, download(3), new(lostWork), "getting the same bytes again is no progress")
}

// deadMount hangs in the middle of a checkpoint, and heeds no context.
type deadMount struct {
	outputs.Store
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
	r.outputs.Open = func(ctx context.Context) (outputs.Store, error) {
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

	silent := detach(l.ctx, func(context.Context) (outputs.Store, error) {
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
		"a file": {models + "last.pt"}, "the record too": {models + "last.pt", recordName}, "no storage": {"ranks", "code"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			l, spec := startLab(t, 0), counting("stays", 1)
			if name != "no storage" {
				stored(spec, t.TempDir())
			}
			cfg := l.config("n0")
			cfg.RestoreWait = time.Millisecond
			leave := l.startLeaver(cfg)
			job := l.start(spec)
			l.found("stays", 1, 0)
			leave()
			for _, name := range deleted {
				require.NoError(t, workspace.RemoveTree(filepath.Join(string(l.workspace(job, 0)), name)))
			}
			l.startLeaver(cfg)
			if name == "no storage" {
				assert.Contains(t, l.wait(job, pb.JobState_JOB_STATE_FAILED).GetStatus().GetReason(), "have been deleted")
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
	r := l.restorerFor(job, &pb.WorkSource{Node: "n0", Attempt: 1, Work: &pb.TaskWork{Save: pb.TaskWork_SAVE_OWED}})
	assert.ErrorIs(t, r.fetch(l.ctx), errCopying)
}
