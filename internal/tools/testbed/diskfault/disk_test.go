package diskfault

import (
	"os"
	"testing"

	"github.com/hashicorp/go-hclog"
	walfs "github.com/hashicorp/raft-wal/fs"
	"github.com/stretchr/testify/require"
)

func TestPowerCutTakesBackOnlyWhatWasNotSynced(t *testing.T) {
	dir, disk := t.TempDir(), NewDisk(hclog.NewNullLogger())
	files := disk.Hooks().Segments(walfs.New())
	write := func(name, synced, unsynced string) {
		file, err := files.Create(dir, name, 0)
		require.NoError(t, err)
		defer file.Close()
		if synced != "" {
			_, err = file.WriteAt([]byte(synced), 0)
			require.NoError(t, err)
			require.NoError(t, file.Sync())
		}
		for offset := range 2 {
			_, err = file.WriteAt([]byte(unsynced), int64(2+offset))
			require.NoError(t, err)
		}
	}
	write("old", "kept", "XYZ")
	write("new", "", "XYZ")

	require.NoError(t, disk.CarryOut(LoseUnsynced))
	left, err := os.ReadFile(dir + "/old")
	require.NoError(t, err)
	require.Equal(t, "kept\x00\x00", string(left))
	require.NoFileExists(t, dir+"/new")
}
