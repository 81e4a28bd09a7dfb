package agent

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/jobs/workspace"
)

func TestPruneKeepsTheNewestThatFit(t *testing.T) {
	d, err := openWorkDir(t.TempDir())
	require.NoError(t, err)
	defer d.close()
	outside := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(outside, "data"), make([]byte, 1000), 0o600))
	spare := map[workspace.Dir]bool{}
	add := func(job string, bytes int, age time.Duration) workspace.Dir {
		w := workspace.Of(d.path, job, 1)
		require.NoError(t, os.MkdirAll(w.Code(), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(w.Code(), "file"), make([]byte, bytes), 0o600))
		require.NoError(t, os.Symlink(outside, filepath.Join(w.Code(), "link")))
		require.NoError(t, os.Chtimes(string(w), time.Time{}, time.Now().Add(-age)))
		spare[w] = true
		return w
	}
	prune := func(keepFor time.Duration, keepBytes int64) []workspace.Dir {
		removed, err := d.prune(t.Context(), keepFor, keepBytes, spare)
		require.NoError(t, err)
		return removed
	}
	fresh, day, week, month := add("fresh", 100, 0), add("day", 100, 24*time.Hour), add("week", 100, 168*time.Hour),
		add("month", 1, 720*time.Hour)
	busy := add("busy", 1000, 720*time.Hour)
	_, err = d.use(busy, 1)
	require.NoError(t, err)
	unended, only := add("unended", 1000, 720*time.Hour), add("only", 1000, 2*time.Hour)
	delete(spare, unended)
	spare[only] = false
	require.NoError(t, os.Chmod(month.Code(), 0o500))

	assert.Equal(t, []workspace.Dir{month}, prune(200*time.Hour, 1000))
	assert.Equal(t, []workspace.Dir{week}, prune(200*time.Hour, 250))
	assert.Equal(t, []workspace.Dir{day}, prune(200*time.Hour, 0))
	assert.DirExists(t, string(fresh))
	assert.DirExists(t, string(busy))
	assert.DirExists(t, string(unended))
	assert.Empty(t, prune(time.Hour, 0), "an only copy stays, however old")
	assert.FileExists(t, filepath.Join(outside, "data"))
	trash, err := os.ReadDir(filepath.Join(d.path, trashName))
	require.NoError(t, err)
	assert.Empty(t, trash)
}
