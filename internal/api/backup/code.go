package backup

import (
	"crypto/sha256"
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"io"
	"os"

	pb "github.com/muster/muster/proto/muster/v1"
)

// codeMagic ends a backup that has code. No other ends that way, because a
// snapshot's last eight bytes begin with a zero, and padding is zeros.
var codeMagic = [8]byte([]byte("MUSTCODE"))

// archiveHeader comes before each archive.
type archiveHeader struct {
	SHA256 Digest
	Bytes  int64
}

// codeFooter says where the archives are.
type codeFooter struct {
	Start, End int64
	Magic      [8]byte
}

var (
	headerBytes = int64(binary.Size(archiveHeader{}))
	footerBytes = int64(binary.Size(codeFooter{}))
)

// Archive is the code of one or more jobs.
type Archive struct {
	Code *pb.JobCode
	// Open returns the archive's bytes, which need not have been verified.
	Open func() (io.ReadCloser, error)
}

// Copy writes the archive to w, and fails afterwards unless it matched its name.
func (a Archive) Copy(w io.Writer) error {
	content, err := a.Open()
	if err != nil {
		return err
	}
	defer content.Close()
	digest := sha256.New()
	n, err := io.Copy(io.MultiWriter(w, digest), io.LimitReader(content, a.Code.GetBytes()))
	if err == nil && (n != a.Code.GetBytes() || hex.EncodeToString(digest.Sum(nil)) != a.Code.GetSha256()) {
		err = fmt.Errorf("%w: the jobs' code %.12s does not match its SHA-256", ErrDamaged, a.Code.GetSha256())
	}
	return err
}

func (a Archive) write(w io.Writer) error {
	digest, err := hex.DecodeString(a.Code.GetSha256())
	if err != nil || len(digest) != sha256.Size {
		return fmt.Errorf("%q is not a SHA-256", a.Code.GetSha256())
	}
	if err := binary.Write(w, binary.BigEndian, archiveHeader{Digest(digest), a.Code.GetBytes()}); err != nil {
		return err
	}
	return a.Copy(w)
}

// ArchiveAt is the archive that the file at path has from offset on.
func ArchiveAt(code *pb.JobCode, path string, offset int64) Archive {
	return Archive{code, func() (io.ReadCloser, error) {
		f, err := os.Open(path)
		if err != nil {
			return nil, err
		}
		return struct {
			io.Reader
			io.Closer
		}{io.NewSectionReader(f, offset, code.GetBytes()), f}, nil
	}}
}

var errCodeMisplaced = fmt.Errorf("%w: the jobs' code is not where its footer says", ErrDamaged)

// readCode lists and verifies the archives in a file of the given size.
func readCode(f *os.File, size int64) (archives []Archive, err error) {
	footerAt := size - sha256.Size - footerBytes
	if size%blockBytes != sha256.Size || footerAt < 0 {
		return nil, nil
	}
	var footer codeFooter
	if err := binary.Read(io.NewSectionReader(f, footerAt, footerBytes), binary.BigEndian, &footer); err != nil {
		return nil, err
	}
	if footer.Magic != codeMagic {
		return nil, nil
	}
	if footer.Start < 0 || footer.Start > footer.End || footer.End > footerAt {
		return nil, errCodeMisplaced
	}
	for at := footer.Start; at < footer.End; {
		var header archiveHeader
		if at+headerBytes > footer.End {
			return nil, errCodeMisplaced
		}
		if err := binary.Read(io.NewSectionReader(f, at, headerBytes), binary.BigEndian, &header); err != nil {
			return nil, err
		}
		if at += headerBytes; header.Bytes <= 0 || header.Bytes > footer.End-at {
			return nil, errCodeMisplaced
		}
		archive := ArchiveAt(&pb.JobCode{Sha256: hex.EncodeToString(header.SHA256[:]), Bytes: header.Bytes}, f.Name(),
			at)
		if err := archive.Copy(io.Discard); err != nil {
			return nil, err
		}
		archives = append(archives, archive)
		at += header.Bytes
	}
	return archives, nil
}
