package devcluster

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestThePIDFileIsReplacedAndRemoved(t *testing.T) {
	t.Chdir(t.TempDir())
	for _, pid := range []int{0, 7, 42} {
		require.NoError(t, writePID("leader.pid", pid))
	}
	text, err := os.ReadFile("leader.pid")
	require.NoError(t, err)
	assert.Equal(t, "42\n", string(text))

	require.NoError(t, writePID("leader.pid", 0))
	left, err := os.ReadDir(".")
	require.NoError(t, err)
	assert.Empty(t, left)
}

func TestThePIDIsNotWrittenThroughALink(t *testing.T) {
	dir := t.TempDir()
	path, target := filepath.Join(dir, "leader.pid"), filepath.Join(dir, "target")
	require.NoError(t, os.Symlink(target, path))
	require.ErrorContains(t, writePID(path, 7), "not a regular file")
	assert.NoFileExists(t, target)
}
