package workspace

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/muster/muster/internal/jobs/codepack"
	pb "github.com/muster/muster/proto/muster/v1"
)

type CodeSource interface {
	GetCode(ctx context.Context, job string, to io.Writer) error
}

// FetchCode downloads and unpacks the job's code into Code(), atomically. It does nothing if Code() already exists. A
// job without code gets an empty folder.
func (d Dir) FetchCode(ctx context.Context, from CodeSource, job string, code *pb.JobCode) (err error) {
	if _, err := os.Lstat(d.Code()); err == nil {
		return nil
	}
	if code == nil {
		return os.MkdirAll(d.Code(), 0o755)
	}
	drafts := d.join("arriving")
	unpacked := filepath.Join(drafts, CodeDir)
	if err := errors.Join(os.RemoveAll(drafts), os.MkdirAll(unpacked, 0o755)); err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(drafts)) }()
	archive, err := os.Create(filepath.Join(drafts, "archive"))
	if err != nil {
		return err
	}
	defer archive.Close()
	if err := from.GetCode(ctx, job, archive); err != nil {
		return fmt.Errorf("cannot fetch the job's code: %w", err)
	}
	fromStart := func() io.Reader { return io.NewSectionReader(archive, 0, codepack.MaxArchiveBytes+1) }
	if got, err := codepack.Name(fromStart()); err != nil {
		return err
	} else if got.GetSha256() != code.GetSha256() {
		return fmt.Errorf("the job's code arrived with SHA-256 %s, not %s", got.GetSha256(), code.GetSha256())
	}
	if err := codepack.Unpack(fromStart(), unpacked); err != nil {
		return fmt.Errorf("cannot unpack the job's code: %w", err)
	}
	return os.Rename(unpacked, d.Code())
}
