package backup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/muster/muster/internal/util/wholefile"
	pb "github.com/muster/muster/proto/muster/v1"
)

// maxAttempts bounds how often Save starts over.
const maxAttempts = 5

// Do runs one request on a cluster.
type Do func(context.Context, *pb.Request) (*pb.Response, error)

// Fetch passes a new backup to take, piece by piece, with the bytes that are to follow.
// A piece is empty while the member gathers the jobs' code.
func Fetch(ctx context.Context, do Do, take func(piece []byte, left int64) error) error {
	for next := (&pb.ReadBackup{}); ; {
		response, err := do(ctx, &pb.Request{Body: &pb.Request_ReadBackup{ReadBackup: next}})
		if err != nil {
			return err
		}
		piece := response.GetBackup()
		next = &pb.ReadBackup{Id: piece.GetId(), Offset: next.GetOffset() + int64(len(piece.GetData()))}
		left := piece.GetSize() - next.GetOffset()
		if err := take(piece.GetData(), left); err != nil || left <= 0 {
			return err
		}
	}
}

// Save writes a new backup to path, which is untouched until the whole of it is
// on disk and has been read back. If its member goes away, it starts over on another.
func Save(ctx context.Context, do Do, path string, progress func(done, size int64)) (File, error) {
	// Renaming would replace a device or a link, not write to it.
	if info, err := os.Lstat(path); err == nil && !info.Mode().IsRegular() {
		return File{}, fmt.Errorf("%s exists and is not a plain file; name the file to write", path)
	}
	part, err := os.CreateTemp(filepath.Dir(path), "."+filepath.Base(path)+".*.part")
	if err != nil {
		return File{}, fmt.Errorf("cannot write %s: %w", path, errors.Unwrap(err))
	}
	defer os.Remove(part.Name())
	defer part.Close()
	for attempt := 1; ; attempt++ {
		err = download(ctx, do, part, progress)
		if pb.AsError(err).GetCode() != pb.Code_CODE_NOT_FOUND || attempt == maxAttempts {
			break
		}
	}
	if err != nil {
		return File{}, err
	}
	file, err := read(part, false, func(io.Reader) error { return nil })
	if err != nil {
		return file, fmt.Errorf("the backup did not arrive whole: %w", err)
	}
	if err := os.Rename(part.Name(), path); err != nil {
		return file, err
	}
	file.Code = nil // it would be read under the old name
	return file, wholefile.Sync(filepath.Dir(path))
}

func download(ctx context.Context, do Do, to *os.File, progress func(done, size int64)) error {
	var done int64
	err := Fetch(ctx, do, func(piece []byte, left int64) error {
		n, err := to.WriteAt(piece, done)
		done += int64(n)
		progress(done, done+left)
		return err
	})
	if err != nil {
		return err
	}
	// An earlier attempt may have left more.
	return errors.Join(to.Truncate(done), to.Sync())
}
