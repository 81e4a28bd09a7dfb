// Package codepack is the archive in which a job's code travels: a gzipped tar
// of files, folders and links. Packing, checking and unpacking apply the same
// rules, so an archive that a member has accepted unpacks on every node.
package codepack

import (
	"archive/tar"
	"crypto/sha256"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// MaxBytes bounds the sum of the files' sizes.
	MaxBytes = 256 << 20
	// MaxArchiveBytes leaves room for the headers of code that does not compress.
	MaxArchiveBytes = MaxBytes + 16<<20
	// maxEntries bounds the files, folders and links.
	maxEntries = 100_000

	maxPathBytes = 1024
	maxNameBytes = 255
)

// contents is what an archive has held so far.
type contents struct {
	// kinds is by the digests of the names, because a name could keep alive a header of 1 MiB.
	kinds map[[sha256.Size]byte]byte
	bytes int64
}

func newContents() *contents {
	return &contents{kinds: map[[sha256.Size]byte]byte{sha256.Sum256([]byte(".")): tar.TypeDir}}
}

func invalid(format string, args ...any) error {
	return pb.Errorf(pb.Code_CODE_INVALID, format, args...)
}

// admit applies the rules to the next entry, and cleans its name.
func (c *contents) admit(entry *tar.Header) error {
	parts := strings.Split(entry.Name, "/")
	switch {
	case !filepath.IsLocal(entry.Name) || slices.Contains(parts, ".."):
		return invalid("the name %q leaves the job's folder", entry.Name)
	case len(entry.Name) > maxPathBytes || len(entry.Linkname) > maxPathBytes ||
		slices.ContainsFunc(parts, func(part string) bool { return len(part) > maxNameBytes }):
		return invalid("the name %.80q is too long: a path may have %d bytes, and each part %d",
			entry.Name, maxPathBytes, maxNameBytes)
	}
	entry.Name = path.Clean(entry.Name)
	switch entry.Typeflag {
	case tar.TypeDir:
	case tar.TypeReg:
		if entry.Size > MaxBytes-c.bytes {
			return pb.Errorf(pb.Code_CODE_TOO_LARGE, "%q (%s) takes the code past its limit of %s",
				entry.Name, humanize.IBytes(uint64(entry.Size)), humanize.IBytes(MaxBytes))
		}
		c.bytes += entry.Size
	case tar.TypeSymlink:
		if !staysInside(entry.Name, entry.Linkname) {
			return invalid("the link %q leads to %q, which may be outside the job's folder", entry.Name, entry.Linkname)
		}
	default:
		return invalid("%q is not a file, folder or symbolic link", entry.Name)
	}
	return c.record(entry.Name, entry.Typeflag)
}

// record notes a name and the folders above it. So nothing lies below a link.
func (c *contents) record(name string, kind byte) error {
	digest := sha256.Sum256([]byte(name))
	if earlier, seen := c.kinds[digest]; seen {
		if earlier == tar.TypeDir && kind == tar.TypeDir {
			return nil
		}
		return invalid("the name %q is used twice, or for both a folder and something else", name)
	}
	if len(c.kinds) > maxEntries {
		return pb.Errorf(pb.Code_CODE_TOO_LARGE,
			"%q takes the code past its limit of %d files and folders", name, maxEntries)
	}
	c.kinds[digest] = kind
	return c.record(path.Dir(name), tar.TypeDir)
}

// staysInside allows ".." only at the front of a target, where it climbs real
// folders. Later it could undo a link: if "here" is ".", then "here/.." is outside.
func staysInside(link, target string) bool {
	descended := false
	for part := range strings.SplitSeq(target, "/") {
		if part == ".." && descended {
			return false
		}
		descended = descended || part != ".." && part != "." && part != ""
	}
	return target != "" && !path.IsAbs(target) && filepath.IsLocal(path.Join(path.Dir(link), target))
}
