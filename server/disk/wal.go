package disk

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/hashicorp/go-hclog"
	wal "github.com/hashicorp/raft-wal"
	walfs "github.com/hashicorp/raft-wal/fs"
	"github.com/hashicorp/raft-wal/metadb"
	"github.com/hashicorp/raft-wal/segment"
	"github.com/hashicorp/raft-wal/types"

	"github.com/muster/muster/internal/util/wholefile"
)

// segmentBytes is preallocated for each segment. Compaction frees whole segments.
const segmentBytes = 32 << 20

func createWAL(dir string, segmentSize int) error {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	log, err := wal.Open(dir, wal.WithSegmentSize(segmentSize), wal.WithLogger(hclog.NewNullLogger()))
	if err != nil {
		return err
	}
	return log.Close()
}

// openWAL opens a log that must already exist.
func openWAL(dir string, logger hclog.Logger, faults *Faults) (rawLog, error) {
	var files types.VFS = &segmentFiles{}
	if faults != nil {
		files = faults.Segments(files)
	}
	var log *wal.WAL
	meta := &metadb.BoltMetaDB{}
	rotated := &rotation{VFS: files, MetaStore: meta}
	err := catchPanic(func() error {
		// Without its list of segments, raft-wal would start a new log and delete all the segment files.
		if err := checkBolt(filepath.Join(dir, metadb.FileName)); err != nil {
			return fmt.Errorf("%s: %w", metadb.FileName, err)
		}
		state, err := meta.Load(dir)
		if err != nil {
			return err
		}
		if err := checkSegments(dir, state); err != nil {
			return err
		}
		if err := recoverTail(dir, meta, state); err != nil {
			return err
		}
		log, err = wal.Open(dir, wal.WithMetaStore(rotated), wal.WithLogger(logger),
			wal.WithSegmentSize(faults.segmentBytes()),
			wal.WithSegmentFiler(segment.NewFiler(dir, rotated)))
		return err
	})
	if err != nil {
		_ = meta.Close()
		return nil, unreadable(walDir, err)
	}
	return rotatingLog{log, rotated}, nil
}

// checkSegments looks for damage to the list of segments, which has no checksum, before raft-wal deletes the files that
// are not listed. A file may be unlisted because its deletion was interrupted, but then it is older than the tail.
func checkSegments(dir string, state types.PersistentState) error {
	if len(state.Segments) == 0 {
		return fmt.Errorf("%s lists no segments", metadb.FileName)
	}
	files, err := segment.NewFiler(dir, walfs.New()).List()
	if err != nil {
		return err
	}
	tail := state.Segments[len(state.Segments)-1]
	intact := tail.SealTime.IsZero() && tail.ID+1 == state.NextSegmentID
	for id, baseIndex := range files {
		intact = intact && (id < tail.ID || id == tail.ID && baseIndex == tail.BaseIndex)
	}
	if !intact {
		return fmt.Errorf("%s does not match the segment files", metadb.FileName)
	}
	return nil
}

// recoverTail completes what a crash left unfinished in the last segment.
//
// An append that was written but not synced is still in the page cache, and raft will treat it as durable, so it is
// synced here.
//
// raft-wal seals a segment in two steps: it appends an index to the file, and
// then lists a new tail. After a crash between them it refuses every append.
func recoverTail(dir string, meta types.MetaStore, state types.PersistentState) error {
	tail := &state.Segments[len(state.Segments)-1]
	path := filepath.Join(dir, segment.FileName(*tail))
	if !exists(path) {
		return nil // listed but not yet created; if it was lost, the high-water mark detects that
	}
	if err := wholefile.Sync(path, dir); err != nil {
		return err
	}
	writer, err := segment.NewFiler(dir, walfs.New()).RecoverTail(*tail)
	if err != nil {
		return err
	}
	defer func() { _ = writer.Close() }()
	sealed, indexStart, err := writer.Sealed()
	if err != nil || !sealed {
		return err
	}
	last := writer.LastIndex()
	if last == 0 {
		return os.Remove(path) // its only append was torn
	}
	if err := rewriteIndex(path, writer.(*segment.Writer), tail, indexStart); err != nil {
		return err
	}
	now := time.Now()
	tail.SealTime, tail.MaxIndex, tail.IndexStart = now, last, indexStart
	state.Segments = append(state.Segments, types.SegmentInfo{
		ID: state.NextSegmentID, BaseIndex: last + 1, MinIndex: last + 1,
		Codec: tail.Codec, SizeLimit: tail.SizeLimit, CreateTime: now,
	})
	state.NextSegmentID++
	return meta.CommitState(state)
}

// rewriteIndex writes a segment's index again from the entries that were
// recovered, since the append that carried it may be torn.
func rewriteIndex(path string, writer *segment.Writer, info *types.SegmentInfo, indexStart uint64) error {
	var index []byte
	for i := info.MinIndex; i <= writer.LastIndex(); i++ {
		offset, err := writer.OffsetForFrame(i)
		if err != nil {
			return err
		}
		index = binary.LittleEndian.AppendUint32(index, offset)
	}
	f, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	_, err = f.WriteAt(index, int64(indexStart+4*(info.MinIndex-info.BaseIndex)))
	return errors.Join(err, f.Sync(), f.Close())
}
