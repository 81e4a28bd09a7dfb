// Package codestore holds one member's copies of jobs' code: a folder of archives, each named by its SHA-256. A file
// gets that name only once it is complete, verified and synced.
package codestore

import (
	"cmp"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/muster/muster/internal/jobs/codepack"
	"github.com/muster/muster/internal/util/wholefile"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	draftPattern = "draft-*"
	// syncBytes limits a draft's unsynced data, which could otherwise delay the Raft log's own syncs.
	syncBytes = 4 << 20
)

// ErrDamaged means that a copy did not match its name, and has been removed.
var ErrDamaged = errors.New("the copy on disk was damaged")

// Store is safe for concurrent use. Its methods take only codes that have passed codepack.Validate.
type Store struct {
	dir   string
	limit int64

	// mu also covers the renaming and removal of files, so that held matches the folder.
	mu   sync.Mutex
	held map[string]*archive
	// used counts the drafts too.
	used int64
}

type archive struct {
	bytes            int64
	wanted, verified time.Time
}

// Open opens a folder, which is created when it is first needed. Put keeps it within limit bytes.
func Open(dir string, limit int64) (*Store, error) {
	s := &Store{dir: dir, limit: limit, held: map[string]*archive{}}
	entries, err := os.ReadDir(dir)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	for _, entry := range entries {
		info, err := entry.Info()
		if draft, _ := filepath.Match(draftPattern, entry.Name()); draft {
			err = os.Remove(s.path(entry.Name()))
		} else if err == nil && codepack.Validate(&pb.JobCode{Sha256: entry.Name(), Bytes: 1}) == nil {
			// A submission may have been in flight when the member stopped.
			s.held[entry.Name()] = &archive{bytes: info.Size(), wanted: time.Now()}
			s.used += info.Size()
		}
		if err != nil {
			return nil, err
		}
	}
	return s, nil
}

func (s *Store) path(name string) string { return filepath.Join(s.dir, name) }

// Used is the size of all that is stored or arriving.
func (s *Store) Used() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.used
}

// Put stores what fill writes, if that is the code and check accepts it. check may be nil.
func (s *Store) Put(code *pb.JobCode, fill func(io.Writer) error, check func(io.Reader) error) error {
	return s.put(code, s.limit, fill, check)
}

// PutBeyondLimit is Put for code that has been accepted already.
func (s *Store) PutBeyondLimit(code *pb.JobCode, fill func(io.Writer) error) error {
	return s.put(code, math.MaxInt64, fill, nil)
}

func (s *Store) put(code *pb.JobCode, limit int64, fill func(io.Writer) error, check func(io.Reader) error) error {
	if err := s.reserve(code.GetBytes(), limit); err != nil {
		return err
	}
	name, err := s.write(code, fill, check)
	s.mu.Lock()
	s.used -= code.GetBytes()
	if err == nil {
		err = os.Rename(name, s.path(code.GetSha256()))
	}
	if err == nil {
		// The file is not durable until the folder is synced, so it does not count as verified yet.
		s.forget(code.GetSha256())
		s.held[code.GetSha256()] = &archive{bytes: code.GetBytes(), wanted: time.Now()}
		s.used += code.GetBytes()
	}
	s.mu.Unlock()
	if err != nil {
		_ = os.Remove(name) // if this fails, the next Open removes the draft
		return err
	}
	return s.makeDurable(code)
}

func (s *Store) reserve(bytes, limit int64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.used+bytes > limit {
		return pb.Errorf(pb.Code_CODE_NO_SPACE,
			"the code store has no room for %s: it holds %s of %s; code goes ten minutes after its job ends, "+
				"or raise --code-store-bytes",
			humanize.IBytes(uint64(bytes)), humanize.IBytes(uint64(s.used)), humanize.IBytes(uint64(limit)))
	}
	s.used += bytes
	return nil
}

// write returns the name of a synced draft.
func (s *Store) write(code *pb.JobCode, fill func(io.Writer) error,
	check func(io.Reader) error) (name string, err error) {
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return "", err
	}
	file, err := os.CreateTemp(s.dir, draftPattern)
	if err != nil {
		return "", err
	}
	defer func() { err = cmp.Or(err, file.Close()) }()
	sum := sha256.New()
	d := &draft{file: file, size: code.GetBytes()}
	if err = fill(io.MultiWriter(d, sum)); err != nil {
		return file.Name(), err
	}
	if got := hex.EncodeToString(sum.Sum(nil)); got != code.GetSha256() || d.written != d.size {
		return file.Name(), pb.Errorf(pb.Code_CODE_INVALID, "the code came as %d bytes with SHA-256 %s, not %d with %s",
			d.written, got, d.size, code.GetSha256())
	}
	if check != nil {
		err = check(io.NewSectionReader(file, 0, d.size))
	}
	return file.Name(), cmp.Or(err, file.Sync())
}

type draft struct {
	file                  *os.File
	size, written, synced int64
}

func (d *draft) Write(data []byte) (int, error) {
	if int64(len(data)) > d.size-d.written {
		return 0, pb.Errorf(pb.Code_CODE_INVALID, "the code is longer than the %d bytes announced", d.size)
	}
	n, err := d.file.Write(data)
	if d.written += int64(n); err == nil && d.written-d.synced >= syncBytes {
		d.synced, err = d.written, d.file.Sync()
	}
	return n, err
}

// makeDurable syncs the folder entry of a valid copy, and marks the copy as verified.
func (s *Store) makeDurable(code *pb.JobCode) error {
	if err := wholefile.Sync(s.dir, filepath.Dir(s.dir)); err != nil {
		return err
	}
	s.noteVerified(code)
	return nil
}

func (s *Store) noteVerified(code *pb.JobCode) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if a := s.held[code.GetSha256()]; a != nil {
		a.verified = time.Now()
	}
}

// Want postpones the code's collection, and returns when its copy was last verified as intact and durable. It returns
// the zero time if that never happened, or if there is no copy.
func (s *Store) Want(code *pb.JobCode) (verified time.Time) {
	if _, err := os.Stat(s.path(code.GetSha256())); err != nil {
		return time.Time{}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	a := s.held[code.GetSha256()]
	if a == nil || a.bytes != code.GetBytes() {
		return time.Time{}
	}
	a.wanted = time.Now()
	return a.verified
}

// Unverified opens the copy, for a reader that will verify it. It returns fs.ErrNotExist if there is none.
func (s *Store) Unverified(code *pb.JobCode) (*os.File, error) {
	s.Want(code)
	return os.Open(s.path(code.GetSha256()))
}

// Verify hashes the whole copy. It returns ErrDamaged if the hash is wrong, and fs.ErrNotExist if there is no copy.
func (s *Store) Verify(code *pb.JobCode) error {
	file, err := s.Unverified(code)
	if err != nil {
		return err
	}
	defer file.Close()
	sum := sha256.New()
	size, err := io.Copy(sum, file)
	switch {
	case err != nil || hex.EncodeToString(sum.Sum(nil)) != code.GetSha256():
		return errors.Join(ErrDamaged, err, s.discard(code.GetSha256(), file))
	case size != code.GetBytes():
		return pb.Errorf(pb.Code_CODE_INVALID, "the code %s has %d bytes, not %d",
			code.GetSha256(), size, code.GetBytes())
	case s.Want(code).IsZero():
		return s.makeDurable(code)
	}
	s.noteVerified(code)
	return nil
}

// discard removes a damaged copy, unless a valid one has already replaced it.
func (s *Store) discard(name string, damaged *os.File) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	was, _ := damaged.Stat()
	if now, err := os.Stat(s.path(name)); err != nil || !os.SameFile(was, now) {
		return nil
	}
	return s.remove(name)
}

// Collect removes the code that has not been wanted since the given time.
func (s *Store) Collect(since time.Time) (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for name, a := range s.held {
		if a.wanted.Before(since) {
			err = errors.Join(err, s.remove(name))
		}
	}
	return err
}

func (s *Store) remove(name string) error {
	if err := os.Remove(s.path(name)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("cannot remove code: %w", err)
	}
	s.forget(name)
	return nil
}

func (s *Store) forget(name string) {
	if a := s.held[name]; a != nil {
		s.used -= a.bytes
		delete(s.held, name)
	}
}
