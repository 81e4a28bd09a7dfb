package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/jobs/storage"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// askLimit bounds the request for another node's record.
	askLimit = 5 * time.Second
	// silentNodeTimeout is how long to wait for a node that does not answer but is not known to be lost. After that,
	// its older files in storage are used.
	silentNodeTimeout = time.Minute
	// silenceLimit is the longest that a call to storage may go without moving a byte.
	silenceLimit = 3 * time.Minute
	// notePeriod is how often progress is reported.
	notePeriod = 2 * time.Second
	// supersededDir is where a workspace's own files go when they are in the way of the job's latest.
	supersededDir = "superseded"
)

// errCopying is a reason to wait that does not count as a failure.
var errCopying = errors.New("it is making its last copy to storage")

// lostWork is the error of an attempt that cannot have the checkpoints of earlier ones.
type lostWork struct{ error }

// noRoom is the error of an attempt whose node has no room for the files of earlier ones.
type noRoom struct {
	error
	// bytes is how much room they need.
	bytes int64
}

// restorer brings the files of one source to a workspace.
type restorer struct {
	*work
	source *pb.WorkSource
	// ranks are the global ranks whose folders come from the source, if the job's ranks move between nodes.
	ranks []int
	store storage.Store
	// unrepaired says that the job gets files that may be cut off, since their whole versions cannot be read.
	unrepaired bool
	// written says that the job is known to have checkpoints, so it must not start without them.
	written bool
	// failing says that a try has failed since the last progress. waited is the time since that first failure. It
	// counts only time in which this process ran and the cluster was reachable.
	failing atomic.Bool
	waited  atomic.Int64
	// furthest has, for each file, the most bytes that any try has received. Only getting more than that counts as
	// progress.
	furthest map[string]*atomic.Int64
	// progressNote returns the text of the progress note.
	progressNote atomic.Pointer[func() string]
}

// wanted is a file to restore. If it has neither a fetch nor a link, it is a file to remove from the workspace.
type wanted struct {
	outputs.Mirrored
	fetch func(context.Context, io.Writer) error
}

// globalRanks returns the task's ranks if they may have been on different nodes before, and else nil.
func (w *work) globalRanks() (ranks []int) {
	if !w.job.GetSpec().RanksMove() {
		return nil
	}
	next := 0
	for nodeRank, task := range w.job.GetTasks() {
		for range task.GetGpus() {
			if nodeRank == int(w.Assignment.GetNodeRank()) {
				ranks = append(ranks, next)
			}
			next++
		}
	}
	return ranks
}

// restorers returns one for each source of the task's files.
func (w *work) restorers() (all []*restorer) {
	from := func(index int) *restorer {
		var source *pb.WorkSource
		if sources := w.job.GetSources(); index < len(sources) {
			source = sources[index]
		}
		if len(all) == 0 || !proto.Equal(all[len(all)-1].source, source) {
			all = append(all, &restorer{
				work: w, source: source, written: source.GetWork().GetWritten(), furthest: map[string]*atomic.Int64{},
			})
		}
		return all[len(all)-1]
	}
	for _, rank := range w.globalRanks() {
		r := from(rank)
		r.ranks = append(r.ranks, rank)
	}
	if len(all) == 0 {
		from(int(w.Assignment.GetNodeRank()))
	}
	return all
}

// wants reports whether a path in the workspace is to come from this source. What belongs to no rank follows the
// task's first rank.
func (r *restorer) wants(name string) bool {
	if follows := follows(r.job.GetSpec(), name); !follows || r.ranks == nil {
		return follows
	}
	if rank, _, ok := workspace.RankOfFile(name); ok {
		return slices.Contains(r.ranks, rank)
	}
	return r.ranks[0] == r.globalRanks()[0]
}

// heldBy reports whether a workspace with this record has the source's files, or newer ones.
func (r *restorer) heldBy(held record) bool {
	attempt := max(r.source.GetAttempt(), 1)
	if r.ranks == nil {
		return held.Attempt >= attempt && held.NodeRank == r.Assignment.GetNodeRank()
	}
	return !slices.ContainsFunc(r.ranks, func(rank int) bool { return held.Ranks[rank] < attempt })
}

// inPlace reports whether this node's workspace already holds the source's files.
func (r *restorer) inPlace() bool {
	held, recorded := r.dir.record(r.Workspace)
	switch {
	case len(r.job.GetSources()) == 0: // at cluster version 1 nothing says where the files are
		return true
	case recorded:
		return r.heldBy(held)
	default: // the first release's agents keep no record, and report no work
		_, err := os.Stat(r.Workspace.Code())
		return err == nil && r.source.GetNode() == r.session.Name && r.source.GetWork() == nil
	}
}

// restore fills the workspace with the job's code and its latest files, and reports that to the cluster.
func (w *work) restore(ctx context.Context) error {
	all := w.restorers()
	remote := slices.DeleteFunc(slices.Clone(all), (*restorer).inPlace)
	spec := w.job.GetSpec()
	if err := w.Workspace.FetchCode(ctx, w.session.Client, spec.GetId(), spec.GetCode()); err != nil {
		return err
	}
	held, _ := w.dir.record(w.Workspace)
	newFolder := len(remote) > 0
	for _, r := range all {
		if !slices.Contains(remote, r) {
			if err := r.repair(ctx, held); err != nil {
				return err
			}
			newFolder = newFolder || r.unrepaired // the whole versions must survive in the old folder
		}
	}
	ranks := map[int]uint32{}
	maps.Copy(ranks, held.Ranks)
	if newFolder {
		for _, r := range remote {
			maps.DeleteFunc(ranks, func(rank int, _ uint32) bool { return slices.Contains(r.ranks, rank) })
		}
		if err := w.move(ctx, remote, record{Folder: held.Folder, Ranks: maps.Clone(ranks)}); err != nil {
			return err
		}
		held.Folder = w.freeFolder()
	}
	if w.outputs != nil {
		w.outputs.SetCutOff(nil)
	}
	for _, rank := range w.globalRanks() {
		ranks[rank] = w.number
	}
	written := slices.ContainsFunc(all, func(r *restorer) bool { return r.written }) && w.hasCheckpoint()
	err := w.dir.updateRecord(w.Workspace, func(now *record) {
		*now = record{
			Attempt: w.number, NodeRank: w.Assignment.GetNodeRank(), Ranks: ranks, Folder: held.Folder,
			Written: written, Running: true, Pending: w.outputs != nil,
		}
	})
	if err != nil {
		return err
	}
	// No one earlier folder can stand in for this attempt's if it has the files of several.
	var earlier []string
	if len(all) == 1 {
		earlier = all[0].folders()
	}
	w.announce(written, earlier)
	return nil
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

// move fetches the files that the workspace lacks, and starts a new folder in storage. The workspace has the record
// meanwhile until the restore has finished.
func (w *work) move(ctx context.Context, from []*restorer, meanwhile record) error {
	if len(from) > 0 {
		if err := w.dir.updateRecord(w.Workspace, func(now *record) { *now = meanwhile }); err != nil {
			return err
		}
	}
	w.makeMirrors(w.freeFolder())
	restarted := len(from) == 0
	for _, r := range from {
		if r.source.GetNode() == "" {
			continue
		}
		restarted = true
		if err := r.persist(ctx, r.fetch); err != nil {
			return err
		}
	}
	if w.outputs == nil || !restarted {
		return nil
	}
	return w.outputs.Inherit()
}

// repair replaces the workspace's cut-off files with their last whole versions, and fetches what has been deleted since
// its task ended. Storage is needed only in those cases, so that an outage holds up no other restart.
func (r *restorer) repair(ctx context.Context, held record) error {
	spec := r.job.GetSpec()
	r.written = r.written || held.Written || record{}.countCheckpoints(spec, held.CutOff) > 0
	if len(held.CutOff)+len(held.Deleted) > 0 && r.outputs != nil {
		err := r.persist(ctx, func(ctx context.Context) error {
			files, err := r.lastWhole(ctx, held)
			if err != nil {
				return err
			}
			return r.bring(ctx, "storage", files, false)
		})
		if err != nil {
			return err
		}
	}
	counted := held.Checkpoints != nil
	if !r.written || counted && held.checkIntact(spec, r.fileNames()) == nil {
		return nil
	}
	return r.persist(ctx, func(ctx context.Context) error {
		var err error
		if r.outputs != nil {
			err = r.bringMissing(ctx)
		}
		fetching := len(r.furthest) > 0
		switch has := r.hasCheckpoint(); {
		case err == nil && !has && len(held.NeverWhole) == 0:
			return errDeleted
		case err == nil:
			return held.checkIntact(spec, r.fileNames())
		case has && !counted && !fetching && ctx.Err() == nil:
			r.log.Warn("could not check the workspace against storage, and nothing is known to be missing",
				"error", err)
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
	missing := slices.DeleteFunc(files, func(f wanted) bool { return present[f.Name] != nil })
	return r.bring(ctx, "storage", missing, false)
}

// mayHaveStored reports whether storage may hold checkpoints that the cluster was never told of, because their agent
// was cut off from it or is of the first release.
func (r *restorer) mayHaveStored() bool {
	told := r.source.GetWork()
	return r.outputs != nil && (told == nil || r.source.GetLost() && told.GetSave() != pb.TaskWork_SAVE_DONE)
}

// persist calls try until it succeeds, or has made no progress for RestoreWait since it failed. It tries only once for
// a job that is known to have no checkpoints.
func (r *restorer) persist(ctx context.Context, try func(context.Context) error) error {
	noting, stopNoting := context.WithCancel(ctx)
	var noter sync.WaitGroup
	noter.Go(func() {
		for awake.Sleep(noting, notePeriod) {
			if r.failing.Load() && r.session.Client.Trouble() == nil {
				r.waited.Add(int64(notePeriod))
			}
			r.note()
		}
	})
	defer func() {
		stopNoting()
		noter.Wait()
		r.progressNote.Store(nil)
		r.note()
	}()
	node, attempt, start := r.source.GetNode(), r.source.GetAttempt(), time.Now()
	if node == "" {
		node, attempt = r.session.Name, r.number-1
	}
	for pause := retryPause / 10; ; pause = min(2*pause, retryPause) {
		err := try(ctx)
		r.close()
		r.failing.Store(!errors.Is(err, errCopying))
		switch _, full := errors.AsType[noRoom](err); {
		case err == nil:
			return nil
		case ctx.Err() != nil:
			return context.Cause(ctx)
		case full:
			return err
		case errors.Is(err, errCopying) && r.written:
			r.setNote(func() string {
				return fmt.Sprintf("waiting for node %s to finish its last copy to storage (%s so far)",
					node, time.Since(start).Truncate(notePeriod))
			})
		case !r.written && r.mayHaveStored() && r.left() > 0 && !storage.Denied(err):
			r.setNote(func() string {
				return fmt.Sprintf("attempt %d on node %s may have stored checkpoints; waiting for storage, and "+
					"starting without them in %s: %.1000s", attempt, node, max(r.left(), 0), err)
			})
		case !r.written:
			r.tellUser(fmt.Sprintf("starting without the files of attempt %d on node %s, which is not known to have "+
				"written a checkpoint: %.1000s", attempt, node, err))
			return nil
		case r.left() <= 0:
			return lostWork{fmt.Errorf("the checkpoints that attempt %d had on node %s could not be fetched "+
				"within %s (the agent's --restore-wait): %.1000s", attempt, node, r.session.RestoreWait, err.Error())}
		default:
			r.setNote(func() string {
				return fmt.Sprintf("waiting for the checkpoints that attempt %d had on node %s, and "+
					"failing in %s: %.1000s", attempt, node, max(r.left(), 0), err)
			})
		}
		wake.After(ctx, pause)
	}
}

func (r *restorer) left() time.Duration {
	return r.session.RestoreWait - time.Duration(r.waited.Load())
}

// setNote changes the progress note. Only the first is reported at once, so that many agents do not flood the log.
func (r *restorer) setNote(progressNote func() string) {
	if r.progressNote.Swap(&progressNote) == nil {
		r.note()
	}
}

func (r *restorer) note() {
	var note string
	if progressNote := r.progressNote.Load(); progressNote != nil {
		note = strings.ToValidUTF8((*progressNote)(), "?")
	}
	if len(r.job.GetSources()) > 0 && note != r.snapshot().GetRestoreNote() {
		r.Update(func(s *pb.TaskStatus) { s.RestoreNote = note })
	}
}
