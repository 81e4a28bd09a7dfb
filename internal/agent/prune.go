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

	"github.com/muster/muster/internal/job/workspace"
	"github.com/muster/muster/internal/plumbing/wake"
)

const (
	prunePeriod = 10 * time.Minute
	// timeToDownload is how long a workspace is kept, whatever its size.
	timeToDownload = time.Hour
)

func (a *agent) pruneRegularly(ctx context.Context) {
	for ok := true; ok; ok = wake.After(ctx, prunePeriod) {
		removed, err := a.dir.prune(ctx, a.KeepFor, a.KeepBytes)
		for _, w := range removed {
			a.Logger.Info("deleted an old workspace", "path", string(w))
		}
		if err != nil {
			a.Logger.Warn("could not delete old workspaces", "error", err)
		}
	}
}

// prune deletes the idle workspaces that are too old, and the oldest of the rest
// until they fit in keepBytes.
func (d *workDir) prune(ctx context.Context, keepFor time.Duration, keepBytes int64) (removed []workspace.Dir, err error) {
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
		if d.used(entry.Dir) {
			touch(entry.Dir) // in case the agent crashes
		} else if info, err := os.Stat(string(entry.Dir)); err == nil {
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
