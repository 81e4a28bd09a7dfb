package disk

import (
	"bytes"
	"errors"
	"io"
	"sync/atomic"

	"github.com/hashicorp/raft"
	walfs "github.com/hashicorp/raft-wal/fs"
	"github.com/hashicorp/raft-wal/types"
)

// segmentFiles is raft-wal's own file system, except that a reopened tail segment is wrapped in reopenedTail.
type segmentFiles struct{ walfs.FS }

func (s *segmentFiles) OpenWriter(dir, name string) (types.WritableFile, error) {
	file, err := s.FS.OpenWriter(dir, name)
	if err != nil {
		return nil, err
	}
	return &reopenedTail{WritableFile: file}, nil
}

// reopenedTail zeroes what a torn append left past the log's end. raft-wal only overwrites part of it, and after the
// next restart would parse the remainder as frames.
//
// It does so at the first append, which shows where the log ends and happens only after the log has been verified.
type reopenedTail struct {
	types.WritableFile
	erased bool
}

func (t *reopenedTail) WriteAt(data []byte, offset int64) (int, error) {
	if !t.erased {
		if err := t.eraseFrom(offset); err != nil {
			return 0, err
		}
		t.erased = true
	}
	return t.WritableFile.WriteAt(data, offset)
}

func (t *reopenedTail) eraseFrom(offset int64) error {
	const chunkBytes = 256 << 10
	chunk, zeros, dirty := make([]byte, chunkBytes), make([]byte, chunkBytes), false
	for ; ; offset += chunkBytes {
		n, err := t.ReadAt(chunk, offset)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		}
		if !bytes.Equal(chunk[:n], zeros[:n]) {
			if _, err := t.WritableFile.WriteAt(zeros[:n], offset); err != nil {
				return err
			}
			dirty = true
		}
		if n < chunkBytes {
			break
		}
	}
	if !dirty {
		return nil
	}
	return t.Sync()
}

// rotation records why the next segment could not be created. raft-wal rotates in the background, and later appends
// learn only that the last segment is sealed.
type rotation struct {
	types.VFS
	types.MetaStore
	failure atomic.Pointer[error]
}

func (r *rotation) note(err error) error {
	if err != nil {
		r.failure.Store(&err)
	}
	return err
}

func (r *rotation) Create(dir, name string, size uint64) (types.WritableFile, error) {
	file, err := r.VFS.Create(dir, name, size)
	return file, r.note(err)
}

func (r *rotation) CommitState(state types.PersistentState) error {
	return r.note(r.MetaStore.CommitState(state))
}

type rotatingLog struct {
	rawLog
	rotation *rotation
}

func (l rotatingLog) StoreLogs(entries []*raft.Log) error {
	err := l.rawLog.StoreLogs(entries)
	if cause := l.rotation.failure.Load(); cause != nil && errors.Is(err, types.ErrSealed) {
		return *cause
	}
	return err
}
