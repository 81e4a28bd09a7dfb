package agent

import (
	"context"
	"os"
	"path/filepath"
	"time"

	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/wake"
)

const (
	// aliveName is the file in a workspace whose time says when its task was last known to be running.
	aliveName   = "alive"
	alivePeriod = time.Second
)

// markAlive lets the next agent tell when this one died. A missing or old mark only makes that agent more cautious.
func (w *work) markAlive(ctx context.Context) {
	mark := filepath.Join(string(w.Workspace), aliveName)
	if w.outputs == nil || os.WriteFile(mark, nil, 0o644) != nil {
		return
	}
	for wake.After(ctx, alivePeriod) && !w.ending() {
		_ = os.Chtimes(mark, time.Time{}, time.Now())
	}
}

// doubtAfterDeath judges the files of a task that died with its agent. Even an old file is suspect if it has shrunk,
// since a stalled save or a power cut can leave it so.
func doubtAfterDeath(w workspace.Dir) func(outputs.Change) outputs.Doubt {
	mark, err := os.Stat(filepath.Join(string(w), aliveName))
	return func(file outputs.Change) outputs.Doubt {
		if err == nil && mark.ModTime().Sub(file.Modified) > writingGap {
			return outputs.SomeDoubt
		}
		return outputs.StrongDoubt
	}
}
