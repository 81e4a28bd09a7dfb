package outputs

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"

	"github.com/muster/muster/internal/jobs/storage"
)

var errChanged = errors.New("it changed while it was being read")

func versionOf(info os.FileInfo) version { return version{info.Size(), info.ModTime().UnixNano()} }

// snapshot reads one version of a file. It returns io.EOF only if all that it has read belongs to that version.
type snapshot struct {
	file *os.File
	version
	grows bool
	moved func()

	offset  int64
	sum     *xxhash.Digest
	changed atomic.Bool
}

func (s *snapshot) Read(into []byte) (int, error) {
	// A large checkpoint is given up as soon as it changes.
	if s.offset == s.Size || !s.grows {
		if err := s.verify(); err != nil {
			return 0, err
		}
	}
	if s.offset == s.Size {
		return 0, io.EOF
	}
	n, err := s.file.ReadAt(into[:min(int64(len(into)), s.Size-s.offset)], s.offset)
	s.offset += int64(n)
	s.moved()
	if s.grows {
		_, _ = s.sum.Write(into[:n])
	}
	if errors.Is(err, io.EOF) {
		s.changed.Store(true)
		err = errChanged
	}
	return n, err
}

func (s *snapshot) verify() error {
	info, err := s.file.Stat()
	if err != nil {
		return err
	}
	if versionOf(info) == s.version {
		return nil
	}
	if s.grows {
		again := xxhash.New()
		if _, err := io.Copy(again, io.NewSectionReader(s.file, 0, s.Size)); err != nil {
			return err
		}
		if again.Sum64() == s.sum.Sum64() {
			return nil
		}
	}
	s.changed.Store(true)
	return errChanged
}

// sourcePermissions reads the permissions of a file and of its folders. Users who
// cannot enter a folder get nothing below it, so the file stays private even in a
// stored folder that cannot be narrowed.
func sourcePermissions(root *os.Root, name, key string, file fs.FileMode) (p storage.Permissions, _ error) {
	folders := []string{path.Dir(name)}
	for folders[0] != "." {
		folders = slices.Insert(folders, 0, path.Dir(folders[0]))
	}
	reach := fs.ModePerm
	for _, folder := range folders {
		info, err := root.Stat(folder)
		if err != nil {
			return p, err
		}
		p.Folders = append(p.Folders, info.Mode()&reach)
		for _, class := range []fs.FileMode{0o070, 0o007} {
			if info.Mode()&class&0o111 == 0 {
				reach &^= class
			}
		}
	}
	// The key ends as the name does, and the folder above that part stands for the rest.
	copied := 0
	for ; name != "." && path.Base(name) == path.Base(key); name, key = path.Dir(name), path.Dir(key) {
		copied++
	}
	return storage.Permissions{File: file & reach & 0o666, Folders: p.Folders[len(p.Folders)-copied:]}, nil
}
