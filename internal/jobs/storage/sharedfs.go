package storage

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/wholefile"
)

// sharedFS is a folder below host_path. No name or link leads out of host_path.
type sharedFS struct {
	root   *os.Root
	prefix string
}

// openSharedFS does not make host_path, whose absence may mean that it is not mounted.
func openSharedFS(_ context.Context, cfg Config) (Store, error) {
	root, err := os.OpenRoot(cfg.Block.GetHostPath())
	if err != nil {
		return nil, fmt.Errorf("host_path: %w", err)
	}
	return sharedFS{root, cmp.Or(cfg.Prefix(), ".")}, nil
}

func (s sharedFS) Close() error { return s.root.Close() }

func (s sharedFS) Put(ctx context.Context, key string, _ int64, from io.Reader) error {
	permissions := PermissionsOf(ctx)
	for _, folder := range permissions.FoldersOf(key) {
		if err := makeFolder(s.root, path.Join(s.prefix, folder.Name), folder.Mode); err != nil {
			return err
		}
	}
	attributes := wholefile.Attributes{Umask: fs.ModePerm &^ permissions.File}
	return wholefile.Write(s.root, path.Join(s.prefix, key), attributes, func(to io.Writer) error {
		_, err := io.CopyBuffer(struct{ io.Writer }{to}, from, make([]byte, copyBytes))
		return err
	})
}

func (s sharedFS) Get(_ context.Context, key string, to io.Writer) error {
	file, _, err := workspace.OpenRegular(s.root, path.Join(s.prefix, key))
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(to, file)
	return err
}

func (s sharedFS) List(_ context.Context, folder string) (found []Object, _ error) {
	folder = path.Join(s.prefix, folder)
	for _, file := range workspace.Walk(s.root, MaxFiles, folder) {
		if problem := file.GetProblem(); problem != "" {
			info, err := s.root.Lstat(string(file.GetPath()))
			if err == nil && !info.IsDir() && string(file.GetPath()) != folder {
				continue // someone's link, say
			}
			return nil, fmt.Errorf("cannot list %q: %s", file.GetPath(), problem)
		}
		if name, below := strings.CutPrefix(string(file.GetPath()), folder+"/"); below || folder == "." {
			found = append(found, Object{
				Name: name, Size: file.GetSize(), Stored: time.Unix(0, file.GetModifiedUnixNs()),
				Mode: fs.FileMode(file.GetMode()),
			})
		}
	}
	if len(found) > MaxFiles {
		return nil, ErrTooMany
	}
	return found, nil
}
