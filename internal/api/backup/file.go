// Package backup is the file that "muster snapshot save" and "etcdctl snapshot
// save" write, and the fetching of one from a cluster. The file is:
//
//	a snapshot of the state machine
//	for each archive of jobs' code: its SHA-256, its size, its bytes
//	zeros
//	if there is code, a footer: the offsets at which the code starts and ends, "MUSTCODE"
//	the SHA-256 of all that
//
// Sizes and offsets are big-endian and have 64 bits. The zeros put the last
// SHA-256 at a multiple of 512 bytes, because etcdctl keeps only a file whose size
// has that form. A reader that knows nothing of code stops at the snapshot's end,
// so the code needs no new format version.
package backup

import (
	"bytes"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
)

const blockBytes = 512

// Digest is the checksum that ends a backup.
type Digest = [sha256.Size]byte

// ErrDamaged is in the chain of Read's error if the file is a backup, but not as it was saved.
var ErrDamaged = errors.New("damaged")

var errEtcd = errors.New("it is a database of etcd's, which muster does not read. Restore it with etcdutl, " +
	"start etcd on the result, and copy it over with 'muster import --from ETCD_ENDPOINTS'; see docs/migrating.md")

type counter int64

func (c *counter) Write(p []byte) (int, error) {
	*c += counter(len(p))
	return len(p), nil
}

func padding(size int64) int64 { return -size & (blockBytes - 1) }

// SnapshotSize is how many bytes save writes.
func SnapshotSize(save func(io.Writer) error) (int64, error) {
	var size counter
	err := save(&size)
	return int64(size), err
}

// Size is how many bytes Write would write, given the size of the snapshot.
func Size(snapshot int64, code ...Archive) int64 {
	size := snapshot
	for _, archive := range code {
		size += headerBytes + archive.Code.GetBytes()
	}
	if len(code) > 0 {
		size += footerBytes
	}
	return size + padding(size) + sha256.Size
}

// Write makes a backup of the snapshot that save writes, and of its jobs' code.
func Write(w io.Writer, save func(io.Writer) error, code ...Archive) error {
	var size counter
	digest := sha256.New()
	out := io.MultiWriter(w, digest, &size)
	if err := save(out); err != nil {
		return err
	}
	codeStart := int64(size)
	for _, archive := range code {
		if err := archive.write(out); err != nil {
			return err
		}
	}
	var footer []byte
	if len(code) > 0 {
		// Its size is fixed.
		footer, _ = binary.Append(nil, binary.BigEndian, codeFooter{codeStart, int64(size), codeMagic})
	}
	zeros := make([]byte, padding(int64(size)+int64(len(footer))))
	if _, err := out.Write(append(zeros, footer...)); err != nil {
		return err
	}
	_, err := w.Write(digest.Sum(nil))
	return err
}

// File describes a backup that has been read.
type File struct {
	Size   int64
	Digest Digest
	// Code has been verified, and is read from the file again when it is opened.
	Code []Archive
}

// Read checks a backup, and then has load read its snapshot. With bare set it
// does without the SHA-256, which a snapshot out of a data directory lacks; the
// checksums of the snapshot and of each archive still hold.
func Read(path string, bare bool, load func(io.Reader) error) (File, error) {
	f, err := os.Open(path)
	if err != nil {
		return File{}, err
	}
	defer f.Close()
	file, err := read(f, bare, load)
	if err != nil {
		return File{}, fmt.Errorf("%s: %w", path, err)
	}
	return file, nil
}

func read(f *os.File, bare bool, load func(io.Reader) error) (File, error) {
	info, err := f.Stat()
	if err != nil {
		return File{}, err
	}
	if !info.Mode().IsRegular() {
		return File{}, errors.New("it is not a file")
	}
	if err := recognize(f); err != nil {
		return File{}, err
	}
	file := File{Size: info.Size()}
	if file.Digest, err = checksum(f, file.Size, bare); err != nil {
		return file, err
	}
	if file.Code, err = readCode(f, file.Size); err != nil {
		return file, err
	}
	return file, load(io.NewSectionReader(f, 0, file.Size))
}

// recognize names the files that are likely to be mistaken for a backup.
func recognize(f io.ReaderAt) error {
	const boltMagic, boltMagicAt = 0xED0CDAED, 16
	var head [boltMagicAt + 4]byte
	switch n, err := f.ReadAt(head[:], 0); {
	case err != nil && !errors.Is(err, io.EOF):
		return err
	case n == 0:
		return errors.New("it is empty")
	case bytes.HasPrefix(head[:], []byte("MUSTSNAP")):
		return nil
	case binary.LittleEndian.Uint32(head[boltMagicAt:]) == boltMagic:
		return errEtcd
	case bytes.HasPrefix(head[:], []byte("\x1f\x8b")):
		return errors.New("it is compressed; run gunzip on it first")
	}
	return errors.New("it is not a muster snapshot, or its first bytes are damaged")
}

func checksum(f io.ReaderAt, size int64, bare bool) (Digest, error) {
	covered := size
	if !bare {
		if covered -= sha256.Size; covered%blockBytes != 0 {
			return Digest{}, fmt.Errorf("%w: it has no SHA-256 at its end, so it was cut short, "+
				"unless it is a data directory's state.bin, which needs --skip-hash-check", ErrDamaged)
		}
	}
	digest := sha256.New()
	if _, err := io.Copy(digest, io.NewSectionReader(f, 0, covered)); err != nil {
		return Digest{}, err
	}
	found := Digest(digest.Sum(nil))
	if bare {
		return found, nil
	}
	var stored Digest
	if _, err := f.ReadAt(stored[:], covered); err != nil {
		return found, err
	}
	if stored != found {
		return found, fmt.Errorf("%w: its SHA-256 does not match", ErrDamaged)
	}
	return found, nil
}
