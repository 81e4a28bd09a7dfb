package codepack

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"

	"github.com/git-pkgs/gitignore"

	"github.com/muster/muster/internal/plumbing/textfile"
)

// Writer makes an archive. It records no times or owners, so the same entries
// in the same order give the same bytes.
type Writer struct {
	zipped   *gzip.Writer
	tar      *tar.Writer
	contents *contents
}

// NewWriter returns a Writer, which must be closed.
func NewWriter(to io.Writer) *Writer {
	zipped, _ := gzip.NewWriterLevel(to, gzip.BestSpeed) // only a bad level fails
	return &Writer{zipped, tar.NewWriter(zipped), newContents()}
}

func (w *Writer) begin(entry *tar.Header) error {
	if err := w.contents.admit(entry); err != nil {
		return err
	}
	return w.tar.WriteHeader(entry)
}

// File adds size bytes of content. Of the mode, only whether it is executable is kept.
func (w *Writer) File(name string, mode fs.FileMode, size int64, content io.Reader) error {
	if err := w.begin(&tar.Header{Typeflag: tar.TypeReg, Name: name, Size: size, Mode: int64(plainMode(mode))}); err != nil {
		return err
	}
	if _, err := io.CopyN(w.tar, content, size); err != nil {
		return fmt.Errorf("cannot read the %d bytes of %q: %w", size, name, err)
	}
	return nil
}

func plainMode(mode fs.FileMode) fs.FileMode {
	if mode&0o100 != 0 {
		return 0o755
	}
	return 0o644
}

// Folder adds a folder, which only an empty one needs.
func (w *Writer) Folder(name string) error {
	return w.begin(&tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755})
}

// Link adds a symbolic link.
func (w *Writer) Link(name, target string) error {
	return w.begin(&tar.Header{Typeflag: tar.TypeSymlink, Name: name, Linkname: target, Mode: 0o777})
}

// Close ends the archive.
func (w *Writer) Close() error { return errors.Join(w.tar.Close(), w.zipped.Close()) }

// Pack archives a folder's contents, or one file. In each folder .amlignore, or
// failing that .gitignore, says what to leave out. So are .git, sockets and pipes.
func Pack(ctx context.Context, to io.Writer, source string) error {
	source, err := filepath.Abs(source)
	if err != nil {
		return err
	}
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	p := packer{NewWriter(to), source, gitignore.New("")}
	if info.IsDir() {
		err = p.folder(ctx, "")
	} else {
		p.top = filepath.Dir(source)
		err = p.entry(ctx, filepath.Base(source), info.Mode())
	}
	if err != nil {
		return err
	}
	return p.Close()
}

type packer struct {
	*Writer
	top     string
	ignored *gitignore.Matcher
}

func (p packer) local(name string) string { return filepath.Join(p.top, filepath.FromSlash(name)) }

func (p packer) folder(ctx context.Context, dir string) error {
	if err := p.readIgnoreFile(dir); err != nil {
		return err
	}
	entries, err := os.ReadDir(p.local(dir))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		if entry.Name() == ".git" || p.ignored.MatchPath(name, entry.IsDir()) {
			continue
		}
		if err := p.entry(ctx, name, entry.Type()); err != nil {
			return err
		}
	}
	return nil
}

func (p packer) readIgnoreFile(dir string) error {
	for _, name := range []string{".amlignore", ".gitignore"} {
		patterns, err := textfile.Read(p.local(path.Join(dir, name)))
		if !errors.Is(err, fs.ErrNotExist) {
			p.ignored.AddPatterns(bytes.ReplaceAll(patterns, []byte("\r\n"), []byte("\n")), dir)
			return err
		}
	}
	return nil
}

func (p packer) entry(ctx context.Context, name string, kind fs.FileMode) error {
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case kind.IsDir():
		if err := p.Folder(name); err != nil {
			return err
		}
		return p.folder(ctx, name)
	case kind&fs.ModeSymlink != 0:
		target, err := os.Readlink(p.local(name))
		if err != nil {
			return err
		}
		return p.Link(name, filepath.ToSlash(target))
	case !kind.IsRegular():
		return nil
	}
	file, err := os.Open(p.local(name))
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	return p.File(name, info.Mode(), info.Size(), file)
}
