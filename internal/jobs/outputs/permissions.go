package outputs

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

// sourcePermissions reads the permissions of a file and of its folders. Users who
// cannot enter a folder get nothing below it, so the file stays private even in a
// stored folder that cannot be narrowed.
func sourcePermissions(root *os.Root, name, key string, file fs.FileMode) (p Permissions, _ error) {
	folders := []string{path.Dir(name)}
	for folders[0] != "." {
		folders = slices.Insert(folders, 0, path.Dir(folders[0]))
	}
	reach := fs.ModePerm
	for _, folder := range folders {
		info, err := root.Stat(folder)
		if err != nil {
			return p, err
		}
		p.Folders = append(p.Folders, info.Mode()&reach)
		for _, class := range []fs.FileMode{0o070, 0o007} {
			if info.Mode()&class&0o111 == 0 {
				reach &^= class
			}
		}
	}
	// The key ends as the name does, and the folder above that part stands for the rest.
	copied := 0
	for ; name != "." && path.Base(name) == path.Base(key); name, key = path.Dir(name), path.Dir(key) {
		copied++
	}
	return Permissions{File: file & reach & 0o666, Folders: p.Folders[len(p.Folders)-copied:]}, nil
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
		_ = root.Chmod(name, info.Mode()&^(fs.ModePerm&^widest)) // it may be another user's, or on a mount without modes
	}
	return err
}
