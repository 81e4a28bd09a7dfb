package disk

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTwoSnapshotsAreKeptAndTheNewestOffered(t *testing.T) {
	s := newStore(t, WAL)
	for _, index := range []uint64{8, 9, 10} {
		takeSnapshot(t, s, index, 2)
	}
	startSnapshot(t, s, 11, 2)
	s = reopen(t, s)

	kept, err := os.ReadDir(s.path(snapshotDir))
	require.NoError(t, err)
	require.Len(t, kept, 2)
	list, err := s.Snapshots.List()
	require.NoError(t, err)
	require.Len(t, list, 1)
	meta, state, err := s.Snapshots.Open(list[0].ID)
	require.NoError(t, err)
	content, err := io.ReadAll(state)
	require.NoError(t, err)
	require.NoError(t, state.Close())
	require.EqualValues(t, 10, meta.Index)
	require.Equal(t, "the state", string(content))
}

func TestDamagedSnapshotIsRefused(t *testing.T) {
	for _, c := range [][2]string{
		{"state.bin", "the state"},
		{"meta.json", `{"Version"`},
		{"meta.json", `"Index":20`},
		{"meta.json", `"Size":9`},
		{"meta.json", "a:2380"},
		{metaSumFile, "format 1"},
	} {
		t.Run(c[1], func(t *testing.T) {
			s := newStore(t, Bolt)
			takeSnapshot(t, s, 9, 2)
			dir := takeSnapshot(t, s, 20, 2)
			flip(t, filepath.Join(dir, c[0]), []byte(c[1]))

			_, _, err := s.Snapshots.Open(filepath.Base(dir))
			require.ErrorIs(t, err, ErrDamaged)
			require.ErrorIs(t, <-s.Failed(), ErrDamaged)
			require.NoError(t, s.Close())
			requireRefused(t, s.dir, ErrDamaged, "snapshot 2-20-")
		})
	}
}

func TestLostSnapshotIsRefused(t *testing.T) {
	for compacted, saying := range map[uint64]string{
		5:  "no snapshot covers entries 1 to 5",
		10: "had reached entry 10",
	} {
		s := newStore(t, WAL)
		appendEntries(t, s, 1, 10, 2)
		dir := takeSnapshot(t, s, 10, 2)
		require.NoError(t, s.Log.DeleteRange(1, compacted))
		require.NoError(t, s.Close())
		require.NoError(t, os.RemoveAll(dir))
		requireRefused(t, s.dir, ErrDamaged, saying)
	}
}

func TestCrashWhileInstallingASnapshot(t *testing.T) {
	for name, c := range map[string]struct {
		index   uint64
		emptied bool
	}{
		"log stops short":       {index: 50},
		"log contradicts it":    {index: 15},
		"longer log is emptied": {index: 15, emptied: true},
	} {
		t.Run(name, func(t *testing.T) {
			eachLogStore(t, func(t *testing.T, s *Store) {
				appendEntries(t, s, 1, 20, 2)
				s = reopen(t, s)
				takeSnapshot(t, s, c.index, 3)
				if c.emptied {
					require.NoError(t, s.Log.DeleteRange(1, 20))
				}
				crash(t, s)

				s = reopen(t, s)
				requireBounds(t, s, 0, 0)
				appendEntries(t, s, c.index+1, c.index+2, 3)
				s = reopen(t, s)
				requireBounds(t, s, c.index+1, c.index+2)
				requireEntries(t, s, c.index+1, c.index+2, 3)
			})
		})
	}
}
