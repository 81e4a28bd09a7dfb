package agent

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

// timeToDownload is how long a workspace is kept even if it exceeds the size limit.
const timeToDownload = time.Hour

// isSpare reports whether a workspace whose job has ended can be deleted without losing the only copy of any models,
// results or outputs. The job is nil if the cluster has forgotten it.
func (d *workDir) isSpare(w workspace.Dir, job *pb.Job) bool {
	r, _ := d.record(w)
	if r.Saved || r.Superseded {
		return true
	}
	for name := range workFiles(w, job.GetSpec()) {
		if isCheckpoint(job.GetSpec(), name) || isResult(name) {
			return false
		}
	}
	return !r.Written // without the job, some of its output folders are unknown
}

// prune deletes the spare workspaces that are too old, and then the oldest until the rest fit in keepBytes. ended has
// the workspaces that their jobs no longer need, and says which of them are spare.
func (d *workDir) prune(
	ctx context.Context, keepFor time.Duration, keepBytes int64, ended map[workspace.Dir]bool,
) (removed []workspace.Dir, err error) {
	entries, err := workspace.List(d.path)
	if err != nil {
		return nil, err
	}
	type idle struct {
		dir workspace.Dir
		age time.Duration
	}
	var candidates []idle
	for _, entry := range entries {
		if spare, unneeded := ended[entry.Dir]; d.used(entry.Dir) || !unneeded {
			touch(entry.Dir) // its age counts from when it was last needed
		} else if info, err := os.Stat(string(entry.Dir)); err == nil && spare {
			candidates = append(candidates, idle{entry.Dir, time.Since(info.ModTime())})
		}
	}
	slices.SortFunc(candidates, func(a, b idle) int { return cmp.Compare(a.age, b.age) })
	var total int64
	for _, w := range candidates {
		if total <= keepBytes {
			total += size(ctx, string(w.dir))
		}
		if w.age > keepFor || total > keepBytes && w.age > timeToDownload {
			if failure := d.discard(w.dir); failure != nil {
				err = errors.Join(err, failure)
			} else {
				removed = append(removed, w.dir)
			}
		}
	}
	return removed, errors.Join(err, d.emptyTrash())
}

// size adds up the sizes of the readable files in a tree. It follows no link.
func size(ctx context.Context, root string) (bytes int64) {
	_ = filepath.WalkDir(root, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil && entry.Type().IsRegular() {
			if info, err := entry.Info(); err == nil {
				bytes += info.Size()
			}
		}
		return ctx.Err()
	})
	return bytes
}

func (d *workDir) emptyTrash() error {
	trash := filepath.Join(d.path, trashName)
	entries, err := os.ReadDir(trash)
	for _, entry := range entries {
		err = errors.Join(err, workspace.RemoveTree(filepath.Join(trash, entry.Name())))
	}
	return err
}
