package transfer

import (
	"context"
	"errors"
	"io"
	"slices"
	"strings"

	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

// fallback reads a job's checkpoint_storage in place of the nodes that no longer have its files.
type fallback struct {
	cluster func() uint64
	// config's Block is nil for the job's own.
	config storage.Config
	note   notes

	layout storage.Layout
	store  storage.Store
	// folders has, by node and path, the folder in which each listed file lies.
	folders map[[2]string]string
}

func (f *fallback) close() {
	if f.store != nil {
		_ = f.store.Close() // it was only read
	}
}

// applies reports whether the job that was last listed has a storage.
func (f *fallback) applies() bool { return f.layout.Job.GetSpec().GetCheckpointStorage() != nil }

// fillIn fills in the listings that failed with what storage has at the given paths of a workspace.
func (f *fallback) fillIn(ctx context.Context, job *pb.Job, listings []listing, paths []string) {
	if f.layout = (storage.Layout{Cluster: f.cluster(), Job: job}); !f.applies() {
		return
	}
	if f.config.Block == nil {
		f.config.Block = job.GetSpec().GetCheckpointStorage()
	}
	// The nodes share one folder of event files, which goes with the first of them.
	events := slices.Contains(paths, workspace.TensorBoardDir)
	for i := range listings {
		l := &listings[i]
		if l.err == nil {
			continue
		}
		found, err := f.list(ctx, l.remote, events)
		if err != nil {
			l.err = pb.Errorf(pb.AsError(l.err).GetCode(), "%v; and from %s: %v", l.err, f.config, err)
			continue
		}
		l.found, l.err, l.stored, events = found, nil, f, false
		if strings.HasPrefix(l.task.GetStatus().GetStorageNote(), pb.StorageSaved) {
			f.note.sayf("reading the files of node %s from %s", l.node, f.config)
		} else {
			f.note.sayf("reading the files of node %s from %s; it did not report its last copy, so its newest may "+
				"be missing", l.node, f.config)
		}
	}
}

// foldersOf returns a node's folder in storage, and then the earlier folders whose files it has not stored yet.
func (f *fallback) foldersOf(r remote) []string {
	folders := r.task.GetStatus().GetWork().GetFolders()
	for _, source := range f.layout.Job.GetSources() {
		if len(folders) == 0 && source.GetNode() == r.node {
			folders = source.GetWork().GetFolders()
		}
	}
	if len(folders) == 0 {
		return []string{f.layout.Node(r.node)}
	}
	return folders
}

func (f *fallback) list(ctx context.Context, r remote, events bool) (found []*pb.FileInfo, err error) {
	if f.store == nil {
		if f.store, err = storage.Open(ctx, f.config); err != nil {
			return nil, err
		}
	}
	seen := map[string]bool{}
	add := func(folder, as string) error {
		objects, err := f.store.List(ctx, folder)
		for _, o := range objects {
			if name := as + o.Name; !seen[name] {
				seen[name], f.folders[[2]string{r.node, name}] = true, folder
				found = append(found, &pb.FileInfo{
					Path: []byte(name), Size: o.Size, ModifiedUnixNs: o.Stored.UnixNano(), Mode: uint32(o.Mode),
				})
			}
		}
		return err
	}
	for _, folder := range f.foldersOf(r) {
		if err := add(folder, ""); err != nil {
			return nil, err
		}
	}
	switch {
	case len(found) == 0:
		return nil, errors.New("nothing of that node's is there")
	case events:
		err = add(f.layout.TensorBoard(), workspace.TensorBoardDir+"/")
		return found, err
	}
	return found, nil
}

func (f *fallback) copy(ctx context.Context, node, path string, to io.Writer) error {
	key := f.folders[[2]string{node, path}] + "/" + path
	if workspace.Within(path, workspace.TensorBoardDir) {
		key = f.layout.TensorBoard() + strings.TrimPrefix(path, workspace.TensorBoardDir)
	}
	err := f.store.Get(ctx, key, to)
	if err != nil && ctx.Err() == nil {
		return pb.Errorf(pb.Code_CODE_NODE_AWAY, "cannot copy %q from %s: %v", key, f.config, err)
	}
	return err
}
