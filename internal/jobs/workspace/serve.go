package workspace

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/muster/muster/internal/api/backend"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Answer lists or reads files. No path or symbolic link can escape the workspace.
func (d Dir) Answer(query *pb.FileQuery) (*pb.FileAnswer, error) {
	if query.GetQuery() == nil {
		return &pb.FileAnswer{}, nil
	}
	name := path.Clean(string(query.GetPath()))
	if !filepath.IsLocal(name) {
		return nil, pb.Errorf(pb.Code_CODE_INVALID, "the path %q leaves the job's workspace", query.GetPath())
	}
	root, err := os.OpenRoot(string(d))
	if err != nil {
		return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND, "node %s has no workspace of job %s: %s",
			query.GetNode(), query.GetJob(), cause(err))
	}
	defer root.Close()
	if list := query.GetList(); list != nil {
		l := lister{root: root, after: strings.Split(string(list.GetAfter()), "/"), page: &pb.FileAnswer{}}
		l.maxFiles, l.maxPathBytes = pageFiles, backend.ChunkBytes
		l.visit(name)
		return l.page, nil
	}
	answer, err := read(root, name, query.GetRead())
	if err != nil {
		code := pb.Code_CODE_INVALID
		if errors.Is(err, fs.ErrNotExist) {
			code = pb.Code_CODE_NOT_FOUND
		}
		return nil, pb.Errorf(code, "cannot read %q on node %s: %s", name, query.GetNode(), cause(err))
	}
	return answer, nil
}

// cause returns an error's text without the node's local paths.
func cause(err error) string {
	if pathError, ok := errors.AsType[*fs.PathError](err); ok {
		err = pathError.Err
	}
	return err.Error()
}

var errIrregular = errors.New("it is no regular file")

// open does not block if the file is a named pipe.
func open(root *os.Root, name string) (*os.File, error) {
	return root.OpenFile(name, os.O_RDONLY|syscall.O_NONBLOCK, 0)
}

// OpenRegular opens a regular file, and refuses anything else.
func OpenRegular(root *os.Root, name string) (*os.File, fs.FileInfo, error) {
	file, err := open(root, name)
	if err != nil {
		return nil, nil, err
	}
	info, err := file.Stat()
	if err == nil && !info.Mode().IsRegular() {
		err = &fs.PathError{Op: "open", Path: name, Err: errIrregular}
	}
	if err != nil {
		_ = file.Close()
		return nil, nil, err
	}
	return file, info, nil
}

func read(root *os.Root, name string, req *pb.ReadFile) (*pb.FileAnswer, error) {
	file, info, err := OpenRegular(root, name)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	data := make([]byte, max(min(int64(req.GetLength()), backend.ChunkBytes, info.Size()-req.GetOffset()), 0))
	n, err := file.ReadAt(data, req.GetOffset())
	if err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	// Stat again, so that the reader can detect a concurrent write.
	if info, err = file.Stat(); err != nil {
		return nil, err
	}
	return &pb.FileAnswer{Files: []*pb.FileInfo{describe(name, info)}, Data: data[:n]}, nil
}

func describe(name string, info fs.FileInfo) *pb.FileInfo {
	return &pb.FileInfo{
		Path: []byte(name), Size: info.Size(), ModifiedUnixNs: info.ModTime().UnixNano(),
		Executable: info.Mode()&0o100 != 0,
		Mode:       uint32(info.Mode().Perm()),
	}
}
