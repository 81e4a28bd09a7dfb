package outputs

import (
	"io/fs"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestNothingIsStoredWithWiderPermissionsThanItsSource(t *testing.T) {
	defer syscall.Umask(syscall.Umask(0o022))
	l := newLab(t)
	require.NoError(t, os.Chmod(l.from, 0o755))
	for name, mode := range map[string]fs.FileMode{"closed": 0o700, "team": 0o750, "was-open": 0o700} {
		require.NoError(t, os.Mkdir(filepath.Join(l.from, name), mode))
	}
	require.NoError(t, os.MkdirAll(filepath.Join(l.host, "to/was-open"), 0o755))
	for name, mode := range map[string]fs.FileMode{
		"private": 0o600, "public": 0o644, "closed/a": 0o644, "team/a": 0o644, "was-open/a": 0o400,
	} {
		require.NoError(t, os.WriteFile(filepath.Join(l.from, name), nil, mode))
	}
	l.copy(l.mirror(), 0)
	for name, want := range map[string]fs.FileMode{
		".": 0o755, "private": 0o600, "public": 0o644, "closed": 0o700, "closed/a": 0o600,
		"team": 0o750, "team/a": 0o640, "was-open": 0o700, "was-open/a": 0o400,
	} {
		info, err := os.Stat(filepath.Join(l.host, "to", name))
		require.NoError(t, err)
		assert.Equal(t, want, info.Mode().Perm(), name)
	}

	store, err := l.mirror().Open(t.Context())
	require.NoError(t, err)
	defer store.Close()
	found, err := store.List(t.Context(), "to/team")
	require.NoError(t, err)
	require.Len(t, found, 1)
	assert.Equal(t, fs.FileMode(0o640), found[0].Mode)
}
