package clustertest

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

// This follows "A damaged member" in docs/operations.md.
func TestDamagedMemberIsRefusedAndRebuilt(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{
		"from the log":    {"--log-store", "bolt"},
		"from a snapshot": {"--log-store", "wal", "--snapshot-count", "10"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			const keys, value = 30, "a precious value"
			c := startCluster(t, 3, flags...)
			for i := range keys {
				start(t, c.muster("set", strconv.Itoa(i), value)).succeed()
			}
			c.waitConverged()
			victim := c.Others(c.leader())[0]
			require.NoError(t, victim.Terminate(testContext(t)))
			replaceInFiles(t, victim.DataDir, value, "a specious value")

			refused := run(t, victim.Command())
			require.Equal(t, 2, refused.status, "bad input")
			require.Contains(t, refused.stderr, "data directory "+victim.DataDir+": damaged")

			require.NoError(t, os.Rename(victim.DataDir, victim.DataDir+".damaged"))
			start(t, c.muster("member", "remove", victim.Name)).succeed()
			start(t, c.muster("member", "add", victim.Name, "--peer-urls", "http://"+victim.PeerAddr)).succeed()
			require.NoError(t, victim.Join())
			c.waitHealthy()
			counted := start(t, muster(t, "count", "--fixed-endpoints", "--endpoints", victim.Endpoint)).succeed()
			require.Equal(t, strconv.Itoa(keys)+"\n", counted)
			c.waitConverged()
		})
	}
}

func replaceInFiles(t *testing.T, dir, from, to string) {
	t.Helper()
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(path)
		if err != nil {
			return err
		}
		return os.WriteFile(path, bytes.ReplaceAll(content, []byte(from), []byte(to)), 0o600)
	}))
}
