package diskfault

import (
	"errors"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"github.com/hashicorp/raft-wal/types"

	"github.com/muster/muster/internal/util/wake"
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

// faultyVFS is the file system under raft-wal. Create and Delete never wait, since raft-wal calls them
// under a mutex that its rotation contends for, which would stop the clock of a simulation.
type faultyVFS struct {
	types.VFS
	disk *Disk
}

func (v faultyVFS) Create(dir, name string, size uint64) (types.WritableFile, error) {
	d, path := v.disk, filepath.Join(dir, name)
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.full {
		return nil, noSpace(path)
	}
	file, err := v.VFS.Create(dir, name, size)
	if err != nil {
		return nil, err
	}
	d.unsynced[path] = &unsynced{created: true}
	return faultyFile{file, d, path}, nil
}

func (v faultyVFS) OpenWriter(dir, name string) (types.WritableFile, error) {
	file, err := v.VFS.OpenWriter(dir, name)
	if err != nil {
		return nil, err
	}
	return faultyFile{file, v.disk, filepath.Join(dir, name)}, nil
}

func (v faultyVFS) Delete(dir, name string) error {
	v.disk.mu.Lock()
	defer v.disk.mu.Unlock()
	if wake.Closed(v.disk.halted) {
		return nil
	}
	delete(v.disk.unsynced, filepath.Join(dir, name))
	return v.VFS.Delete(dir, name)
}

// faultyFile has one writer, which does not write while it syncs.
type faultyFile struct {
	types.WritableFile
	disk *Disk
	path string
}

func (w faultyFile) WriteAt(data []byte, offset int64) (int, error) {
	d := w.disk
	defer d.mu.Unlock()
	if err := d.enter(false); err != nil {
		return 0, err
	}
	defer d.changed.Broadcast()
	old := make([]byte, len(data))
	if _, err := w.ReadAt(old, offset); err != nil && !errors.Is(err, io.EOF) {
		return 0, err
	}
	if d.unsynced[w.path] == nil {
		d.unsynced[w.path] = &unsynced{}
	}
	d.unsynced[w.path].overwritten = append(d.unsynced[w.path].overwritten, extent{offset, old})
	if d.full {
		n, _ := w.WritableFile.WriteAt(data[:len(data)/2], offset)
		return n, noSpace(w.path)
	}
	return w.WritableFile.WriteAt(data, offset)
}

func (w faultyFile) Sync() error {
	d := w.disk
	err := d.enter(true)
	skipping := d.skipping
	d.mu.Unlock()
	if err != nil || skipping {
		return err
	}
	if err := w.WritableFile.Sync(); err != nil {
		return err
	}
	defer d.mu.Unlock()
	err = d.enter(false)
	delete(d.unsynced, w.path)
	return err
}

func (d *Disk) hasUnsyncedWrites() bool {
	for _, file := range d.unsynced {
		if len(file.overwritten) > 0 {
			return true
		}
	}
	return false
}

// halt cuts the power. Its caller holds the lock.
func (d *Disk) halt(torn bool) (err error) {
	if !wake.Closed(d.halted) {
		close(d.halted)
	}
	lost := 0
	for path, file := range d.unsynced {
		n, undoErr := file.undo(path, func() bool { return torn && rand.N(2) == 0 })
		if lost += n; !errors.Is(undoErr, fs.ErrNotExist) {
			err = errors.Join(err, undoErr)
		}
	}
	clear(d.unsynced)
	d.logger.Warn("the disk has halted", "lost_bytes", lost)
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
