package disk

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"
)

var (
	testIdentity = Identity{DataDirID: 5, ClusterID: 1<<63 + 1, MemberID: 7, Members: []Member{
		{ID: 7, Name: "a", PeerURLs: []string{"http://a:2380"}},
		{ID: 8, Name: "b", PeerURLs: []string{"http://b:2380"}},
	}}
	testConfiguration = raft.Configuration{Servers: []raft.Server{{ID: "7", Address: "a:2380"}}}
)

func eachLogStore(t *testing.T, test func(t *testing.T, s *Store)) {
	for _, kind := range []string{WAL, Bolt} {
		t.Run(kind, func(t *testing.T) { test(t, newStore(t, kind)) })
	}
}

// newStore returns an empty directory at term 9.
func newStore(t *testing.T, kind string) *Store {
	s := mustOpen(t, Options{Dir: filepath.Join(t.TempDir(), "data"), LogStore: kind, Identity: testIdentity})
	require.NoError(t, s.Stable.SetUint64(currentTermKey, 9))
	return s
}

func mustOpen(t *testing.T, opts Options) *Store {
	t.Helper()
	s, err := Open(opts)
	require.NoError(t, err)
	t.Cleanup(func() { _ = s.Close() })
	return s
}

func reopen(t *testing.T, s *Store) *Store {
	t.Helper()
	require.NoError(t, s.Close())
	return mustOpen(t, Options{Dir: s.dir})
}

// crash closes the files without raising the high-water mark.
func crash(t *testing.T, s *Store) { crashAfter(t, s, func() {}) }

// crashAfter crashes so soon after write that the mark has not caught up.
func crashAfter(t *testing.T, s *Store, write func()) {
	s.log.stopMarking()
	s.log.stopMarking = nil
	write()
	require.NoError(t, s.Close())
}

func requireRefused(t *testing.T, dir string, why error, saying string) {
	t.Helper()
	_, err := Open(Options{Dir: dir})
	require.ErrorIs(t, err, why)
	require.ErrorContains(t, err, dir)
	require.ErrorContains(t, err, saying)
}

func payload(index, term uint64) []byte {
	return fmt.Appendf(nil, "<entry %d of term %d>", index, term)
}

func appendEntries(t *testing.T, s *Store, from, to, term uint64) {
	t.Helper()
	var entries []*raft.Log
	for index := from; index <= to; index++ {
		entries = append(entries, &raft.Log{Index: index, Term: term, Data: payload(index, term)})
	}
	require.NoError(t, s.Log.StoreLogs(entries))
}

func requireBounds(t *testing.T, s *Store, first, last uint64) {
	t.Helper()
	gotFirst, err := s.Log.FirstIndex()
	require.NoError(t, err)
	gotLast, err := s.Log.LastIndex()
	require.NoError(t, err)
	require.Equal(t, [2]uint64{first, last}, [2]uint64{gotFirst, gotLast})
}

func requireEntries(t *testing.T, s *Store, from, to, term uint64) {
	t.Helper()
	for index := from; index <= to; index++ {
		var entry raft.Log
		require.NoError(t, s.Log.GetLog(index, &entry))
		entry.AppendedAt = raft.Log{}.AppendedAt
		require.Equal(t, raft.Log{Index: index, Term: term, Data: payload(index, term)}, entry)
	}
}

func startSnapshot(t *testing.T, s *Store, index, term uint64) raft.SnapshotSink {
	_, transport := raft.NewInmemTransport("")
	sink, err := s.Snapshots.Create(1, index, term, testConfiguration, 1, transport)
	require.NoError(t, err)
	_, err = io.WriteString(sink, "the state")
	require.NoError(t, err)
	return sink
}

// takeSnapshot returns the snapshot's directory.
func takeSnapshot(t *testing.T, s *Store, index, term uint64) string {
	sink := startSnapshot(t, s, index, term)
	require.NoError(t, sink.Close())
	return s.path(snapshotDir, sink.ID())
}

// logFile is the file that holds the newest entries.
func logFile(t *testing.T, s *Store) string {
	if exists(s.path(boltLogFile)) {
		return s.path(boltLogFile)
	}
	segments, err := filepath.Glob(s.path(walDir, "*.wal"))
	require.NoError(t, err)
	return segments[len(segments)-1]
}

// head returns a file's first mebibyte, which spares reading a segment's preallocated rest.
func head(t *testing.T, path string) []byte {
	f, err := os.Open(path)
	require.NoError(t, err)
	data, err := io.ReadAll(io.LimitReader(f, 1<<20))
	require.NoError(t, err)
	require.NoError(t, f.Close())
	return data
}

func writeAt(t *testing.T, path string, offset int, data []byte) {
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	_, err = f.WriteAt(data, int64(offset))
	require.NoError(t, err)
	require.NoError(t, f.Close())
}

// flip changes one bit in every copy of text; Bolt leaves old pages about.
func flip(t *testing.T, path string, text []byte) {
	data := head(t, path)
	require.True(t, bytes.Contains(data, text), "%s does not hold %q", path, text)
	flipped := bytes.Clone(text)
	flipped[len(flipped)-1] ^= 1
	writeAt(t, path, 0, bytes.ReplaceAll(data, text, flipped))
}
