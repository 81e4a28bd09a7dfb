package task

import (
	"fmt"
	"path/filepath"

	"github.com/muster/muster/internal/jobs/agent/task/sandbox"
)

// Isolation says which paths are hidden from a task's processes.
type Isolation struct {
	// Hidden are the paths that they cannot read, except for their own workspace.
	Hidden []string
	// Lacking, if set, is why this node hides nothing.
	Lacking error
}

// isolate makes the task's sandbox. On a node that can make one, no task runs without.
func (t *task) isolate() (err error) {
	if t.Isolation.Lacking != nil {
		t.notef("other jobs on %s can read this job's files: %v", t.name(), t.Isolation.Lacking)
		return nil
	}
	view := sandbox.View{
		Hide: append([]string{filepath.Dir(t.scratch)}, t.Isolation.Hidden...),
		Keep: []string{t.scratch, string(t.Workspace)},
	}
	if t.sandbox, err = sandbox.New(view); err != nil {
		return fmt.Errorf("isolate it: %w", err)
	}
	t.atEnd(t.sandbox.Close)
	return nil
}

// isolated returns a command that runs in the sandbox, in the code's folder. Every process of a task needs it.
func (t *task) isolated(command []string) []string {
	return t.sandbox.Command(t.Workspace.Code(), command)
}
