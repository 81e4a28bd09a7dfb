package transfer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/iofunc"
	"github.com/muster/muster/internal/util/wholefile"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// A download holds at most filesAtOnce times chunksAhead chunks.
	filesAtOnce = 4
	chunksAhead = 4
	// tries is how often a file is begun, if the job keeps rewriting it.
	tries = 3
)

var errChanged = pb.Errorf(pb.Code_CODE_CONFLICT, "the job changed it while it was being read")

// Copy writes the file as it was listed, or fails with CODE_CONFLICT.
func (f File) Copy(ctx context.Context, to io.Writer) error {
	if stored := f.remote.stored; stored != nil {
		return stored.copy(ctx, f.Node(), string(f.Info.GetPath()), to)
	}
	type chunk struct {
		data []byte
		err  error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var ahead []chan chunk
	for offset, size := int64(0), f.Info.GetSize(); offset < size || len(ahead) > 0; ahead = ahead[1:] {
		for ; offset < size && len(ahead) < chunksAhead; offset += backend.ChunkBytes {
			arrives, from, end := make(chan chunk, 1), offset, min(offset+backend.ChunkBytes, size)
			ahead = append(ahead, arrives)
			go func() {
				data, now, err := f.remote.read(ctx, f.Info.GetPath(), from, end)
				if err == nil && (int64(len(data)) != end-from || !f.stillHolds(now)) {
					err = errChanged
				}
				arrives <- chunk{data, err}
			}()
		}
		next := <-ahead[0]
		if next.err != nil {
			return next.err
		}
		if _, err := to.Write(next.data); err != nil {
			return err
		}
	}
	return nil
}

// stillHolds reports whether the listed bytes are still valid. A log may grow, but any other file that has changed
// might be half old and half new.
func (f File) stillHolds(now *pb.FileInfo) bool {
	if workspace.Grows(string(f.Info.GetPath())) {
		return now.GetSize() >= f.Info.GetSize()
	}
	return now.GetSize() == f.Info.GetSize() && now.GetModifiedUnixNs() == f.Info.GetModifiedUnixNs()
}

// DownloadOptions chooses among a job's files. The zero value is all that its latest attempt's nodes have.
type DownloadOptions struct {
	Selection
	// Progress and Note, if set, are called one at a time. Note is told of files that are left out.
	Progress func(Progress)
	Note     func(string)
	// Storage and Secrets, as in a JobSpec, say how to reach the job's checkpoint_storage
	// from here. By default that is as the job says, with the environment's credentials.
	Storage *pb.CheckpointStorage
	Secrets map[string]string
}

// Progress is how far a download has come.
type Progress struct {
	Files      int   `json:"files"`
	TotalFiles int   `json:"total_files"`
	Bytes      int64 `json:"bytes"`
	TotalBytes int64 `json:"total_bytes"`
}

// Download copies a job's files to dir/rank-R/, from its storage if a node no longer has them. It copies all that it
// can before it reports an unreachable node, or a file that keeps changing. cluster returns the cluster's id, which is
// known after the first call.
func Download(ctx context.Context, files backend.Files, cluster func() uint64, id, dir string,
	opts DownloadOptions) (Progress, error) {
	given := storage.Config{Block: opts.Storage, Secrets: opts.Secrets, Trusted: opts.Storage != nil}
	stored := &fallback{cluster: cluster, config: given, note: opts.Note, folders: map[[2]string]string{}}
	defer stored.close()
	for try := 1; ; try++ {
		d := download{DownloadOptions: opts, away: map[string]bool{}}
		found, err := list(ctx, files, id, opts.Selection, stored)
		// Storage stands in for a node that has gone meanwhile when the files are listed again.
		if done, err := d.all(ctx, dir, found, err); len(d.away) == 0 || !stored.applies() || try == 2 {
			return done, err
		}
	}
}

func (d *download) all(ctx context.Context, dir string, found []File, listErr error) (Progress, error) {
	d.failures = []error{listErr}
	found = slices.DeleteFunc(found, func(f File) bool {
		if problem := f.Info.GetProblem(); problem != "" {
			notes(d.Note).sayf("leaving out %q: %s", f.localName(), problem)
			return true
		}
		d.done.TotalFiles++
		d.done.TotalBytes += f.Info.GetSize()
		return false
	})
	if len(found) == 0 {
		return d.done, listErr
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return d.done, err
	}
	var err error
	if d.root, err = os.OpenRoot(dir); err != nil {
		return d.done, err
	}
	defer d.root.Close()
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(filesAtOnce)
	for _, file := range found {
		group.Go(func() error { return d.get(ctx, file) })
	}
	err = group.Wait()
	return d.done, cmp.Or(err, errors.Join(d.failures...))
}

func (f File) localName() string {
	if f.Rank == workspace.NoRank {
		return fmt.Sprintf("node-%s/%s", f.Node(), f.Name)
	}
	return fmt.Sprintf("rank-%d/%s", f.Rank, f.Name)
}

type download struct {
	DownloadOptions
	root *os.Root

	mu       sync.Mutex
	done     Progress
	failures []error
	away     map[string]bool
}

func (d *download) locked(change func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	change()
}

func (d *download) advance(by Progress) {
	d.locked(func() {
		d.done = Progress{d.done.Files + by.Files, d.done.TotalFiles + by.TotalFiles, d.done.Bytes + by.Bytes,
			d.done.TotalBytes + by.TotalBytes}
		if d.Progress != nil {
			d.Progress(d.done)
		}
	})
}

// get returns only an error that should end the whole download.
func (d *download) get(ctx context.Context, f File) error {
	var away bool
	if d.locked(func() { away = d.away[f.Node()] }); away {
		return nil
	}
	err := d.save(ctx, f)
	for try := 1; try < tries && errors.Is(err, errChanged); try++ {
		var now *pb.FileInfo
		if _, now, err = f.remote.read(ctx, f.Info.GetPath(), 0, 0); err == nil {
			d.advance(Progress{TotalBytes: now.GetSize() - f.Info.GetSize()})
			f.Info = now
			err = d.save(ctx, f)
		}
	}
	switch {
	case err == nil:
		d.advance(Progress{Files: 1})
	case backend.HasCode(err, pb.Code_CODE_NOT_FOUND): // as a job deletes its older checkpoints
		d.locked(func() { notes(d.Note).sayf("leaving out %q: %v", f.localName(), err) })
		d.advance(Progress{TotalFiles: -1, TotalBytes: -f.Info.GetSize()})
	case backend.HasCode(err, pb.Code_CODE_NODE_AWAY):
		d.locked(func() {
			if !d.away[f.Node()] {
				d.away[f.Node()], d.failures = true, append(d.failures, err)
			}
		})
	case backend.HasCode(err, pb.Code_CODE_CONFLICT), backend.HasCode(err, pb.Code_CODE_INVALID):
		d.locked(func() { d.failures = append(d.failures, fmt.Errorf("cannot download %q: %w", f.localName(), err)) })
	default:
		return err
	}
	return nil
}

func (d *download) save(ctx context.Context, f File) error {
	name, modified := f.localName(), time.Unix(0, f.Info.GetModifiedUnixNs())
	if !filepath.IsLocal(f.Name) {
		return pb.Errorf(pb.Code_CODE_INVALID, "the name leaves the rank's folder")
	}
	if has, err := d.root.Lstat(name); err == nil && has.Size() == f.Info.GetSize() && has.ModTime().Equal(modified) {
		d.advance(Progress{Bytes: has.Size()})
		return nil
	} else if err == nil && f.remote.stored != nil && has.ModTime().After(modified) {
		d.locked(func() { notes(d.Note).sayf("keeping %q, which is newer than the copy in storage", name) })
		d.advance(Progress{Bytes: f.Info.GetSize()})
		return nil
	}
	var written int64
	attributes := wholefile.Attributes{
		Executable: f.Info.GetExecutable(), Modified: modified,
		Umask: storage.Object{Mode: os.FileMode(f.Info.GetMode())}.Umask(),
	}
	err := wholefile.Write(d.root, name, attributes, func(to io.Writer) error {
		return f.Copy(ctx, iofunc.Writer(func(data []byte) (int, error) {
			written += int64(len(data))
			d.advance(Progress{Bytes: int64(len(data))})
			return to.Write(data)
		}))
	})
	if err != nil {
		d.advance(Progress{Bytes: -written})
	}
	return err
}
