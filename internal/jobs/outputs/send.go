package outputs

import (
	"context"
	"errors"
	"io"
	"os"
	"sync/atomic"

	"github.com/cespare/xxhash/v2"
)

var errChanged = errors.New("it changed while it was being read")

// send stores a file as it was at one moment, or not at all.
func send(ctx context.Context, store Store, root *os.Root, name, key string, grows bool, moved func()) (version, error) {
	file, info, err := openRegular(root, name)
	if err != nil {
		return version{}, err
	}
	defer file.Close()
	permissions, err := sourcePermissions(root, name, key, info.Mode())
	if err != nil {
		return version{}, err
	}
	ctx = WithPermissions(ctx, permissions)
	s := &snapshot{file: file, version: versionOf(info), grows: grows, sum: xxhash.New()}
	if err = store.Put(ctx, key, info.Size(), io.TeeReader(s, progress{ctx, moved})); s.changed.Load() {
		err = errChanged
	}
	return s.version, err
}

func versionOf(info os.FileInfo) version { return version{info.Size(), info.ModTime().UnixNano()} }

// snapshot reads one version of a file. It withholds io.EOF unless what it gave was that.
type snapshot struct {
	file *os.File
	version
	grows bool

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
