package outputs

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// beingWritten reports whether any process has a file open for writing, which is when Linux refuses a read lease.
// It grants leases only on local file systems, and to the file's owner.
func beingWritten(file *os.File) (writing, known bool) {
	var fs unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &fs) != nil {
		return false, false
	}
	switch uint32(fs.Type) {
	case unix.NFS_SUPER_MAGIC, unix.CIFS_SUPER_MAGIC, unix.SMB2_SUPER_MAGIC: // these refuse in the same words
		return false, false
	}
	if _, err := unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_RDLCK); err != nil {
		writing = errors.Is(err, unix.EAGAIN)
		return writing, writing
	}
	_, _ = unix.FcntlInt(file.Fd(), unix.F_SETLEASE, unix.F_UNLCK) // closing the file ends it too
	return false, true
}

// history returns a number that tells a file from others that have had its name, and whether anything was done to it
// after its last write, as renaming is.
func history(file *os.File) (identity uint64, renamed bool) {
	var s unix.Statx_t
	if unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &s) != nil {
		return 0, false
	}
	nanos := func(t unix.StatxTimestamp) int64 { return t.Sec*1e9 + int64(t.Nsec) }
	// An inode's number is soon used again, but not with the same time of birth.
	return s.Ino ^ uint64(nanos(s.Btime)), nanos(s.Ctime) > nanos(s.Mtime)
}
