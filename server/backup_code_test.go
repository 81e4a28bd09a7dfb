package server

import (
	"errors"
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/backup"
)

func (c *testCluster) saveBackup(via int) (RestoreOptions, error) {
	path := filepath.Join(c.t.TempDir(), "backup")
	_, err := backup.Save(c.ctx, c.members[via].Do, path, func(_, _ int64) {})
	return RestoreOptions{File: path}, err
}

// restoreAlone returns the new data directory.
func restoreAlone(t *testing.T, options RestoreOptions) (string, Backup) {
	config := loneConfig(t.TempDir())
	restored, _, err := Restore(config, options)
	require.NoError(t, err)
	return config.DataDir, restored
}

// awaitCode waits until every member has the code, and returns it.
func (c *testCluster) awaitCode(code string) (content []byte) {
	for _, config := range c.configs {
		require.Eventually(c.t, func() bool {
			var err error
			content, err = os.ReadFile(filepath.Join(config.DataDir, code))
			return err == nil
		}, testTimeout, testPoll)
	}
	return content
}

func requireContent(t *testing.T, want []byte, path ...string) {
	t.Helper()
	got, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func TestABackupHoldsCodeThatItsMemberHadToPull(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	code := c.queueCode(0)
	content := c.awaitCode(code)
	own := filepath.Join(c.configs[1].DataDir, code)
	for _, spoil := range []func() error{
		func() error { return os.Remove(own) },
		func() error { return os.WriteFile(own, make([]byte, len(content)), 0o600) },
	} {
		require.NoError(t, spoil())
		saved, err := c.saveBackup(1)
		require.NoError(t, err)
		dir, restored := restoreAlone(t, saved)
		require.Empty(t, restored.WithoutCode)
		requireContent(t, content, dir, code)
	}
}

func TestABackupAnswersWhileItsCodeIsSlowToGather(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	code := c.queueCode(0)
	content, own := c.awaitCode(code), filepath.Join(c.configs[0].DataDir, code)
	// Verifying a pipe takes until something is written to it.
	slow := filepath.Join(t.TempDir(), "slow")
	require.NoError(t, syscall.Mkfifo(slow, 0o600))
	require.NoError(t, errors.Join(os.Rename(own, slow+".aside"), os.Symlink(slow, own)))
	emptyPieces, path := 0, filepath.Join(t.TempDir(), "backup")
	_, err := backup.Save(c.ctx, c.members[0].Do, path, func(done, _ int64) {
		if done > 0 {
			return
		}
		if emptyPieces++; emptyPieces == 2 {
			pipe, err := os.OpenFile(slow, os.O_WRONLY, 0)
			require.NoError(t, errors.Join(err, os.Rename(slow+".aside", own)))
			_, err = pipe.Write(content)
			require.NoError(t, errors.Join(err, pipe.Close()))
		}
	})
	require.NoError(t, err)
	require.GreaterOrEqual(t, emptyPieces, 2)
	dir, _ := restoreAlone(t, RestoreOptions{File: path})
	requireContent(t, content, dir, code)
}

func TestABackupLeavesOutOnlyCodeThatNoMemberHas(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3)
		code := c.queueCode(0)
		c.awaitCode(code)
		for i := range 3 {
			c.stop(i)
		}
		loseCopy := func(i int) { require.NoError(t, os.Remove(filepath.Join(c.configs[i].DataDir, code))) }
		for i := range 2 {
			loseCopy(i)
			c.start(i)
		}
		c.persist(0, put("k", nil))
		_, err := c.saveBackup(0)
		require.ErrorContains(t, err, "start the members that are down, or cancel the job")

		loseCopy(2)
		c.start(2)
		var saved RestoreOptions
		require.Eventually(t, func() bool { saved, err = c.saveBackup(0); return err == nil }, testTimeout, testPoll)
		_, restored := restoreAlone(t, saved)
		require.Len(t, restored.WithoutCode, 1)
	})
}

func TestASurvivorsCodeIsRestoredOrReportedMissing(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	code, dataDir := c.queueCode(0), c.configs[0].DataDir
	content := c.awaitCode(code)
	require.NoError(t, c.members[0].TakeSnapshot())
	c.stop(0)
	states, err := filepath.Glob(filepath.Join(dataDir, "snapshots", "*", "state.bin"))
	require.NoError(t, err)
	bare := RestoreOptions{File: states[len(states)-1], Bare: true}
	withoutCode := func() []string {
		survivor, err := OpenSurvivor(dataDir)
		require.NoError(t, err)
		defer survivor.Close()
		return survivor.WithoutCode
	}
	dir, _ := restoreAlone(t, bare)
	requireContent(t, content, dir, code)
	require.Empty(t, withoutCode())

	require.NoError(t, os.WriteFile(filepath.Join(dataDir, code), []byte("damaged"), 0o600))
	_, restored := restoreAlone(t, bare)
	require.Len(t, restored.WithoutCode, 1)
	require.Equal(t, restored.WithoutCode, withoutCode())
}
