// Package wholefile writes files that appear whole or not at all.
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

// DraftPrefix begins the name of a file that is still being written.
const DraftPrefix = ".muster-partial-"

// Attributes are what a file has beside its content.
type Attributes struct {
	Executable bool
	// Umask is withheld from its permissions, as the process's own is.
	Umask fs.FileMode
	// Modified is by default the time of writing.
	Modified time.Time
}

// Write gives a file its name only once write has succeeded and the file is on
// disk. It makes the folders above it.
func Write(root *os.Root, name string, attributes Attributes, write func(io.Writer) error) error {
	if err := root.MkdirAll(path.Dir(name), 0o777); err != nil {
		return err
	}
	draft, mode := path.Join(path.Dir(name), DraftPrefix+rand.Text()), fs.FileMode(0o666)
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
		_ = root.Remove(draft) // the first error says more
	}
	return err
}
