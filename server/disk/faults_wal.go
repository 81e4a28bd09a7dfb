package disk

import (
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"github.com/hashicorp/raft-wal/types"
)

// sectorBytes is what a disk writes whole or not at all.
const sectorBytes = 512

// unsynced is what a power cut would take from one file. Writes go to the real
// file at once, so that a plain kill keeps them, as the page cache would.
type unsynced struct {
	// created says that even the file's name is not durable.
	created     bool
	overwritten []extent
}

type extent struct {
	offset int64
	data   []byte
}

// faultyVFS is the file system under raft-wal.
type faultyVFS struct {
	types.VFS
	faults *Faults
}

func (v faultyVFS) Create(dir, name string, size uint64) (types.WritableFile, error) {
	f, path := v.faults, filepath.Join(dir, name)
	f.enter(false)
	defer f.mu.Unlock()
	if f.full {
		return nil, noSpace(path)
	}
	file, err := v.VFS.Create(dir, name, size)
	if err != nil {
		return nil, err
	}
	f.unsynced[path] = &unsynced{created: true}
	return faultyFile{file, f, path}, nil
}

func (v faultyVFS) OpenWriter(dir, name string) (types.WritableFile, error) {
	file, err := v.VFS.OpenWriter(dir, name)
	if err != nil {
		return nil, err
	}
	return faultyFile{file, v.faults, filepath.Join(dir, name)}, nil
}

func (v faultyVFS) Delete(dir, name string) error {
	v.faults.enter(true)
	delete(v.faults.unsynced, filepath.Join(dir, name))
	v.faults.mu.Unlock()
	return v.VFS.Delete(dir, name)
}

// faultyFile has one writer, which does not write while it syncs.
type faultyFile struct {
	types.WritableFile
	faults *Faults
	path   string
}

func (w faultyFile) WriteAt(data []byte, offset int64) (int, error) {
	f := w.faults
	f.enter(false)
	defer f.mu.Unlock()
	defer f.changed.Broadcast()
	old := make([]byte, len(data))
	if _, err := w.ReadAt(old, offset); err != nil && !errors.Is(err, io.EOF) {
		return 0, err
	}
	if f.unsynced[w.path] == nil {
		f.unsynced[w.path] = &unsynced{}
	}
	f.unsynced[w.path].overwritten = append(f.unsynced[w.path].overwritten, extent{offset, old})
	if f.full {
		n, _ := w.WritableFile.WriteAt(data[:len(data)/2], offset)
		return n, noSpace(w.path)
	}
	return w.WritableFile.WriteAt(data, offset)
}

func (w faultyFile) Sync() error {
	f := w.faults
	f.enter(true)
	skipping := f.skipping
	f.mu.Unlock()
	if skipping {
		return nil
	}
	if err := w.WritableFile.Sync(); err != nil {
		return err
	}
	f.enter(false)
	defer f.mu.Unlock()
	delete(f.unsynced, w.path)
	return nil
}

func (f *Faults) hasUnsyncedWrites() bool {
	for _, file := range f.unsynced {
		if len(file.overwritten) > 0 {
			return true
		}
	}
	return false
}

// halt cuts the power. Its caller holds the lock.
func (f *Faults) halt(torn bool) (err error) {
	f.halted = true
	lost := 0
	for path, file := range f.unsynced {
		n, undoErr := file.undo(path, func() bool { return torn && rand.N(2) == 0 })
		if lost += n; !errors.Is(undoErr, fs.ErrNotExist) {
			err = errors.Join(err, undoErr)
		}
	}
	clear(f.unsynced)
	f.logger.Warn("the disk has halted", "lost_bytes", lost)
	return err
}

// undo takes back each sector's writes, and the file's name, unless lucky.
func (u *unsynced) undo(path string, lucky func() bool) (lost int, err error) {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	kept := map[int64]bool{}
	for _, old := range slices.Backward(u.overwritten) {
		for len(old.data) > 0 {
			sector, n := old.offset/sectorBytes, min(len(old.data), int(sectorBytes-old.offset%sectorBytes))
			if _, drawn := kept[sector]; !drawn {
				kept[sector] = lucky()
			}
			if !kept[sector] {
				if _, err := file.WriteAt(old.data[:n], old.offset); err != nil {
					return lost, err
				}
				lost += n
			}
			old = extent{old.offset + int64(n), old.data[n:]}
		}
	}
	if u.created && !lucky() {
		return lost, os.Remove(path)
	}
	return lost, nil
}
