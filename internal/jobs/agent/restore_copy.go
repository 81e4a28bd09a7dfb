package agent

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"path"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/iofunc"
	"github.com/muster/muster/internal/util/wholefile"
	pb "github.com/muster/muster/proto/muster/v1"
)

// This file copies the files that a restart needs into its workspace.

// bring copies files to the workspace. If two have the same name, the first is used. With only, all other files are
// moved out of the job's way.
func (r *restorer) bring(ctx context.Context, from string, files []wanted, only bool) error {
	root, err := os.OpenRoot(string(r.Workspace))
	if err != nil {
		return err
	}
	defer root.Close()
	spec := r.job.GetSpec()
	present, seen := workFiles(r.Workspace, spec), map[string]bool{}
	maps.DeleteFunc(present, func(name string, _ *pb.FileInfo) bool { return !r.wants(name) })
	var due, links []wanted
	var total int64
	for _, file := range files {
		if !r.wants(file.Name) || seen[file.Name] {
			continue
		}
		seen[file.Name] = true
		if file.Link != "" {
			links = append(links, file)
		}
		if file.Link != "" || file.fetch == nil {
			continue
		}
		r.written = r.written || isCheckpoint(spec, file.Name)
		has := present[file.Name]
		if has.GetSize() == file.Size && has.GetModifiedUnixNs() == file.Modified.UnixNano() {
			delete(present, file.Name)
		} else {
			due, total = append(due, file), total+file.Size
		}
	}
	for name := range present {
		if seen[name] || only && len(seen) > 0 {
			if err := moveAside(root, name, name); err != nil {
				return err
			}
		}
	}
	for _, link := range links {
		_ = moveAside(root, link.Name, rand.Text()) // a folder may be in the way; if it stays, Symlink fails
		if err := cmp.Or(root.MkdirAll(path.Dir(link.Name), 0o777), root.Symlink(link.Link, link.Name)); err != nil {
			return err
		}
	}
	if len(due) == 0 {
		return nil
	}
	err = r.download(ctx, root, from, due, total)
	switch {
	case errors.Is(err, syscall.EDQUOT):
		total = math.MaxInt64 // the disk's free space says nothing about a quota
	case !errors.Is(err, syscall.ENOSPC):
		return err
	}
	for _, file := range due {
		_ = root.Remove(file.Name) // the job goes elsewhere, and this node needs the room
	}
	return noRoom{err, total}
}

func moveAside(root *os.Root, name, as string) error {
	aside := path.Join(supersededDir, as)
	return cmp.Or(root.MkdirAll(path.Dir(aside), 0o700), root.Rename(name, aside))
}

// download fetches files that have total bytes in all, and shows its progress.
func (r *restorer) download(ctx context.Context, root *os.Root, from string, due []wanted, total int64) error {
	var arrived struct{ files, bytes atomic.Int64 }
	r.setNote(func() string {
		return fmt.Sprintf("fetching the job's files from %s: %d of %d files, %s of %s", from,
			arrived.files.Load(), len(due), humanize.IBytes(uint64(arrived.bytes.Load())),
			humanize.IBytes(uint64(total)))
	})
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(outputs.FilesAtOnce)
	for _, file := range due {
		furthest := cmp.Or(r.furthest[file.Name], new(atomic.Int64))
		r.furthest[file.Name] = furthest
		group.Go(func() error {
			if err := ctx.Err(); err != nil {
				return err
			}
			var got int64
			err := file.save(ctx, root, func(bytes int64) {
				arrived.bytes.Add(bytes)
				if got += bytes; got > furthest.Load() {
					furthest.Store(got)
					r.failing.Store(false)
					r.waited.Store(0)
				}
			})
			if err != nil {
				return fmt.Errorf("cannot copy %.200q: %w", file.Name, err)
			}
			arrived.files.Add(1)
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		return err
	}
	r.tellUser(fmt.Sprintf("restored %s in %d files from %s", humanize.IBytes(uint64(total)), len(due), from))
	return nil
}

func (f wanted) save(ctx context.Context, root *os.Root, count func(bytes int64)) error {
	return wholefile.Write(root, f.Name, wholefile.Attributes{Modified: f.Modified}, func(to io.Writer) error {
		if file, ok := to.(*os.File); ok { // before it has any content; a mode that is unknown is private
			if err := file.Chmod(cmp.Or(f.Mode.Perm(), 0o600)); err != nil {
				return err
			}
		}
		var fromDisk error // a store passes on only its text
		err := f.fetch(ctx, iofunc.Writer(func(data []byte) (int, error) {
			n, err := to.Write(data)
			count(int64(n))
			fromDisk = cmp.Or(fromDisk, err)
			return n, err
		}))
		return cmp.Or(fromDisk, err)
	})
}

// tellUser adds a line to the node's log, which a full disk may refuse.
func (r *restorer) tellUser(text string) {
	r.log.Info(text)
	root, err := os.OpenRoot(string(r.Workspace))
	if err != nil {
		return
	}
	defer root.Close()
	_ = root.MkdirAll(workspace.UserLogsDir, 0o755)
	if log, err := root.OpenFile(workspace.Dir("").NodeLog(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644); err == nil {
		_, _ = fmt.Fprintf(log, "%s muster: %s\n", time.Now().Format(time.RFC3339), text)
		_ = log.Close()
	}
}
