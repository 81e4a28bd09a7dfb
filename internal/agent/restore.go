package agent

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"golang.org/x/sync/errgroup"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/job/transfer"
	"github.com/muster/muster/internal/job/workspace"
	"github.com/muster/muster/internal/launch/awake"
	"github.com/muster/muster/internal/plumbing/wake"
	"github.com/muster/muster/internal/plumbing/wholefile"
	"github.com/muster/muster/internal/storage"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// askLimit bounds the question to another node of what it holds.
	askLimit = 5 * time.Second
	// nodePatience is how long a node that is not known to be lost may be silent, before its older files in storage do.
	nodePatience = time.Minute
	// silenceLimit is the longest that a call to storage may go without moving a byte.
	silenceLimit = 3 * time.Minute
	// notePeriod is how often progress is reported.
	notePeriod = 2 * time.Second
	// supersededDir is where a workspace's own files go when they are in the way of the job's latest.
	supersededDir = "superseded"
)

// errCopying is the one reason to wait that is no trouble.
var errCopying = errors.New("it is making its last copy to storage")

// lostWork is the error of an attempt that cannot have the checkpoints of earlier ones.
type lostWork struct{ error }

// noRoom is the error of an attempt whose node has no room for the files of earlier ones.
type noRoom struct{ error }

// restorer brings the files of a job's earlier attempts to a workspace.
type restorer struct {
	*work
	source *pb.WorkSource
	store  storage.Store
	// written says that the job is known to have checkpoints, so it must not start without them.
	written bool
	// troubled says that a try has failed since the last progress. waited is the time since the first that did, in
	// which this process ran and the cluster could be reached.
	troubled atomic.Bool
	waited   atomic.Int64
	// furthest has, by name, the most bytes of a file that any try has got. Only more than that is progress.
	furthest map[string]*atomic.Int64
	// full is set once this node's disk has had no room for the files.
	full error
	// doing words the progress note.
	doing atomic.Pointer[func() string]
}

// wanted is a file to restore or, if it has no fetch, to keep from the job.
type wanted struct {
	storage.Mirrored
	fetch func(context.Context, io.Writer) error
}

func (w *work) restorer() *restorer {
	r := &restorer{work: w, furthest: map[string]*atomic.Int64{}}
	if sources, rank := w.job.GetSources(), w.Assignment.GetNodeRank(); int(rank) < len(sources) {
		r.source = sources[rank]
	}
	return r
}

// restore returns once the workspace holds the job's code and its latest files, and the cluster is being told so.
func (w *work) restore(ctx context.Context) error {
	spec, rank, r := w.job.GetSpec(), w.Assignment.GetNodeRank(), w.restorer()
	defer r.close()
	held, recorded := w.dir.record(w.Workspace)
	inPlace := held.Attempt >= max(r.source.GetAttempt(), 1) && held.NodeRank == rank
	if _, err := os.Stat(w.Workspace.Code()); !recorded {
		// Only the first release's agents keep no record, and they report no work.
		inPlace = err == nil && r.source.GetNode() == w.session.Name && r.source.GetWork() == nil
	}
	// At cluster version 1 nothing says where the files are, so a workspace is used as it is found.
	inPlace = inPlace || len(w.job.GetSources()) == 0
	r.written = r.source.GetWork().GetWritten() || inPlace && held.Written
	if err := w.Workspace.FetchCode(ctx, w.session.Client, spec.GetId(), spec.GetCode()); err != nil {
		return err
	}

	var err error
	if !inPlace {
		held = record{Folder: w.freeFolder()}
		w.makeMirrors(held.Folder)
		err = r.move(ctx)
	} else if len(held.CutOff) > 0 && w.outputs != nil {
		r.written = true
		err = r.persist(ctx, func(ctx context.Context) error {
			files, err := r.lastWhole(ctx, held)
			if err != nil {
				return err
			}
			return r.bring(ctx, "storage", files, false)
		})
	}
	// A broken file that was set aside would look like a checkpoint that someone has deleted.
	if err == nil && inPlace && r.written && len(held.NeverWhole) == 0 {
		err = r.refill(ctx, held.Checkpoints)
	}
	if err != nil {
		return err
	}
	if w.outputs != nil {
		w.outputs.SetCutOff(nil)
	}
	err = w.dir.amend(w.Workspace, func(now *record) {
		*now = record{
			Attempt: w.number, NodeRank: rank, Folder: held.Folder, Written: r.written, Running: true, Owed: w.outputs != nil,
		}
	})
	if err == nil {
		w.announce(r.written, r.folders())
	}
	return err
}

func (r *restorer) close() {
	if r.store != nil {
		_ = r.store.Close() // it was only read
		r.store = nil
	}
}

// freeFolder chooses a folder in storage that no earlier attempt can still be writing to.
func (w *work) freeFolder() uint32 {
	history := w.job.GetHistory()
	ranHere := func(a *pb.JobAttempt) bool { return slices.Contains(a.GetNodes(), w.session.Name) }
	if len(history) == int(w.number)-1 && !slices.ContainsFunc(history, ranHere) {
		return 0
	}
	return w.number
}

// folders are where the source's files are stored, newest first.
func (r *restorer) folders() []string {
	if r.source.GetWork() == nil && r.source.GetNode() != "" {
		return []string{r.layout().Node(r.source.GetNode())}
	}
	return r.source.GetWork().GetFolders()
}

// move fills a workspace that does not hold the job's latest files.
func (r *restorer) move(ctx context.Context) error {
	if err := r.dir.amend(r.Workspace, func(now *record) { *now = record{} }); err != nil {
		return err
	}
	if r.source.GetNode() == "" {
		return nil
	}
	if err := r.persist(ctx, r.fetch); err != nil || r.outputs == nil {
		return err
	}
	return r.outputs.Inherit()
}

// refill fetches what has been deleted from a workspace since its task ended, leaving so many checkpoints if that is
// known. Storage is needed only if there are fewer now, so its outage holds up no other restart.
func (r *restorer) refill(ctx context.Context, left *int) error {
	if left != nil && r.checkpoints() >= *left {
		return nil
	}
	return r.persist(ctx, func(ctx context.Context) error {
		var err error
		if r.outputs != nil {
			err = r.bringMissing(ctx)
		}
		switch has := r.checkpoints() > 0; {
		case !has && err == nil:
			return errors.New("they have been deleted from its workspace, and are not in storage")
		case has && err != nil && left == nil && r.full == nil && ctx.Err() == nil && len(r.furthest) == 0:
			r.log.Warn("could not check the workspace against storage, and nothing is known to be missing", "error", err)
			return nil
		}
		return err
	})
}

func (r *restorer) bringMissing(ctx context.Context) error {
	files, _, err := r.newest(ctx, slices.Compact(append([]string{r.outputs.To}, r.folders()...)))
	if err != nil {
		return err
	}
	present := workFiles(r.Workspace, r.job.GetSpec())
	return r.bring(ctx, "storage", slices.DeleteFunc(files, func(f wanted) bool { return present[f.Name] != nil }), false)
}

// persist calls try until it succeeds, or has made no progress for RestoreWait since it failed. For a job that is not
// known to have checkpoints it tries once.
func (r *restorer) persist(ctx context.Context, try func(context.Context) error) error {
	noting, stopNoting := context.WithCancel(ctx)
	noted := make(chan struct{})
	go func() {
		defer close(noted)
		for awake.Sleep(noting, notePeriod) {
			if r.troubled.Load() && r.session.Client.Trouble() == nil {
				r.waited.Add(int64(notePeriod))
			}
			r.note()
		}
	}()
	defer func() {
		stopNoting()
		<-noted
		r.doing.Store(nil)
		r.note()
	}()
	node, attempt, start := r.source.GetNode(), r.source.GetAttempt(), time.Now()
	if node == "" {
		node, attempt = r.session.Name, r.number-1
	}
	for pause := retryPause / 10; ; pause = min(2*pause, retryPause) {
		err := try(ctx)
		r.close()
		r.troubled.Store(!errors.Is(err, errCopying))
		switch {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case r.full != nil:
			return noRoom{r.full}
		case errors.Is(err, errCopying) && r.written:
			r.say(func() string {
				return fmt.Sprintf("waiting for node %s to finish its last copy to storage (%s so far)",
					node, time.Since(start).Truncate(notePeriod))
			})
		case !r.written:
			r.log.Info("starting without the files of an earlier attempt, which wrote no checkpoint", "reason", err)
			return nil
		case r.left() <= 0:
			return lostWork{fmt.Errorf("the checkpoints that attempt %d had on node %s could not be had within %s: %.1000s",
				attempt, node, r.session.RestoreWait, err.Error())}
		default:
			r.say(func() string {
				return fmt.Sprintf("waiting for the checkpoints that attempt %d had on node %s, and failing in %s: %.1000s",
					attempt, node, max(r.left(), 0), err)
			})
		}
		wake.After(ctx, pause)
	}
}

func (r *restorer) left() time.Duration {
	return r.session.RestoreWait - time.Duration(r.waited.Load())
}

// say changes the progress note. Only the first is reported at once, so that a fleet does not flood the log.
func (r *restorer) say(doing func() string) {
	if r.doing.Swap(&doing) == nil {
		r.note()
	}
}

func (r *restorer) note() {
	var note string
	if doing := r.doing.Load(); doing != nil {
		note = strings.ToValidUTF8((*doing)(), "?")
	}
	if len(r.job.GetSources()) > 0 && note != r.snapshot().GetRestoreNote() {
		r.Update(func(s *pb.TaskStatus) { s.RestoreNote = note })
	}
}

// fetch takes the files from storage if that has the newest, or the source cannot give them, and else from the source.
func (r *restorer) fetch(ctx context.Context) error {
	node, stored := r.source.GetNode(), r.outputs != nil
	saved := r.source.GetWork().GetSave() == pb.TaskWork_SAVE_DONE
	var fromStorage error
	if saved && stored {
		if fromStorage = r.fromStorage(ctx); fromStorage == nil {
			return nil
		}
	}
	held, fromNode := r.ask(ctx)
	r.written = r.written || fromNode == nil && held.Written // the cluster may not have been told in time
	switch {
	case fromNode != nil:
	case held.Owed && !held.Failing && r.written:
		return errCopying
	case held.Saved && stored && !saved && r.fromStorage(ctx) == nil:
		return nil
	default:
		if fromNode = r.fromNode(ctx, held); fromNode == nil {
			return nil
		}
	}
	if !stored {
		return fmt.Errorf("%w; the job has no checkpoint_storage", fromNode)
	}
	gone := r.source.GetLost() || node == r.session.Name || backend.HasCode(fromNode, pb.Code_CODE_NOT_FOUND)
	patient := r.written && time.Duration(r.waited.Load()) < min(nodePatience, r.session.RestoreWait/2)
	if !saved && (gone || !patient) {
		if fromStorage = r.fromStorage(ctx); fromStorage == nil {
			return nil
		}
	}
	if fromStorage == nil {
		return fromNode
	}
	return fmt.Errorf("%w; and from %s: %w", fromNode, r.storageConfig(), fromStorage)
}

// ask returns the record of the source's workspace, if that still holds the files.
func (r *restorer) ask(ctx context.Context) (held record, _ error) {
	node := r.source.GetNode()
	emptied := pb.Errorf(pb.Code_CODE_NOT_FOUND, "node %s no longer has them", node)
	if node == r.session.Name {
		return held, emptied
	}
	if r.source.GetLost() && !r.written {
		return held, fmt.Errorf("node %s was lost", node)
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
	if held.Attempt < r.source.GetAttempt() || held.NodeRank != r.Assignment.GetNodeRank() {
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
		if info.GetProblem() != "" {
			continue
		}
		mode := fs.FileMode(info.GetMode())
		if mode == 0 && info.GetExecutable() {
			mode = 0o700
		}
		files = append(files, wanted{
			storage.Mirrored{Name: file.Name, Size: info.GetSize(), Modified: time.Unix(0, info.GetModifiedUnixNs()), Mode: mode},
			file.Copy,
		})
	}
	return r.bring(ctx, "node "+node, files, true)
}

func (r *restorer) contents(ctx context.Context, folder string) (files []wanted, listed bool, err error) {
	if r.store == nil {
		r.store = detach(ctx, r.outputs.Open, min(max(r.session.RestoreWait, askLimit), silenceLimit))
	}
	found, listed, err := storage.Contents(ctx, r.store, folder)
	for _, file := range found {
		files = append(files, wanted{file, func(ctx context.Context, to io.Writer) error {
			return r.store.Get(ctx, folder+"/"+file.Name, to)
		}})
	}
	return files, listed, err
}

// newest returns the files of the first folder that has a manifest, behind the whole files of the folders before it.
// An attempt writes no manifest until it has stored all that it was given, and the first release's agents write none.
func (r *restorer) newest(ctx context.Context, folders []string) (files []wanted, listed bool, _ error) {
	for _, folder := range folders {
		found, listed, err := r.contents(ctx, folder)
		if err != nil || listed {
			return append(files, found...), listed, err
		}
		cut := func(f wanted) bool { return strings.HasSuffix(f.Name, storage.CutOffSuffix) }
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
	checkpoint := func(f wanted) bool { return isCheckpoint(r.job.GetSpec(), f.Name) }
	firstPassUnfinished := !listed && len(folders) == 1 && told.GetWritten()
	deletedByJob := listed && told.GetSave() == pb.TaskWork_SAVE_DONE
	if firstPassUnfinished || r.written && !deletedByJob && !slices.ContainsFunc(files, checkpoint) {
		return errors.New("no checkpoint of the job is there")
	}
	return r.bring(ctx, "storage", files, true)
}

// lastWhole finds the stored versions of files that were cut off.
func (r *restorer) lastWhole(ctx context.Context, held record) (files []wanted, _ error) {
	cut := slices.Concat(held.CutOff, held.Deleted)
	cut = slices.DeleteFunc(cut, func(name string) bool { return slices.Contains(held.NeverWhole, name) })
	for _, name := range held.NeverWhole {
		files = append(files, wanted{Mirrored: storage.Mirrored{Name: name}})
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
		if err != nil {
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

// bring copies files to the workspace. Of two with one name the first counts. With only, the job is to find no others.
func (r *restorer) bring(ctx context.Context, from string, files []wanted, only bool) (err error) {
	if r.full != nil {
		return r.full
	}
	defer func() {
		if errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT) {
			r.full = err
		}
	}()
	root, err := os.OpenRoot(string(r.Workspace))
	if err != nil {
		return err
	}
	defer root.Close()
	spec := r.job.GetSpec()
	present, seen := workFiles(r.Workspace, spec), map[string]bool{}
	var due []wanted
	var total int64
	for _, file := range files {
		if !follows(spec, file.Name) || seen[file.Name] {
			continue
		}
		if seen[file.Name] = true; file.fetch == nil {
			continue
		}
		r.written = r.written || isCheckpoint(spec, file.Name)
		if has := present[file.Name]; has.GetSize() == file.Size && has.GetModifiedUnixNs() == file.Modified.UnixNano() {
			delete(present, file.Name)
		} else {
			due, total = append(due, file), total+file.Size
		}
	}
	for name := range present {
		if seen[name] || only && len(seen) > 0 {
			aside := path.Join(supersededDir, name)
			if err := cmp.Or(root.MkdirAll(path.Dir(aside), 0o700), root.Rename(name, aside)); err != nil {
				return err
			}
		}
	}
	if len(due) == 0 {
		return nil
	}

	var arrived struct{ files, bytes atomic.Int64 }
	r.say(func() string {
		return fmt.Sprintf("fetching the job's files from %s: %d of %d files, %s of %s", from, arrived.files.Load(), len(due),
			humanize.IBytes(uint64(arrived.bytes.Load())), humanize.IBytes(uint64(total)))
	})
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(storage.FilesAtOnce)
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
					r.troubled.Store(false)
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
	r.tellUser(root, fmt.Sprintf("restored %s in %d files from %s", humanize.IBytes(uint64(total)), len(due), from))
	return nil
}

func (f wanted) save(ctx context.Context, root *os.Root, count func(bytes int64)) error {
	return wholefile.Write(root, f.Name, wholefile.Attributes{Modified: f.Modified}, func(to io.Writer) error {
		if file, ok := to.(*os.File); ok { // before it has any content; a mode that is unknown is private
			if err := file.Chmod(cmp.Or(f.Mode.Perm(), 0o600)); err != nil {
				return err
			}
		}
		draft := &counted{to: to, count: count}
		err := f.fetch(ctx, draft)
		return cmp.Or(draft.err, err)
	})
}

// tellUser adds a line to the node's log, which a full disk may refuse.
func (r *restorer) tellUser(root *os.Root, text string) {
	r.log.Info(text)
	_ = root.MkdirAll(workspace.UserLogsDir, 0o755)
	if log, err := root.OpenFile(workspace.Dir("").NodeLog(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o644); err == nil {
		_, _ = fmt.Fprintf(log, "%s muster: %s\n", time.Now().Format(time.RFC3339), text)
		_ = log.Close()
	}
}

// counted counts what is written, and keeps the disk's error, of which a store passes on only the words.
type counted struct {
	to    io.Writer
	count func(bytes int64)
	err   error
}

func (c *counted) Write(data []byte) (int, error) {
	n, err := c.to.Write(data)
	c.count(int64(n))
	c.err = cmp.Or(c.err, err)
	return n, err
}
