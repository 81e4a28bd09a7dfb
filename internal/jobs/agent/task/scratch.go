package task

import (
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/muster/muster/internal/jobs/workspace"
)

// scratchRoots has, by ScratchPrefix, the one folder that holds the temporary directories
// of an agent's running tasks. A sandbox covers it, and so those of later tasks too.
var scratchRoots = struct {
	sync.Mutex
	byPrefix map[string]*scratchRoot
}{byPrefix: map[string]*scratchRoot{}}

type scratchRoot struct {
	path        string
	made, inUse int
}

// makeScratch makes the task's temporary directory. It is not in the workspace, since
// the path of a Unix socket must be short.
func (t *task) makeScratch() error {
	scratchRoots.Lock()
	defer scratchRoots.Unlock()
	root := scratchRoots.byPrefix[t.ScratchPrefix]
	if root == nil || !exists(root.path) { // a cleaner of /tmp may have taken it
		path, err := os.MkdirTemp("", t.ScratchPrefix)
		if err != nil {
			return err
		}
		root = &scratchRoot{path: path}
		scratchRoots.byPrefix[t.ScratchPrefix] = root
	}
	root.made++
	root.inUse++
	t.scratch = filepath.Join(root.path, strconv.Itoa(root.made))
	t.atEnd(func() {
		_ = workspace.RemoveTree(t.scratch)
		scratchRoots.Lock()
		defer scratchRoots.Unlock()
		if root.inUse--; root.inUse == 0 {
			_ = os.Remove(root.path) // or else the next agent does
			if scratchRoots.byPrefix[t.ScratchPrefix] == root {
				delete(scratchRoots.byPrefix, t.ScratchPrefix)
			}
		}
	})
	return os.Mkdir(t.scratch, 0o700)
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}
