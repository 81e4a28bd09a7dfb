package agent

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAWorkDirectoryOfANewerFormatIsRefused(t *testing.T) {
	path := t.TempDir()
	for range 2 {
		dir, err := openWorkDir(path)
		require.NoError(t, err)
		dir.close()
	}
	require.FileExists(t, filepath.Join(path, formatName))
	require.NoError(t, os.WriteFile(filepath.Join(path, formatName), []byte("2\n"), 0o600))
	_, err := openWorkDir(path)
	require.ErrorContains(t, err, `has format "2" and this version of muster reads format 1`)
}
