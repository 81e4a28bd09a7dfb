package transfer_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestStorageStandsInForOnlyTheNodeThatIsGone(t *testing.T) {
	l, host, spec := newLab(t), t.TempDir(), specOf("train")
	spec.CheckpointStorage = &pb.CheckpointStorage{Type: "shared_fs", HostPath: host}
	a, b := l.run(spec)
	layout := storage.Layout{Job: l.report("train", pb.TaskState_TASK_STATE_RUNNING)}
	layout.Cluster, _, _ = l.user.Identity()
	store := func(node string, rank int, name, text string) {
		path := filepath.Join(workspace.Dir(filepath.Join(host, layout.Node(node))).Folder(rank, workspace.Models),
			name)
		l.append(path, text)
		require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour)))
	}
	l.append(filepath.Join(a.Folder(0, workspace.Models), "last.pt"), "on a")
	l.append(filepath.Join(b.Folder(2, workspace.Models), "last.pt"), "on b")
	store("a", 0, "last.pt", "stored by a")
	store("b", 2, "last.pt", "stored by b")
	store("b", 2, storage.DraftPrefix+"X", "half")
	store("b", 0, "last.pt", "of an earlier attempt")
	download := func(dir string) map[string]string {
		_, err := l.user.DownloadJob(l.ctx, "train", dir, client.DownloadOptions{Content: "models"})
		require.NoError(t, err)
		return filesIn(t, dir)
	}
	earlier := t.TempDir()
	fromNodes := map[string]string{"rank-0/models/last.pt": "on a", "rank-2/models/last.pt": "on b"}
	assert.Equal(t, fromNodes, download(earlier))

	mixed := map[string]string{"rank-0/models/last.pt": "on a", "rank-2/models/last.pt": "stored by b"}
	require.NoError(t, os.RemoveAll(string(b)))
	assert.Equal(t, mixed, download(t.TempDir()), "the workspace was deleted")
	l.lose("b")
	assert.Equal(t, mixed, download(t.TempDir()), "the node was lost")
	assert.Equal(t, fromNodes, download(earlier), "an older copy replaces nothing")
}
