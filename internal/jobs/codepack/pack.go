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
	"slices"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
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
	header := &tar.Header{Typeflag: tar.TypeReg, Name: name, Size: size, Mode: int64(plainMode(mode))}
	if err := w.begin(header); err != nil {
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

// maxInspectedBytes is the size of the largest job file.
const maxInspectedBytes = 1 << 20

// Options refine what Pack sends.
type Options struct {
	// Inputs are the job's. Those that lie in the code are sent whole, whatever the ignore files say.
	Inputs map[string]*pb.JobData
	// Withhold, if set, is shown each file of up to 1 MiB, and says whether to leave it out.
	Withhold func(name string, content []byte) bool
}

// Pack archives a folder's contents, or one file. In each folder, and in those above
// it in its Git repository, .amlignore or failing that .gitignore says what to
// leave out. So are .git, sockets and pipes.
func Pack(ctx context.Context, to io.Writer, source string, options Options) error {
	source, err := filepath.Abs(source)
	if err != nil {
		return err
	}
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	p := &packer{Writer: NewWriter(to), Options: options, top: filepath.Dir(source)}
	if info.IsDir() {
		err = p.tree(ctx, source)
	} else {
		err = p.entry(ctx, filepath.Base(source), info.Mode())
	}
	if err != nil {
		return err
	}
	return p.Close()
}

type packer struct {
	*Writer
	Options
	top   string
	rules *ignoreRules
	// inputs are paths below top.
	inputs []string
}

func (p *packer) local(name string) string { return filepath.Join(p.top, filepath.FromSlash(name)) }

func (p *packer) tree(ctx context.Context, source string) (err error) {
	if p.top, err = filepath.EvalSymlinks(source); err != nil {
		return err
	}
	if p.rules, err = newIgnoreRules(p.top); err != nil {
		return err
	}
	for _, input := range p.Inputs {
		// An input that is the whole code is no reason to send what the user ignores.
		name := path.Clean(input.GetPath())
		if name == "." || !filepath.IsLocal(name) {
			continue
		}
		p.inputs = append(p.inputs, name)
		if target, err := filepath.EvalSymlinks(p.local(name)); err == nil {
			if below, inside := strings.CutPrefix(target, p.top+string(filepath.Separator)); inside {
				p.inputs = append(p.inputs, filepath.ToSlash(below))
			}
		}
	}
	return p.folder(ctx, "")
}

// needed reports whether a name is an input, lies in one, or is on the way to one.
func (p *packer) needed(name string) bool {
	return slices.ContainsFunc(p.inputs, func(input string) bool {
		return strings.HasPrefix(name+"/", input+"/") || strings.HasPrefix(input, name+"/")
	})
}

func (p *packer) folder(ctx context.Context, dir string) error {
	if err := p.rules.enter(dir); err != nil {
		return err
	}
	entries, err := os.ReadDir(p.local(dir))
	if err != nil {
		return err
	}
	for _, entry := range entries {
		name := path.Join(dir, entry.Name())
		if entry.Name() == ".git" || p.rules.ignores(name, entry.IsDir()) && !p.needed(name) {
			continue
		}
		if err := p.entry(ctx, name, entry.Type()); err != nil {
			return err
		}
	}
	return nil
}

func (p *packer) entry(ctx context.Context, name string, kind fs.FileMode) error {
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
	if p.Withhold == nil || info.Size() > maxInspectedBytes {
		return p.File(name, info.Mode(), info.Size(), file)
	}
	content, err := io.ReadAll(io.LimitReader(file, info.Size()))
	if err != nil || p.Withhold(name, content) {
		return err
	}
	return p.File(name, info.Mode(), info.Size(), bytes.NewReader(content))
}
