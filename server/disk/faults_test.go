package disk

import (
	"bytes"
	"os"
	"syscall"
	"testing"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/tools/testbed/diskfault"
)

// A torn append leaves stray sectors past the log's end. Later appends stop
// short of them, and a later recovery must not read them as frames.
func TestWhatATornAppendLeftIsNeverReadAsEntries(t *testing.T) {
	const frameAlignment = 8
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
	faults := NewFaults(hclog.NewNullLogger())
	s = mustOpen(t, Options{Dir: s.dir, Faults: faults})
	s.log.stopMarking()
	s.log.stopMarking = nil

	require.NoError(t, faults.CarryOut(diskfault.Stall))
	appended := make(chan error)
	go func() { appended <- s.Log.StoreLog(&raft.Log{Index: 1, Term: 2, Data: make([]byte, segmentBytes)}) }()
	faults.mu.Lock()
	for !faults.hasUnsyncedWrites() {
		faults.changed.Wait()
	}
	faults.full, faults.stalled = true, false
	faults.changed.Broadcast()
	faults.mu.Unlock()
	require.NoError(t, <-appended)

	require.ErrorIs(t, s.Log.StoreLog(&raft.Log{Index: 2, Term: 2}), syscall.ENOSPC)
	require.ErrorContains(t, <-s.Failed(), "make room")
	s = reopen(t, s)
	appendEntries(t, s, 2, 3, 2)
	requireBounds(t, reopen(t, s), 1, 3)
}

func TestPowerCutTakesBackOnlyWhatWasNotSynced(t *testing.T) {
	dir, faults := t.TempDir(), NewFaults(hclog.NewNullLogger())
	files := faultyVFS{&segmentFiles{}, faults}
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

	require.NoError(t, faults.CarryOut(diskfault.LoseUnsynced))
	left, err := os.ReadFile(dir + "/old")
	require.NoError(t, err)
	require.Equal(t, "kept\x00\x00", string(left))
	require.NoFileExists(t, dir+"/new")
}
