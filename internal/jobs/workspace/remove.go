package workspace

import (
	"io/fs"
	"os"
	"path/filepath"
)

// RemoveTree is os.RemoveAll for what a job has written. Jobs leave read-only
// directories, as package caches do.
func RemoveTree(root string) error {
	if os.RemoveAll(root) == nil {
		return nil
	}
	_ = filepath.WalkDir(root, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() {
			_ = os.Chmod(path, 0o700) // if it matters, the removal fails
		}
		return nil
	})
	return os.RemoveAll(root)
}
