package disk

import (
	"errors"
	"fmt"
	"io/fs"
	"runtime/debug"
	"syscall"
)

// The reasons for rejecting a directory. Errors from Open and Failed wrap these.
var (
	ErrInUse         = errors.New("in use by another process")
	ErrNewerFormat   = errors.New("written by a newer muster")
	ErrDamaged       = errors.New("damaged")
	ErrOtherLogStore = errors.New("wrong log store")
	ErrEtcdData      = errors.New("it holds etcd's data, which muster does not read and has not touched. " +
		"To bring the data over, run etcd on this directory and muster on a new --data-dir, " +
		"then 'muster import --from ETCD_ENDPOINTS'; see docs/migrating.md")
)

var errClosed = errors.New("the data directory is closed")

func damaged(format string, args ...any) error {
	return fmt.Errorf("%w: "+format, append([]any{ErrDamaged}, args...)...)
}

// unreadable classifies a read error. It counts as damage unless it comes from the environment, such as a full disk.
func unreadable(what string, err error) error {
	for _, obstacle := range []error{ErrInUse, ErrNewerFormat, fs.ErrPermission, syscall.EROFS, syscall.ENOSPC,
		syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM} {
		if errors.Is(err, obstacle) {
			return fmt.Errorf("%s: %w", what, err)
		}
	}
	return damaged("%s: %w", what, err)
}

// explain adds the directory's name, and advice for the operator, to an error.
func (s *Store) explain(err error) error {
	advice := ""
	switch {
	case err == nil:
		return nil
	case errors.Is(err, ErrInUse):
		advice = "; stop that member or choose another --data-dir"
	case errors.Is(err, ErrNewerFormat):
		advice = "; upgrade muster on this host"
	case errors.Is(err, ErrOtherLogStore):
		advice = "; leave the flag out"
	case errors.Is(err, syscall.ENOSPC):
		advice = "; make room on that disk and start the member again"
	case errors.Is(err, ErrDamaged):
		advice = `; keep the directory, and see "A damaged member" in docs/operations.md`
	}
	return fmt.Errorf("data directory %s: %w%s", s.dir, err, advice)
}

// catchPanic runs read and turns a panic into an error. Both log stores trust their files, so corrupt bytes make them
// panic or fault in a memory map.
func catchPanic(read func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("cannot be parsed (%v)", r)
		}
	}()
	return read()
}
