package disk

import (
	"bytes"
	"syscall"
	"testing"

	"github.com/hashicorp/raft"
	"github.com/hashicorp/raft-wal/types"
	"github.com/stretchr/testify/require"
)

// A torn append leaves stray sectors past the log's end. Later appends stop
// short of them, and a later recovery must not read them as frames.
func TestWhatATornAppendLeftIsNeverReadAsEntries(t *testing.T) {
	const frameAlignment, sectorBytes = 8, 512
	// A value is whatever a user stored. This one reads as entries and commits.
	frames := bytes.Repeat([]byte("\x01\x00\x00\x00\x00\x00\x00\x00\x03\x00\x00\x00\x00\x00\x00\x00"), 400)
	s := newStore(t, WAL)
	appendEntries(t, s, 1, 1, 2)
	for shift := range frameAlignment {
		_, last := s.log.bounds()
		path := logFile(t, s)
		before := head(t, path)
		crashAfter(t, s, func() {
			require.NoError(t, s.Log.StoreLog(&raft.Log{Index: last + 1, Term: 2, Data: append(make([]byte, shift), frames...)}))
		})
		// Only the append's first sector is lost.
		after, at := head(t, path), 0
		for bytes.Equal(before[at:][:sectorBytes], after[at:][:sectorBytes]) {
			at += sectorBytes
		}
		writeAt(t, path, at, before[at:][:sectorBytes])

		s = mustOpen(t, Options{Dir: s.dir})
		requireBounds(t, s, 1, last)
		appendEntries(t, s, last+1, last+20, 2)
		s = reopen(t, s)
		requireBounds(t, s, 1, last+20)
		requireEntries(t, s, 1, last+20, 2)
	}
}

// Segments are allocated ahead, so this is where a real disk runs out. raft-wal
// makes the next one in the background, and only logs that it could not.
func TestNoRoomForTheNextSegmentIsNamed(t *testing.T) {
	s := newStore(t, WAL)
	require.NoError(t, s.Close())
	s = mustOpen(t, Options{Dir: s.dir, Faults: &Faults{
		Segments:  func(files types.VFS) types.VFS { return noRoomForSegments{files} },
		Intercept: func(_ Step, _ string, do func() error) error { return do() },
	}})
	require.NoError(t, s.Log.StoreLog(&raft.Log{Index: 1, Term: 2, Data: make([]byte, segmentBytes)}))

	require.ErrorIs(t, s.Log.StoreLog(&raft.Log{Index: 2, Term: 2}), syscall.ENOSPC)
	require.ErrorContains(t, <-s.Failed(), "make room")
	s = reopen(t, s)
	appendEntries(t, s, 2, 3, 2)
	requireBounds(t, reopen(t, s), 1, 3)
}

type noRoomForSegments struct{ types.VFS }

func (noRoomForSegments) Create(string, string, uint64) (types.WritableFile, error) {
	return nil, syscall.ENOSPC
}
