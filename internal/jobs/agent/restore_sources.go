package agent

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/jobs/transfer"
	"github.com/muster/muster/internal/util/awake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// This file finds which files a restart needs, on the old node or in storage.

// fetch takes the files from storage if the last copy was made, or if the source node cannot provide them. Otherwise it
// takes them from that node.
func (r *restorer) fetch(ctx context.Context) error {
	node, stored := r.source.GetNode(), r.outputs != nil
	saved := r.source.GetWork().GetSave() == pb.TaskWork_SAVE_DONE
	var fromStorage error
	if saved && stored {
		if fromStorage = r.fromStorage(ctx); conclusive(fromStorage) {
			return fromStorage
		}
	}
	held, fromNode := r.ask(ctx)
	r.written = r.written || fromNode == nil && held.Written // the cluster may not have been told in time
	switch {
	case fromNode != nil:
	case held.Pending && !held.Failing && r.written && held.Attempt < r.number:
		return errCopying
	case held.Pending && held.Running && r.written && held.Attempt < r.number:
		return fmt.Errorf("node %s has yet to check which of its files are whole", node)
	case held.Saved && stored && !saved && r.fromStorage(ctx) == nil:
		return nil
	default:
		if fromNode = r.fromNode(ctx, held); conclusive(fromNode) {
			return fromNode
		}
	}
	if !stored {
		return fmt.Errorf("%w; the job has no checkpoint_storage", fromNode)
	}
	gone := r.source.GetLost() || node == r.session.Name || backend.HasCode(fromNode, pb.Code_CODE_NOT_FOUND)
	waitForNode := r.written && time.Duration(r.waited.Load()) < min(silentNodeTimeout, r.session.RestoreWait/2)
	if !saved && (gone || !waitForNode) {
		if fromStorage = r.fromStorage(ctx); conclusive(fromStorage) {
			return fromStorage
		}
	}
	if fromStorage == nil {
		return fromNode
	}
	return fmt.Errorf("%w; and from %s: %w", fromNode, r.storageConfig(), fromStorage)
}

// conclusive reports whether trying another place could not improve on an outcome.
func conclusive(err error) bool {
	_, full := errors.AsType[noRoom](err)
	return err == nil || full || errors.Is(err, errDeleted)
}

// ask returns the record of the source's workspace, if that still holds the files.
func (r *restorer) ask(ctx context.Context) (held record, _ error) {
	node := r.source.GetNode()
	emptied := pb.Errorf(pb.Code_CODE_NOT_FOUND, "node %s no longer has them", node)
	if node == r.session.Name {
		return held, emptied
	}
	ctx, cancel := awake.WithTimeout(ctx, askLimit)
	defer cancel()
	var text []byte
	for more := true; more; {
		answer, err := r.session.Client.QueryFiles(ctx, &pb.FileQuery{
			Job: r.job.GetSpec().GetId(), Serial: r.job.GetSerial(), Node: node, Path: []byte(recordName),
			Query: &pb.FileQuery_Read{Read: &pb.ReadFile{Offset: int64(len(text)), Length: backend.ChunkBytes}},
		})
		switch missing := backend.HasCode(err, pb.Code_CODE_NOT_FOUND); {
		case missing && r.source.GetWork() == nil: // the first release's agents keep no record
			return held, nil
		case missing:
			return held, emptied
		case err != nil && ctx.Err() != nil:
			return held, fmt.Errorf("node %s does not answer", node)
		case err != nil:
			return held, err
		}
		text, more = append(text, answer.GetData()...), len(answer.GetData()) == backend.ChunkBytes
	}
	if err := json.Unmarshal(text, &held); err != nil {
		return held, fmt.Errorf("the record of node %s: %w", node, err)
	}
	if !r.heldBy(held) {
		return held, emptied
	}
	return held, nil
}

func (r *restorer) fromNode(ctx context.Context, held record) error {
	node := r.source.GetNode()
	listed, err := transfer.ListWorkspace(ctx, r.session.Client, r.job, node, workFolders(r.job.GetSpec()))
	if err != nil {
		return err
	}
	files, err := r.lastWhole(ctx, held)
	if err != nil {
		return err
	}
	for _, file := range listed {
		info := file.Info
		if info.GetProblem() != "" && len(info.GetLink()) == 0 {
			continue
		}
		mode := fs.FileMode(info.GetMode())
		if mode == 0 && info.GetExecutable() {
			mode = 0o700
		}
		files = append(files, wanted{outputs.Mirrored{
			Name: file.Name, Size: info.GetSize(), Modified: time.Unix(0, info.GetModifiedUnixNs()), Mode: mode,
			Link: string(info.GetLink()),
		}, file.Copy})
	}
	spec := r.job.GetSpec()
	if held.checkIntact(spec, regularNames(files)) != nil && r.outputs != nil {
		stored, _, err := r.newest(ctx, r.folders())
		if err != nil {
			return err
		}
		files = append(files, stored...)
	}
	if err := held.checkIntact(spec, regularNames(files)); err != nil {
		return err
	}
	return r.bring(ctx, "node "+node, files, true)
}

func regularNames(files []wanted) (names []string) {
	for _, file := range files {
		if file.Link == "" {
			names = append(names, file.Name)
		}
	}
	return names
}

func (r *restorer) contents(ctx context.Context, folder string) (files []wanted, listed bool, err error) {
	if r.store == nil {
		r.store = detach(ctx, r.outputs.Open, min(max(r.session.RestoreWait, askLimit), silenceLimit))
	}
	found, listed, err := outputs.Contents(ctx, r.store, folder)
	for _, file := range found {
		files = append(files, wanted{file, func(ctx context.Context, to io.Writer) error {
			return r.store.Get(ctx, folder+"/"+file.Name, to)
		}})
	}
	return files, listed, err
}

// newest returns the files of the first complete folder, behind the whole files of the folders before it. A folder is
// complete once its attempt has stored all that it was given. The first release's folders never count as complete.
func (r *restorer) newest(ctx context.Context, folders []string) (files []wanted, listed bool, _ error) {
	for _, folder := range folders {
		found, listed, err := r.contents(ctx, folder)
		if err != nil || listed {
			return append(files, found...), listed, err
		}
		cut := func(f wanted) bool { return strings.HasSuffix(f.Name, outputs.CutOffSuffix) }
		files = append(files, slices.DeleteFunc(found, cut)...)
	}
	return files, false, nil
}

func (r *restorer) fromStorage(ctx context.Context) error {
	folders, told := r.folders(), r.source.GetWork()
	files, listed, err := r.newest(ctx, folders)
	if err != nil {
		return err
	}
	checkpoints := record{}.countCheckpoints(r.job.GetSpec(), regularNames(files))
	firstPassUnfinished := !listed && len(folders) == 1 && told.GetWritten()
	deletedByJob := listed && told.GetSave() == pb.TaskWork_SAVE_DONE
	if firstPassUnfinished || r.written && !deletedByJob && checkpoints == 0 {
		return errors.New("no checkpoint of the job is there")
	}
	return r.bring(ctx, "storage", files, true)
}

// lastWhole finds the stored versions of files that were cut off.
func (r *restorer) lastWhole(ctx context.Context, held record) (files []wanted, _ error) {
	cut := slices.Concat(held.CutOff, held.Deleted)
	cut = slices.DeleteFunc(cut, func(name string) bool { return slices.Contains(held.NeverWhole, name) })
	for _, name := range held.NeverWhole {
		files = append(files, wanted{Mirrored: outputs.Mirrored{Name: name}})
	}
	if len(cut) == 0 || r.outputs == nil {
		return files, nil
	}
	missing := map[string]bool{}
	for _, name := range cut {
		missing[name] = true
	}
	for _, folder := range append([]string{r.outputs.To}, r.folders()...) {
		found, _, err := r.contents(ctx, folder)
		if storage.Denied(err) {
			r.unrepaired = true
			r.tellUser(fmt.Sprintf("the job gets %.200q as it is, though it may be cut off, since the credentials "+
				"do not allow reading its last whole version from storage: %.1000s", cut[0], err))
			return files, nil
		} else if err != nil {
			return nil, err
		}
		for _, file := range found {
			if missing[file.Name] {
				files = append(files, file)
				delete(missing, file.Name)
			}
		}
		if len(missing) == 0 {
			return files, nil
		}
	}
	return nil, fmt.Errorf("%.200q was cut off, and its last whole version is not in storage", cut[0])
}
