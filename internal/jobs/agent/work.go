package agent

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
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
	// writtenPeriod is how often the workspace is scanned, until the task has written a checkpoint.
	writtenPeriod = time.Second
	// lookLimit is how long a stop may be delayed to find out which files the task has open.
	lookLimit = time.Second
	// writingGap is how long before its task ended a file must have been last written, to count as finished.
	writingGap = 5 * time.Second
	// maxFolders keeps a task's status small.
	maxFolders = 4
)

var errTakenOver = errors.New("the job's next attempt has taken over")

// work looks after the models and outputs of one attempt's task: it brings them to the workspace, tells the cluster
// of them, and copies them to storage.
type work struct {
	*attempt
	dir *workDir
	job *pb.Job
	// copying ends when the last copy is given up or taken over. released is closed once another attempt may own the
	// workspace.
	copying  context.Context
	giveUp   context.CancelCauseFunc
	released chan struct{}

	// outputs and events are nil if the job has no storage.
	outputs, events *outputs.Mirror
	// atStop has the changed files as they were just before the task was told to stop. It is nil if that is unknown.
	atStop map[string]outputs.Change
}

// acquire makes the attempt the owner of its workspace. If there is an owner already, acquire cancels that owner's last
// copy, since this attempt copies the same files. Without takeOver it returns nil instead.
func (at *attempt) acquire(takeOver bool) *work {
	d := at.session.dir
	w := &work{attempt: at, dir: d, job: at.Assignment.GetJob(), released: make(chan struct{})}
	w.copying, w.giveUp = context.WithCancelCause(context.Background())
	d.mu.Lock()
	earlier := d.owners[at.Workspace]
	if earlier != nil && !takeOver {
		d.mu.Unlock()
		return nil
	}
	d.owners[at.Workspace] = w
	d.mu.Unlock()
	if earlier != nil {
		earlier.giveUp(errTakenOver)
		<-earlier.released
	}
	r, _ := d.record(at.Workspace)
	w.makeMirrors(r.Folder)
	if r.Running {
		w.recordEnd(doubtAfterDeath(at.Workspace), nil)
	}
	return w
}

func (w *work) release() {
	w.giveUp(nil)
	w.dir.mu.Lock()
	defer w.dir.mu.Unlock()
	if close(w.released); w.dir.owners[w.Workspace] == w {
		delete(w.dir.owners, w.Workspace)
	}
}

func (w *work) layout() storage.Layout {
	cluster, _, _ := w.session.Client.Identity()
	return storage.Layout{Cluster: cluster, Job: w.job}
}

func (w *work) storageConfig() storage.Config {
	return storage.Config{Block: w.job.GetSpec().GetCheckpointStorage(), Secrets: w.Assignment.GetSecrets()}
}

// makeMirrors gives event files a mirror of their own, so that a large checkpoint does not delay them.
func (w *work) makeMirrors(folder uint32) {
	cfg, dir, layout := w.storageConfig(), string(w.Workspace), w.layout()
	if cfg.Block == nil {
		return
	}
	open := func(ctx context.Context) (storage.Store, error) { return storage.Open(ctx, cfg) }
	w.outputs = &outputs.Mirror{
		Open: open, Dir: dir, Grows: workspace.Grows, Ledger: filepath.Join(dir, "synced-outputs.json"),
		To:       layout.NodeFrom(w.session.Name, folder),
		Folders:  append(workFolders(w.job.GetSpec()), workspace.UserLogsDir),
		Manifest: true, Ending: w.ending,
	}
	w.events = &outputs.Mirror{
		Open: open, Dir: dir, Grows: workspace.Grows, Ledger: filepath.Join(dir, "synced-tensorboard.json"),
		To: layout.TensorBoard(), Folders: []string{workspace.TensorBoardDir}, Strip: workspace.TensorBoardDir,
	}
}

// workFolders returns the folders whose files follow a job. They also hold the ranks' logs, which do not.
func workFolders(spec *pb.JobSpec) []string {
	return append(slices.Sorted(maps.Keys(workspace.OutputFolders(spec))), workspace.RanksDir)
}

// follows reports whether a path in a workspace is one that follows the job.
func follows(spec *pb.JobSpec, name string) bool {
	within := func(folder string) bool { return workspace.Within(name, folder) }
	return filepath.IsLocal(name) && filepath.Clean(name) == name && !workspace.Grows(name) &&
		slices.ContainsFunc(workFolders(spec), within)
}

// checkpointLike matches the paths that trainers give to their checkpoints.
var checkpointLike = regexp.MustCompile(
	`(?i)ckpt|checkpoint|` +
		`\.(pt|pth|safetensors|distcp|bin|pkl|pickle|joblib|npz|h5|hdf5|keras|msgpack|pdparams|tar|zip)$`)

// isCheckpoint reports whether a job must not start without this path in its workspace. Results, logs and the
// dot-folders of tools follow the job too, but losing them does not fail it.
func isCheckpoint(spec *pb.JobSpec, name string) bool {
	var folder string
	for _, f := range workFolders(spec) {
		if workspace.Within(name, f) && len(f) > len(folder) {
			folder = f
		}
	}
	below := strings.TrimPrefix(name, folder)
	if _, inRank, ok := workspace.RankOfFile(name); ok {
		below = "/" + inRank
	}
	switch {
	case folder == "", workspace.Grows(name), strings.Contains(path.Dir("/"+below), "/."):
		return false
	case path.Ext(name) == ".log", strings.Contains(path.Base(name), "tfevents"):
		return false
	case folder != workspace.RanksDir && folder != workspace.CodeLogsDir:
		return true
	case folder == workspace.RanksDir && workspace.Within(below, "/"+workspace.Models):
		return true
	default: // these also hold logs, or an Eggroll rank's copy of the code
		return !isResult(name) && path.Ext(name) != ".py" && checkpointLike.MatchString(below)
	}
}

func isResult(name string) bool {
	_, below, inRank := workspace.RankOfFile(name)
	return inRank && workspace.Within(below, workspace.Result)
}

// workFiles returns, by name, the files in a workspace that follow its job.
func workFiles(w workspace.Dir, spec *pb.JobSpec) map[string]*pb.FileInfo {
	files := map[string]*pb.FileInfo{}
	root, err := os.OpenRoot(string(w))
	if err != nil {
		return files
	}
	defer root.Close()
	for _, file := range workspace.Walk(root, storage.MaxFiles, workFolders(spec)...) {
		if name := string(file.GetPath()); !workspace.Grows(name) {
			files[name] = file
		}
	}
	return files
}

// fileNames lists the regular files in the workspace that follow the job.
func (w *work) fileNames() (names []string) {
	for name, file := range workFiles(w.Workspace, w.job.GetSpec()) {
		if file.GetProblem() == "" {
			names = append(names, name)
		}
	}
	return names
}

func (w *work) hasCheckpoint() bool {
	return record{}.countCheckpoints(w.job.GetSpec(), w.fileNames()) > 0
}

// updateWork changes the work that is reported. An attempt that was placed at cluster version 1 reports none.
func (w *work) updateWork(change func(*pb.TaskWork)) {
	if len(w.job.GetSources()) == 0 {
		return
	}
	w.Update(func(s *pb.TaskStatus) {
		if s.Work == nil {
			s.Work = &pb.TaskWork{}
		}
		change(s.Work)
	})
}

// announce tells the cluster that the workspace holds the job's files. folders are where earlier attempts stored them.
func (w *work) announce(written bool, folders []string) {
	w.updateWork(func(told *pb.TaskWork) {
		told.Written = written
		if w.outputs == nil {
			return
		}
		told.Save = pb.TaskWork_SAVE_PENDING
		told.Folders = []string{w.outputs.To}
		for _, folder := range folders {
			if folder != w.outputs.To {
				told.Folders = append(told.Folders, folder)
			}
		}
		// The last folder is kept, since it is the one that is known to be complete.
		if extra := len(told.Folders) - maxFolders; extra > 0 {
			told.Folders = slices.Delete(told.Folders, maxFolders-1, maxFolders-1+extra)
		}
	})
}

// supervise runs the task, and watches what it writes and how it ends. run must stop the task when its context ends.
func (w *work) supervise(run func(stop context.Context)) {
	var watchers sync.WaitGroup
	running, ended := context.WithCancel(context.Background())
	stop, passOn := context.WithCancelCause(context.Background())
	defer passOn(nil)
	if r, _ := w.dir.record(w.Workspace); !r.Written {
		before := workFiles(w.Workspace, w.job.GetSpec()) // the code may include some
		watchers.Go(func() { w.awaitCheckpoint(running, before) })
	}
	watchers.Go(func() { w.markAlive(running) })
	watchers.Go(func() {
		select {
		case <-w.stopping.Done():
			w.lookBeforeStop()
			passOn(context.Cause(w.stopping))
		case <-running.Done():
		}
	})
	run(stop)
	end := ending{
		at: time.Now(), stopped: stop.Err() != nil, killed: w.killing.Err() != nil, succeeded: w.succeeded.Load(),
		status: w.snapshot(),
	}
	w.over.Store(true)
	ended()
	watchers.Wait()
	w.mu.Lock()
	end.at = cmp.Or(w.failedAt, end.at)
	end.atStop = w.atStop
	w.mu.Unlock()
	w.recordEnd(end.doubt, &end)
}

// awaitCheckpoint reports the task's first checkpoint. It scans once more after ctx has ended.
func (w *work) awaitCheckpoint(ctx context.Context, before map[string]*pb.FileInfo) {
	for live := true; live; {
		live = wake.After(ctx, writtenPeriod)
		for name, file := range workFiles(w.Workspace, w.job.GetSpec()) {
			if isCheckpoint(w.job.GetSpec(), name) && file.GetProblem() == "" && !proto.Equal(file, before[name]) {
				w.updateWork(func(told *pb.TaskWork) { told.Written = true })
				w.updateRecord(func(r *record) { r.Written = true })
				return
			}
		}
	}
}

func (w *work) lookBeforeStop() {
	if w.outputs == nil || w.snapshot().GetFailure() != "" { // a rank that has died has no files open
		return
	}
	limit, cancel := awake.WithTimeout(context.Background(), lookLimit)
	defer cancel()
	changes := make(chan map[string]outputs.Change, 1)
	go func() { changes <- w.outputs.Changes() }()
	select {
	case w.atStop = <-changes:
	case <-limit.Done():
	}
}

// recordEnd records that the task is gone, and which files it may have left unfinished. end is nil if no agent saw
// the task end.
func (w *work) recordEnd(doubt func(outputs.Change) outputs.Doubt, end *ending) {
	var cut, neverWhole, deleted []string
	if w.outputs != nil {
		cut = w.outputs.FindCutOff(doubt)
		w.outputs.SetCutOff(cut)
		// A task that deletes its checkpoint and then saves the next may have been ended in between.
		held, _ := w.dir.record(w.Workspace)
		neverWhole, deleted = w.outputs.Gaps(end != nil && !end.clean() && held.Written && !w.hasCheckpoint())
	}
	var checkpoints *int
	if end != nil {
		checkpoints = new(record{NeverWhole: neverWhole}.countCheckpoints(w.job.GetSpec(), w.fileNames()))
	}
	w.updateRecord(func(r *record) {
		r.Running = false
		r.Checkpoints = checkpoints
		r.CutOff, r.NeverWhole, r.Deleted = cut, neverWhole, deleted
	})
}

// updateRecord only logs a failed write, so it is for changes that the next agent can do without.
func (w *work) updateRecord(change func(*record)) {
	if err := w.dir.updateRecord(w.Workspace, change); err != nil {
		w.log.Warn("could not write the workspace's record", "error", err)
	}
}

// ending is how a task ended.
type ending struct {
	// at is when the task failed or, if it did not fail, when its last process exited.
	at              time.Time
	stopped, killed bool
	// succeeded says that the job has. What mpirun or Ray ran has no exit status here, and is always stopped.
	succeeded bool
	status    *pb.TaskStatus
	atStop    map[string]outputs.Change
}

// clean reports whether the task is known to have ended where its program chose to.
func (e ending) clean() bool {
	failed := func(p *pb.TaskProcess) bool { return p.GetExitCode() != 0 || p.ExitCode == nil && e.stopped }
	return e.succeeded || e.status.GetFailure() == "" && !slices.ContainsFunc(e.status.GetProcesses(), failed)
}

func (e ending) doubt(file outputs.Change) outputs.Doubt {
	clean, killed := e.clean(), e.killed
	for _, process := range e.status.GetProcesses() {
		killed = killed || process.GetExitCode() == 128+int32(syscall.SIGKILL)
	}
	then, changed := e.atStop[file.Name]
	untouched := changed && then.Modified.Equal(file.Modified)
	// A file that was not being written at the stop, and has changed since, is a save on the signal.
	onSignal := e.atStop != nil && !untouched && (!changed || then.Closed)
	switch {
	case then.Writing && (untouched || !clean):
		return outputs.Interrupted
	case then.Writing:
		return outputs.SomeDoubt
	case clean, untouched && then.Closed:
		return outputs.NoDoubt
	case onSignal && !killed, e.at.Sub(file.Modified) > writingGap:
		return outputs.SomeDoubt
	}
	return outputs.StrongDoubt
}
