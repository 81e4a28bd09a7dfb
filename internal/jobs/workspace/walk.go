package workspace

import (
	"errors"
	"io/fs"
	"math"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	pb "github.com/muster/muster/proto/muster/v1"
)

// pageFiles limits the files in a page of a list. backend.ChunkBytes limits the total length of their paths.
const pageFiles = 1000

// Walk returns the files that a download would list at or below some paths in root. It stops after most+1 files.
func Walk(root *os.Root, most int, names ...string) []*pb.FileInfo {
	l := lister{root: root, page: &pb.FileAnswer{}, maxFiles: most + 1, maxPathBytes: math.MaxInt}
	for _, name := range names {
		l.visit(name)
	}
	return l.page.Files
}

// lister walks depth first, in the order of names. fs.WalkDir would reject names that are not UTF-8.
type lister struct {
	root      *os.Root
	after     []string
	page      *pb.FileAnswer
	pathBytes int
	// The page ends at either limit.
	maxFiles, maxPathBytes int
}

func (l *lister) visit(name string) {
	parts := strings.Split(name, "/")
	done := name != "." && slices.Compare(parts, l.after) <= 0
	onTheWay := len(parts) < len(l.after) && slices.Equal(parts, l.after[:len(parts)])
	if l.page.More || done && !onTheWay {
		return
	}
	info, err := l.root.Lstat(name)
	switch {
	case errors.Is(err, fs.ErrNotExist):
		return
	case err != nil:
	case info.IsDir():
		if err = l.visitFolder(name); err == nil {
			return
		}
	case info.Mode()&fs.ModeSymlink != 0:
		// Follow a link to a file, but not to a folder, which could form a loop.
		if info, err = l.root.Stat(name); err != nil || !info.Mode().IsRegular() {
			err = errors.New("it is a link, and not a relative one to a file in the workspace")
		}
	case !info.Mode().IsRegular():
		err = errIrregular
	}
	switch {
	case done:
	case len(l.page.Files) == l.maxFiles || l.pathBytes > l.maxPathBytes:
		l.page.More = true
	case err != nil:
		l.page.Files = append(l.page.Files, &pb.FileInfo{Path: []byte(name), Problem: cause(err), Link: l.link(name)})
	default:
		l.page.Files = append(l.page.Files, describe(name, info))
	}
	l.pathBytes += len(name)
}

// link returns the target of a symbolic link, or nil. An absolute target inside the root is made relative, so that the
// link also works in another node's workspace.
func (l *lister) link(name string) []byte {
	target, err := l.root.Readlink(name)
	if err != nil {
		return nil
	}
	resolved, _ := filepath.EvalSymlinks(l.root.Name()) // a job's getcwd gives this spelling
	for _, top := range []string{l.root.Name(), resolved} {
		if path.IsAbs(top) && Within(path.Clean(target), top) {
			target, _ = filepath.Rel(path.Join(top, path.Dir(name)), target) // both paths are absolute
		}
	}
	return []byte(target)
}

func (l *lister) visitFolder(name string) error {
	folder, err := open(l.root, name)
	if err != nil {
		return err
	}
	names, err := folder.Readdirnames(0)
	_ = folder.Close()
	slices.Sort(names)
	for _, child := range names {
		l.visit(path.Join(name, child))
	}
	return err
}
