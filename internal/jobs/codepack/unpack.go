package codepack

import (
	"archive/tar"
	"compress/gzip"
	"errors"
	"io"
	"os"
	"path"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// maxTarBytes bounds the work that headers and padding can cause, which MaxBytes does not count.
const maxTarBytes = MaxBytes + maxEntries*(4<<10)

// Check reads a whole archive, and returns the error that Unpack would.
func Check(archive io.Reader) error {
	return scan(archive, func(*tar.Header, io.Reader) error { return nil })
}

// Unpack fills an empty folder. After an error the caller removes it.
func Unpack(archive io.Reader, dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	// Links come last. Where letter case is ignored, "A/x" could otherwise go through a link "a".
	type link struct{ name, target string }
	var links []link
	err = scan(archive, func(entry *tar.Header, content io.Reader) error {
		if entry.Typeflag == tar.TypeDir {
			return root.MkdirAll(entry.Name, 0o755)
		}
		if err := root.MkdirAll(path.Dir(entry.Name), 0o755); err != nil {
			return err
		}
		if entry.Typeflag == tar.TypeSymlink {
			// Otherwise they keep the header alive.
			links = append(links, link{strings.Clone(entry.Name), strings.Clone(entry.Linkname)})
			return nil
		}
		file, err := root.OpenFile(entry.Name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, plainMode(entry.FileInfo().Mode()))
		if err != nil {
			return err
		}
		_, err = io.Copy(file, content)
		return errors.Join(err, file.Close())
	})
	for _, link := range links {
		if err == nil {
			err = root.Symlink(link.target, link.name)
		}
	}
	return err
}

func scan(archive io.Reader, visit func(*tar.Header, io.Reader) error) error {
	unzipped, err := gzip.NewReader(archive)
	if err != nil {
		return unreadable(err)
	}
	bounded := &io.LimitedReader{R: unzipped, N: maxTarBytes}
	entries := tar.NewReader(bounded)
	seen := newContents()
	for {
		entry, err := entries.Next()
		ended := errors.Is(err, io.EOF)
		if ended {
			_, err = io.Copy(io.Discard, bounded) // gzip's checksum is at the very end
		}
		switch {
		case bounded.N == 0:
			return pb.Errorf(pb.Code_CODE_TOO_LARGE, "the code's archive unpacks to more than %d bytes", maxTarBytes)
		case err != nil:
			return unreadable(err)
		case ended:
			return nil
		case entry.Typeflag == tar.TypeXGlobalHeader: // git archive notes its commit there
			continue
		}
		if err := seen.admit(entry); err != nil {
			return err
		}
		if err := visit(entry, entries); err != nil {
			return err
		}
	}
}

func unreadable(cause error) error {
	return invalid("the code is not a complete gzipped tar archive: %v", cause)
}
