package disk

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestEverythingSurvivesReopening(t *testing.T) {
	eachLogStore(t, func(t *testing.T, s *Store) {
		appendEntries(t, s, 1, 20, 2)
		takeSnapshot(t, s, 10, 2)
		require.NoError(t, s.Log.DeleteRange(1, 5))
		require.NoError(t, s.Stable.Set([]byte("LastVoteCand"), []byte("b")))
		require.NoError(t, s.Close())

		s = mustOpen(t, Options{Dir: s.dir, Identity: Identity{ClusterID: 99}})
		require.Equal(t, testIdentity, s.Identity)
		requireBounds(t, s, 6, 20)
		requireEntries(t, s, 6, 20, 2)
		vote, err := s.Stable.Get([]byte("LastVoteCand"))
		require.NoError(t, err)
		require.Equal(t, "b", string(vote))
		term, err := s.Stable.GetUint64(currentTermKey)
		require.NoError(t, err)
		require.EqualValues(t, 9, term)
		require.True(t, s.Log.(raft.MonotonicLogStore).IsMonotonic())
	})
}

func TestDirectoryInUse(t *testing.T) {
	s := newStore(t, WAL)
	requireRefused(t, s.dir, ErrInUse, "another --data-dir")
	requireRefused(t, s.dir, ErrInUse, "in use") // the refusal did not release the lock
	reopen(t, s)
}

func TestLogStoreIsFixedAtCreation(t *testing.T) {
	s := newStore(t, Bolt)
	require.NoError(t, s.Close())
	_, err := Open(Options{Dir: s.dir, LogStore: WAL})
	require.ErrorIs(t, err, ErrOtherLogStore)
	require.ErrorContains(t, err, "made with --log-store=bolt")
	_, err = Open(Options{Dir: s.dir, LogStore: "tape"})
	require.ErrorContains(t, err, `no log store "tape"`)

	require.DirExists(t, newStore(t, "").path(walDir))
}

func TestIdentityIsChecked(t *testing.T) {
	s := newStore(t, Bolt)
	require.NoError(t, s.Close())
	path := s.path(identityFile)
	intact := head(t, path)
	for i := range intact {
		require.NoError(t, os.WriteFile(path, intact[:i], 0o600))
		requireRefused(t, s.dir, ErrDamaged, identityFile)
		writeAt(t, path, 0, intact)
		writeAt(t, path, i, []byte{intact[i] ^ 2})
		requireRefused(t, s.dir, ErrDamaged, identityFile)
	}

	newer := appendTrailer(fmt.Appendf(nil, recordHeader+"not JSON at all\n", formatVersion+1))
	require.NoError(t, os.WriteFile(path, newer, 0o600))
	requireRefused(t, s.dir, ErrNewerFormat, "format 2")
}

func TestMissingAndEmptiedFiles(t *testing.T) {
	for _, c := range []struct{ kind, file, saying string }{
		{WAL, identityFile, identityFile},
		{WAL, voteFile, voteFile},
		{WAL, "wal/wal-meta.db", "wal-meta.db"},
		{WAL, "wal/00000000000000000001-0000000000000000.wal", "had reached entry 3"},
		{Bolt, boltLogFile, boltLogFile},
	} {
		t.Run(c.file, func(t *testing.T) {
			s := newStore(t, c.kind)
			appendEntries(t, s, 1, 3, 2)
			require.NoError(t, s.Close())
			path, aside := s.path(c.file), filepath.Join(t.TempDir(), "aside")
			require.NoError(t, os.Rename(path, aside))
			requireRefused(t, s.dir, ErrDamaged, c.saying)
			require.NoError(t, os.WriteFile(path, nil, 0o600))
			requireRefused(t, s.dir, ErrDamaged, c.saying)

			require.NoError(t, os.Rename(aside, path))
			requireEntries(t, reopen(t, s), 1, 3, 2) // being refused destroyed nothing
		})
	}
}

func TestEtcdDirectoryIsRefusedUntouched(t *testing.T) {
	for _, part := range []string{"wal", "snap"} { // with --wal-dir, etcd leaves only snap here
		dir := t.TempDir()
		require.NoError(t, os.MkdirAll(filepath.Join(dir, "member", part), 0o700))
		_, err := Open(Options{Dir: dir})
		require.ErrorContains(t, err, "muster import --from")
		entries, err := os.ReadDir(dir)
		require.NoError(t, err)
		require.Len(t, entries, 1)
	}
}

func TestDamagedVotes(t *testing.T) {
	for _, text := range []string{`"CurrentTerm":9`, string(votesKey)} {
		s := newStore(t, Bolt)
		require.NoError(t, s.Close())
		flip(t, s.path(voteFile), []byte(text))
		requireRefused(t, s.dir, ErrDamaged, voteFile)
	}
}

func TestVotesOlderThanTheLog(t *testing.T) {
	s := newStore(t, WAL)
	appendEntries(t, s, 1, 3, 10)
	require.NoError(t, s.Close())
	requireRefused(t, s.dir, ErrDamaged, "at term 9 but the log had reached term 10")
}

func requireBootstraps(t *testing.T, s *Store) {
	t.Helper()
	config := raft.DefaultConfig()
	config.LocalID = "7"
	_, transport := raft.NewInmemTransport("")
	require.NoError(t, raft.BootstrapCluster(config, s.Log, s.Stable, s.Snapshots, transport, testConfiguration))
	s = reopen(t, s)
	err := raft.BootstrapCluster(config, s.Log, s.Stable, s.Snapshots, transport, testConfiguration)
	require.ErrorIs(t, err, raft.ErrCantBootstrap)
}

func TestCrashDuringSetUp(t *testing.T) {
	steps := []string{draftFile, voteFile, boltLogFile, "wal/wal-meta.db.tmp"}
	for done := range len(steps) + 1 {
		dir := t.TempDir()
		for _, name := range steps[:done] {
			path := filepath.Join(dir, name)
			require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
			require.NoError(t, os.WriteFile(path, []byte("half writ"), 0o600))
		}
		s := mustOpen(t, Options{Dir: dir, Identity: testIdentity})
		require.Equal(t, testIdentity, s.Identity)
		requireBootstraps(t, s)
	}
}

func TestCrashDuringBootstrap(t *testing.T) {
	eachLogStore(t, func(t *testing.T, s *Store) {
		require.NoError(t, s.Stable.SetUint64(currentTermKey, 1))
		crash(t, s)
		requireBootstraps(t, reopen(t, s))
	})
}
