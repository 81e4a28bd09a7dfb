package transfer_test

import (
	"context"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

func filesIn(t *testing.T, dir string) map[string]string {
	files := map[string]string{}
	require.NoError(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			text, _ := os.ReadFile(filepath.Join(dir, name))
			files[name] = string(text)
		}
		return err
	}))
	return files
}

func TestDownload(t *testing.T) {
	t.Parallel()
	l := newLab(t)
	spec := specOf("job")
	spec.Outputs = map[string]*pb.JobData{"model": {}, "plots": {Path: "made/here"}}
	a, b := l.run(spec)
	for path, text := range map[string]string{
		a.Folder(0, workspace.Models) + "/deep/w.pt": "weights", a.Folder(1, workspace.Logs) + "/INFO.log": "info",
		b.Folder(2, workspace.Result) + "/r.json": "{}", b.Log(3): "printed", b.Output("model") + "/m": "model",
		a.Code() + "/made/here/p.png": "plot", a.Code() + "/train.py": "code", a.TensorBoard() + "/events": "events",
		b.Folder(0, workspace.Models) + "/stale.pt": "from an attempt in which b had rank 0",
		a.Code() + "/logs/metrics.csv":              "rows",
	} {
		l.append(path, text)
	}
	require.NoError(t, os.Symlink(l.nodes["b"].workDir, a.Folder(0, workspace.Models)+"/out"))

	download := func(selection client.DownloadOptions) (files map[string]string, notes []string) {
		dir := t.TempDir()
		done, err := l.user.DownloadJob(l.ctx, "job", dir, client.DownloadOptions{
			Content: selection.Content, Ranks: selection.Ranks, Node: selection.Node, Note: func(note string) {
				notes = append(notes, note)
			},
		})
		require.NoError(t, err)
		files = filesIn(t, dir)
		size := int64(len(strings.Join(slices.Collect(maps.Values(files)), "")))
		assert.Equal(t, client.DownloadProgress{Files: len(files), TotalFiles: len(files), Bytes: size,
			TotalBytes: size}, done)
		return files, notes
	}
	files, notes := download(client.DownloadOptions{})
	assert.Equal(t, map[string]string{
		"rank-0/models/deep/w.pt": "weights", "rank-0/outputs/plots/p.png": "plot",
		"rank-0/tensorboard/events": "events",
		"rank-1/logs/INFO.log":      "info", "rank-2/result/r.json": "{}", "rank-2/outputs/model/m": "model",
		"rank-0/user_logs/std_log_process_0.txt": "", "rank-1/user_logs/std_log_process_1.txt": "",
		"rank-2/user_logs/std_log_process_2.txt": "", "rank-3/user_logs/std_log_process_3.txt": "printed",
		"rank-0/logs/node/metrics.csv": "rows",
	}, files)
	require.Len(t, notes, 1)
	assert.Contains(t, notes[0], `leaving out "rank-0/models/out": it is a link`)

	files, _ = download(client.DownloadOptions{Content: "result"})
	assert.Equal(t, map[string]string{"rank-2/result/r.json": "{}"}, files)
	files, _ = download(client.DownloadOptions{Content: "logs", Ranks: []int{1}})
	assert.Equal(t, map[string]string{"rank-1/logs/INFO.log": "info", "rank-1/user_logs/std_log_process_1.txt": ""},
		files)
	files, _ = download(client.DownloadOptions{Content: "logs", Ranks: []int{0}})
	assert.Equal(t, map[string]string{"rank-0/logs/node/metrics.csv": "rows",
		"rank-0/user_logs/std_log_process_0.txt": ""}, files)
	files, _ = download(client.DownloadOptions{Content: "models", Node: "b"})
	assert.Contains(t, files, "rank-0/models/stale.pt")

	l.lose("a")
	dir := t.TempDir()
	_, err := l.user.DownloadJob(l.ctx, "job", dir, client.DownloadOptions{Content: "result"})
	assert.ErrorIs(t, err, client.ErrNodeAway)
	assert.Len(t, filesIn(t, dir), 1)
}

func TestADownloadedFileIsWholeWhateverHappensMidway(t *testing.T) {
	t.Parallel()
	l := newLab(t)
	a, _ := l.run(specOf("job"))
	const name, size = "rank-0/models/w.pt", 12*backend.ChunkBytes + 1
	source, weights := a.Folder(0, workspace.Models)+"/w.pt", noise(size)
	l.append(source, weights)
	download := func(ctx context.Context, dir string, midway func()) error {
		_, err := l.user.DownloadJob(ctx, "job", dir, client.DownloadOptions{
			Content: "models",
			Progress: func(p client.DownloadProgress) {
				if p.Bytes == backend.ChunkBytes {
					assert.NoFileExists(t, filepath.Join(dir, name))
					midway()
				}
			},
		})
		return err
	}
	rewrite := func() {
		weights = noise(size)
		assert.NoError(t, os.WriteFile(source, []byte(weights), 0o644))
	}

	dir := t.TempDir()
	interrupted, interrupt := context.WithCancel(l.ctx)
	assert.ErrorIs(t, download(interrupted, dir, interrupt), context.Canceled)
	assert.ErrorContains(t, download(l.ctx, dir, rewrite), "the job changed it")
	assert.Empty(t, filesIn(t, dir))

	require.NoError(t, download(l.ctx, dir, sync.OnceFunc(rewrite)))
	assert.True(t, filesIn(t, dir)[name] == weights)
	require.NoError(t, download(l.ctx, dir, func() { t.Error("a file that is there was fetched again") }))

	dir = t.TempDir()
	require.NoError(t, download(l.ctx, dir, func() {
		for member := range 3 {
			l.Stop(member)
		}
		for member := range 3 {
			l.Restart(member)
		}
	}))
	assert.True(t, filesIn(t, dir)[name] == weights)
}
