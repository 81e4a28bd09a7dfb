// Package wholefile writes files atomically.
package wholefile

import (
	"cmp"
	"crypto/rand"
	"io"
	"io/fs"
	"os"
	"path"
	"time"
)

// DraftPrefix is the prefix of the temporary name of a file that is still being written.
const DraftPrefix = ".muster-partial-"

type Attributes struct {
	Executable bool
	// Umask is removed from the permissions, in addition to the process's umask.
	Umask fs.FileMode
	// Modified defaults to the time of writing.
	Modified time.Time
}

// Write writes a temporary file, syncs it, and renames it to name. It creates missing parent folders.
func Write(root *os.Root, name string, attributes Attributes, write func(io.Writer) error) error {
	if err := root.MkdirAll(path.Dir(name), 0o777); err != nil {
		return err
	}
	draft := path.Join(path.Dir(name), DraftPrefix+rand.Text())
	mode := fs.FileMode(0o666)
	if attributes.Executable {
		mode = 0o777
	}
	file, err := root.OpenFile(draft, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode&^attributes.Umask)
	if err != nil {
		return err
	}
	if err = write(file); err == nil {
		err = file.Sync()
	}
	if err = cmp.Or(err, file.Close()); err == nil && !attributes.Modified.IsZero() {
		err = root.Chtimes(draft, attributes.Modified, attributes.Modified)
	}
	if err == nil {
		err = root.Rename(draft, name)
	}
	if err != nil {
		_ = root.Remove(draft) // the first error is the one to report
	}
	return err
}

// Sync makes files or folders durable.
func Sync(paths ...string) error {
	for _, name := range paths {
		file, err := os.Open(name)
		if err == nil {
			err = cmp.Or(file.Sync(), file.Close())
		}
		if err != nil {
			return err
		}
	}
	return nil
}
