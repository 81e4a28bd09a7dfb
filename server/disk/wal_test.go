package disk

import (
	"os"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/hashicorp/raft-wal/metadb"
	"github.com/stretchr/testify/require"
)

// crashWhileSealing cuts the log's end, which seals the segment, and then puts
// the list of segments back as if the crash came before it was written.
func crashWhileSealing(t *testing.T, s *Store) {
	path, list := logFile(t, s), s.path(walDir, metadb.FileName)
	before := head(t, list)
	_, last := s.log.bounds()
	crashAfter(t, s, func() { require.NoError(t, s.Log.DeleteRange(last, last)) })
	next := logFile(t, s)
	require.NotEqual(t, path, next)
	require.NoError(t, os.Remove(next))
	require.NoError(t, os.WriteFile(list, before, 0o600))
}

func TestCrashWhileSealingASegment(t *testing.T) {
	for name, torn := range map[string]bool{"whole index": false, "torn index": true} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t, WAL)
			appendEntries(t, s, 1, 20, 2)
			takeSnapshot(t, s, 10, 2)
			require.NoError(t, s.Log.DeleteRange(1, 5))
			crashWhileSealing(t, s)
			if torn {
				data := head(t, logFile(t, s))
				end := len(data)
				for data[end-1] == 0 {
					end--
				}
				writeAt(t, logFile(t, s), end-40, make([]byte, 40))
			}

			s = reopen(t, s)
			appendEntries(t, s, 21, 25, 2)
			s = reopen(t, s)
			requireBounds(t, s, 6, 25)
			requireEntries(t, s, 6, 25, 2)
		})
	}
}

func TestTornAppendThatFilledASegment(t *testing.T) {
	s := newStore(t, WAL)
	path, list := logFile(t, s), s.path(walDir, metadb.FileName)
	before := head(t, list)
	crashAfter(t, s, func() {
		require.NoError(t, s.Log.StoreLog(&raft.Log{Index: 1, Term: 2, Data: make([]byte, segmentBytes)}))
	})
	if next := logFile(t, s); next != path {
		require.NoError(t, os.Remove(next))
	}
	require.NoError(t, os.WriteFile(list, before, 0o600))
	writeAt(t, path, 4096, []byte("torn"))

	s = reopen(t, s)
	appendEntries(t, s, 1, 3, 2)
	requireEntries(t, reopen(t, s), 1, 3, 2)
}

func TestDamagedFreeListIsRefused(t *testing.T) {
	s := newStore(t, WAL)
	require.NoError(t, s.Close())
	path := s.path(walDir, metadb.FileName)
	intact := head(t, path)
	for _, offset := range []int{8, boltHeaderLen + 4} { // the page's kind, and its first id
		for page := 0; page < len(intact); page += os.Getpagesize() {
			if intact[page+8] == boltFreeList {
				writeAt(t, path, page+offset, []byte{1})
			}
		}
		requireRefused(t, s.dir, ErrDamaged, metadb.FileName)
		writeAt(t, path, 0, intact)
	}
	reopen(t, s)
}
