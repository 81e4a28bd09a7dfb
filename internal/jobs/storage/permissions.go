package storage

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"
)

// Permissions are the widest that a stored file and its folders may have, where the storage has such a thing.
type Permissions struct {
	File fs.FileMode
	// Folders are for the innermost folders of the key, from the outside in.
	Folders []fs.FileMode
}

type permissionsKey struct{}

// WithPermissions returns a context for a Put.
func WithPermissions(ctx context.Context, p Permissions) context.Context {
	return context.WithValue(ctx, permissionsKey{}, p)
}

// PermissionsOf returns what a Put must keep to. By default only the storage's own umask applies.
func PermissionsOf(ctx context.Context) Permissions {
	if p, ok := ctx.Value(permissionsKey{}).(Permissions); ok {
		return p
	}
	return Permissions{File: 0o666}
}

// Folder is one of a key's folders, and the widest permissions that it may have.
type Folder struct {
	Name string
	Mode fs.FileMode
}

// FoldersOf pairs Folders with the folders of a key, from the outside in. The storage's root is not among them.
func (p Permissions) FoldersOf(key string) (folders []Folder) {
	for _, mode := range slices.Backward(p.Folders) {
		if key = path.Dir(key); key == "." {
			break
		}
		folders = append(folders, Folder{key, mode | 0o700}) // its owner has to fill it
	}
	slices.Reverse(folders)
	return folders
}

// makeFolder makes a folder, or narrows the one that is there.
func makeFolder(root *os.Root, name string, widest fs.FileMode) error {
	if err := root.MkdirAll(path.Dir(name), 0o777); err != nil {
		return err
	}
	if err := root.Mkdir(name, widest); !errors.Is(err, fs.ErrExist) {
		return err
	}
	info, err := root.Stat(name)
	if err == nil && info.Mode().Perm()&^widest != 0 {
		// This fails if the folder is another user's, or is on a mount without modes.
		_ = root.Chmod(name, info.Mode()&^(fs.ModePerm&^widest))
	}
	return err
}
