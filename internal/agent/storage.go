package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/muster/muster/internal/job/workspace"
	"github.com/muster/muster/internal/plumbing/wake"
	"github.com/muster/muster/internal/storage"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	defaultSyncPeriod = 30 * time.Second
	maxSyncPause      = 30 * time.Second
	// syncParting is how long a copy that has been told to end is waited for. One on a dead mount never does.
	syncParting = 10 * time.Second
	savingNote  = "making the last copy to storage"
)

// How long the last copy may take once a task's processes are gone, and once the agent is leaving too.
var (
	lastSyncLimit    = time.Hour
	leavingSyncLimit = time.Minute
)

var errTakenOver = errors.New("the job's next attempt has taken over")

// syncers copies outputs to the jobs' checkpoint_storage.
type syncers struct {
	mu sync.Mutex
	// latest lets only one syncer at a time write a workspace's keys.
	latest map[workspace.Dir]*syncer
}

// syncer works for one attempt.
type syncer struct {
	*attempt
	period time.Duration
	cancel context.CancelCauseFunc
	ended  chan struct{}

	noting sync.Mutex
	// passes has the outcome of each mirror's latest pass.
	passes []pass
	note   string
}

type pass struct {
	storage.Tally
	err error
	// complete: it began after the task's end, and succeeded.
	complete bool
}

// accompany is a companion.
func (all *syncers) accompany(leaving context.Context, at *attempt) {
	block := at.Assignment.GetJob().GetSpec().GetCheckpointStorage()
	if block == nil {
		return
	}
	ctx, cancel := context.WithCancelCause(context.WithoutCancel(leaving))
	defer cancel(nil)
	mirrors := mirrorsOf(at)
	s := &syncer{
		attempt: at, period: cmp.Or(time.Duration(block.GetSyncPeriodMs())*time.Millisecond, defaultSyncPeriod),
		cancel: cancel, ended: make(chan struct{}), passes: make([]pass, len(mirrors)),
	}
	defer all.takeOver(s)()

	var copying sync.WaitGroup
	for i, mirror := range mirrors {
		copying.Go(func() { s.keepCopying(ctx, i, mirror) })
	}
	copied, stopped := context.WithCancel(context.Background())
	go func() { copying.Wait(); stopped() }()

	<-at.gone
	s.show(nil)
	limit, parting := lastSyncLimit, leavingSyncLimit
	defer time.AfterFunc(limit, func() { cancel(fmt.Errorf("gave up after %s", limit)) }).Stop()
	defer context.AfterFunc(leaving, func() {
		if wake.After(ctx, parting) {
			cancel(errors.New("the agent has left"))
		}
	})()
	select {
	case <-copied.Done():
	case <-ctx.Done():
		wake.After(copied, syncParting)
	}
	s.show(context.Cause(ctx))
}

// takeOver ends the last copy of an earlier attempt, whose files are this one's too.
func (all *syncers) takeOver(s *syncer) (release func()) {
	all.mu.Lock()
	earlier := all.latest[s.Workspace]
	all.latest[s.Workspace] = s
	all.mu.Unlock()
	if earlier != nil {
		earlier.cancel(errTakenOver)
		<-earlier.ended
	}
	return func() {
		all.mu.Lock()
		defer all.mu.Unlock()
		if close(s.ended); all.latest[s.Workspace] == s {
			delete(all.latest, s.Workspace)
		}
	}
}

// mirrorsOf gives event files a mirror of their own, so that no checkpoint holds them up.
func mirrorsOf(at *attempt) []*storage.Mirror {
	job, dir := at.Assignment.GetJob(), string(at.Workspace)
	cfg := storage.Config{Block: job.GetSpec().GetCheckpointStorage(), Secrets: at.Assignment.GetSecrets()}
	open := func(ctx context.Context) (storage.Store, error) { return storage.Open(ctx, cfg) }
	layout := storage.Layout{Job: job}
	layout.Cluster, _, _ = at.session.Client.Identity()
	return []*storage.Mirror{{
		Open: open, Dir: dir, Grows: workspace.Grows, Ledger: filepath.Join(dir, "synced-outputs.json"), To: layout.Node(at.session.Name),
		Folders: append(slices.Collect(maps.Keys(workspace.OutputFolders(job.GetSpec()))), workspace.RanksDir, workspace.UserLogsDir),
	}, {
		Open: open, Dir: dir, Grows: workspace.Grows, Ledger: filepath.Join(dir, "synced-tensorboard.json"), To: layout.TensorBoard(),
		Folders: []string{workspace.TensorBoardDir}, Strip: workspace.TensorBoardDir,
	}}
}

// keepCopying returns after a complete pass, or when ctx ends.
func (s *syncer) keepCopying(ctx context.Context, index int, mirror *storage.Mirror) {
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
	// The first pass comes early, to show a wrong credential while someone is looking.
	pause, backoff, gone := storage.Settle(s.period), retryPause, s.gone
	for {
		select {
		case <-time.After(pause):
		case <-gone:
		case <-ctx.Done():
			return
		}
		last, settle := wake.Closed(s.gone), storage.Settle(s.period)
		if last {
			gone, settle = nil, 0
		}
		tally, err := mirror.Copy(ctx, settle)
		if err != nil && ctx.Err() != nil {
			return
		}
		switch record(pass{tally, err, last && err == nil}); {
		case err != nil:
			pause, backoff = backoff, min(2*backoff, maxSyncPause)
		case last:
			return
		default:
			pause, backoff = s.period, retryPause
		}
	}
}

// show puts the state of the copies on the job. end is why no more will be tried, if so.
func (s *syncer) show(end error) {
	s.noting.Lock()
	defer s.noting.Unlock()
	var trouble error
	var leftOut []string
	complete := true
	for _, p := range s.passes {
		trouble, leftOut, complete = cmp.Or(trouble, p.err), append(leftOut, p.LeftOut...), complete && p.complete
	}
	var note string
	switch {
	case complete && len(leftOut) > 0:
		note = fmt.Sprintf("%s, leaving out %d, such as %s", pb.StorageSaved, len(leftOut), leftOut[0])
	case complete:
		note = pb.StorageSaved
	case end != nil && trouble != nil:
		note = fmt.Sprintf("not all saved to storage: %v: %.1000s", end, trouble)
	case end != nil:
		note = fmt.Sprint("not all saved to storage: ", end)
	case trouble != nil:
		note = fmt.Sprintf("storage is failing, and will be tried again: %.1000s", trouble)
	case wake.Closed(s.gone):
		note = savingNote
	}
	if note == s.note {
		return
	}
	if !complete && (trouble != nil || end != nil) {
		s.log.Warn("could not copy to storage", "note", note)
	} else if note != savingNote {
		s.log.Info(cmp.Or(note, "storage works again"))
	}
	s.note = note
	s.Update(func(status *pb.TaskStatus) { status.StorageNote = strings.ToValidUTF8(note, "?") })
}
