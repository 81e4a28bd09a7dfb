package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/launch/awake"
	"github.com/muster/muster/internal/util/wake"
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
	store  outputs.Store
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
	outputs.Mirrored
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
