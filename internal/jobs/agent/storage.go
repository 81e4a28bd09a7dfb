package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/jobs/outputs"
	"github.com/muster/muster/internal/util/awake"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	defaultSyncPeriod = 30 * time.Second
	maxSyncPause      = 30 * time.Second
	// cancelTimeout is how long to wait for a cancelled copy to end. A copy on a dead mount never ends.
	cancelTimeout = 10 * time.Second
	savingNote    = "making the last copy to storage"
	// unreachableTries is how often the last copy is tried if the job has no checkpoint and its storage has never
	// worked.
	unreachableTries = 3
)

// How long the last copy may take once a task's processes are gone, and once the agent is leaving too.
var (
	lastSyncLimit    = time.Hour
	leavingSyncLimit = time.Minute
)

var errAgentLeft = errors.New("the agent has left")

// syncer copies one task's outputs to its job's checkpoint_storage.
type syncer struct {
	*work
	period time.Duration
	// worked says that something has reached the storage.
	worked atomic.Bool

	noting sync.Mutex
	// passes has the outcome of each mirror's latest pass.
	passes  []pass
	note    string
	failing bool
}

type pass struct {
	outputs.Tally
	err error
	// complete says that the pass began after the task ended, and succeeded.
	complete bool
}

// save copies until the task is gone and the last copy is made or given up. Once leaving has ended, the last copy has
// shutdownLimit to finish.
func (w *work) save(leaving context.Context, shutdownLimit time.Duration) {
	if w.outputs == nil {
		return
	}
	mirrors, block := []*outputs.Mirror{w.outputs, w.events}, w.job.GetSpec().GetCheckpointStorage()
	s := &syncer{
		work: w, period: cmp.Or(time.Duration(block.GetSyncPeriodMs())*time.Millisecond, defaultSyncPeriod),
		passes: make([]pass, len(mirrors)),
	}
	ctx := w.copying
	var copying sync.WaitGroup
	for i, mirror := range mirrors {
		copying.Go(func() { s.keepCopying(ctx, i, mirror) })
	}
	copied, stopped := context.WithCancel(context.Background())
	go func() { copying.Wait(); stopped() }()

	<-w.gone
	s.show(nil)
	go func(limit time.Duration) {
		if awake.Sleep(ctx, limit) {
			w.giveUp(fmt.Errorf("gave up after %s", limit))
		}
	}(lastSyncLimit)
	defer context.AfterFunc(leaving, func() {
		if awake.Sleep(ctx, shutdownLimit) {
			w.giveUp(errAgentLeft)
		}
	})()
	select {
	case <-copied.Done():
	case <-ctx.Done():
		awake.Sleep(copied, cancelTimeout)
	}
	s.show(context.Cause(ctx))
}

// keepCopying returns after a complete pass, or when ctx ends.
func (s *syncer) keepCopying(ctx context.Context, index int, mirror *outputs.Mirror) {
	record := func(p pass) {
		s.noting.Lock()
		s.passes[index] = p
		s.noting.Unlock()
		s.show(nil)
	}
	mirror.Hung = func(err error) {
		if ctx.Err() == nil {
			record(pass{err: err})
		}
	}
	// The first pass comes early, so that a wrong credential shows while the user is still watching.
	pause, backoff, gone := outputs.Settle(s.period), retryPause, s.gone
	if len(s.snapshot().GetWork().GetFolders()) > 1 {
		pause = 0 // what was restored is stored again before the job changes it
	}
	for lastTries := 0; ; {
		select {
		case <-time.After(pause):
		case <-gone:
		case <-ctx.Done():
			return
		}
		last, settle := wake.Closed(s.gone), outputs.Settle(s.period)
		if last {
			if lastTries++; lastTries == 1 {
				backoff = retryPause
			}
			gone = nil
			settle = 0
		}
		tally, err := s.copy(ctx, mirror, settle)
		if err != nil && ctx.Err() != nil {
			return
		}
		if tally.Files > 0 || tally.Published {
			s.worked.Store(true)
		}
		held, _ := s.dir.record(s.Workspace)
		switch record(pass{tally, err, last && err == nil}); {
		case errors.Is(err, errDeleted):
			s.giveUp(errors.New("gave up"))
			return
		case err != nil && lastTries >= unreachableTries && !held.Written && !s.worked.Load():
			s.giveUp(errors.New("gave up, since the storage has never worked and the job wrote no checkpoint"))
			return
		case err != nil:
			pause, backoff = backoff, min(2*backoff, maxSyncPause)
		case last:
			return
		default:
			pause, backoff = s.period, retryPause
		}
	}
}

// copy makes one pass, which is a last one if settle is zero. A file that is missing by then stays in the manifest,
// unless the workspace is known to be as the task meant to leave it.
func (s *syncer) copy(ctx context.Context, mirror *outputs.Mirror, settle time.Duration) (outputs.Tally, error) {
	if mirror != s.outputs {
		return mirror.Copy(ctx, settle)
	}
	held, _ := s.dir.record(s.Workspace)
	if settle > 0 {
		mirror.KeepDeleted = held.Written && !s.hasCheckpoint() // the job may be about to save the next
		return mirror.Copy(ctx, settle)
	}
	spec, present := s.job.GetSpec(), s.fileNames()
	mirror.KeepDeleted = held.Checkpoints == nil || len(held.Deleted) > 0 || held.checkIntact(spec, present) != nil
	tally, err := mirror.Copy(ctx, 0)
	return tally, cmp.Or(err, held.checkIntact(spec, append(present, mirror.Stored()...)))
}

// show reports the state of the copies to the cluster, and records it. end, if set, is why no more will be tried.
func (s *syncer) show(end error) {
	s.noting.Lock()
	defer s.noting.Unlock()
	if wake.Closed(s.released) { // a copy on a dead mount has outlasted its attempt
		return
	}
	var trouble error
	var leftOut []string
	complete, outputs := true, s.passes[0]
	for _, p := range s.passes {
		trouble, leftOut, complete = cmp.Or(trouble, p.err), append(leftOut, p.LeftOut...), complete && p.complete
	}
	var note string
	switch {
	case complete:
		note = s.savedNote(leftOut)
	case end != nil && trouble != nil:
		note = fmt.Sprintf("%s: %v: %.1000s", pb.StorageNotSaved, end, trouble)
	case end != nil:
		note = fmt.Sprint(pb.StorageNotSaved, ": ", end)
	case trouble != nil:
		note = fmt.Sprintf("storage is failing, and will be tried again: %.1000s", trouble)
	case wake.Closed(s.gone):
		note = savingNote
	case len(outputs.Behind) > 0:
		note = fmt.Sprintf("storage is behind: %.200q is rewritten faster than it can be copied, or is kept open",
			outputs.Behind[0])
	}
	if work := s.snapshot().GetWork(); outputs.Published && len(work.GetFolders()) > 1 {
		s.updateWork(func(told *pb.TaskWork) { told.Folders = told.Folders[:1] })
	}
	if note == s.note {
		return
	}
	failing := !complete && (trouble != nil || end != nil)
	if failing {
		s.log.Warn("could not copy to storage", "note", note)
	} else if note != savingNote {
		s.log.Info(cmp.Or(note, "storage is up to date again"))
	}
	if complete || failing != s.failing {
		s.updateRecord(func(r *record) { r.Pending, r.Saved, r.Failing = !complete, complete, failing })
	}
	s.note = note
	s.failing = failing
	s.Update(func(status *pb.TaskStatus) {
		status.StorageNote = strings.ToValidUTF8(note, "?")
		switch {
		case status.Work == nil:
		case complete:
			status.Work.Save = pb.TaskWork_SAVE_DONE
		case end != nil && !errors.Is(end, errAgentLeft) && !errors.Is(end, errTakenOver): // another finishes those
			status.Work.Save = pb.TaskWork_SAVE_FAILED
		}
	})
}

func (s *syncer) savedNote(leftOut []string) string {
	note := pb.StorageSaved
	if len(leftOut) > 0 {
		note += fmt.Sprintf(", leaving out %d, such as %s", len(leftOut), leftOut[0])
	}
	if r, _ := s.dir.record(s.Workspace); len(r.CutOff) > 0 {
		note += fmt.Sprintf("; %d may have been cut off, such as %.200q: any whole version keeps the name, "+
			"and this one ends in %s", len(r.CutOff), r.CutOff[0], outputs.CutOffSuffix)
	}
	return note
}
