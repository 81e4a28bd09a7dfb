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

// timeToDownload is how long a workspace is kept, whatever its size.
const timeToDownload = time.Hour

// value is what deleting a workspace would lose.
type value int

const (
	// needed: its job may yet want its files, or its copy to storage is owed.
	needed value = iota
	// onlyCopy: it has models or outputs that are nowhere else.
	onlyCopy
	spare
)

// valueOf is for a workspace whose job has ended, with no copy left to make. The job is nil if it is forgotten.
func (d *workDir) valueOf(w workspace.Dir, job *pb.Job) value {
	r, _ := d.record(w)
	if r.Saved {
		return spare
	}
	if r.Written || r.Owed {
		return onlyCopy
	}
	if r.Attempt == 0 {
		for name := range workFiles(w, job.GetSpec()) {
			if isCheckpoint(job.GetSpec(), name) {
				return onlyCopy
			}
		}
	}
	return spare
}

// prune deletes the idle workspaces that are too old, and the oldest spare ones until the rest of those fit in
// keepBytes. It keeps those that worth does not list.
func (d *workDir) prune(
	ctx context.Context, keepFor time.Duration, keepBytes int64, worth map[workspace.Dir]value,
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
		if d.used(entry.Dir) || worth[entry.Dir] == needed {
			touch(entry.Dir) // its age counts from when it was last needed
		} else if info, err := os.Stat(string(entry.Dir)); err == nil {
			candidates = append(candidates, idle{entry.Dir, time.Since(info.ModTime())})
		}
	}
	slices.SortFunc(candidates, func(a, b idle) int { return cmp.Compare(a.age, b.age) })
	var total int64
	for _, w := range candidates {
		counts := worth[w.dir] == spare
		if counts && total <= keepBytes {
			total += size(ctx, string(w.dir))
		}
		if w.age > keepFor || counts && total > keepBytes && w.age > timeToDownload {
			if failure := d.discard(w.dir); failure != nil {
				err = errors.Join(err, failure)
			} else {
				removed = append(removed, w.dir)
			}
		}
	}
	return removed, errors.Join(err, d.emptyTrash())
}

// size adds up what it can read of a tree, and follows no link.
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
