package agent

import (
	"cmp"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"golang.org/x/sync/singleflight"

	"github.com/muster/muster/internal/jobs/agent/task"
	"github.com/muster/muster/internal/jobs/workspace"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	lockName  = "agent.lock"
	idName    = "agent.id"
	trashName = "trash"
	// formatName is the file that holds format, which is the version of the layout of the directory and its workspaces.
	formatName = "format"
	format     = "1"
	// stampName is the file in a workspace that says when its job was submitted.
	stampName = "submitted"
)

var validID = regexp.MustCompile(`^[a-z2-7]{26}$`)

// workDir is the directory that an agent has to itself.
type workDir struct {
	path string
	// id is the same for every agent that has had the directory.
	id   string
	lock *flock.Flock

	mu    sync.Mutex
	inUse map[workspace.Dir]int
	// owners has the one attempt that may change each workspace's record, and write its files in storage.
	owners map[workspace.Dir]*work

	probes singleflight.Group

	recording sync.Mutex
	// unwritten has the records that could not be written to disk.
	unwritten map[workspace.Dir]record
}

func openWorkDir(path string) (_ *workDir, err error) {
	if path, err = filepath.Abs(path); err != nil {
		return nil, err
	}
	if err := os.MkdirAll(filepath.Join(path, trashName), 0o750); err != nil {
		return nil, fmt.Errorf("make the work directory: %w", err)
	}
	d := &workDir{
		path: path, lock: flock.New(filepath.Join(path, lockName)), inUse: map[workspace.Dir]int{},
		owners: map[workspace.Dir]*work{}, unwritten: map[workspace.Dir]record{},
	}
	if locked, err := d.lock.TryLock(); err != nil {
		return nil, fmt.Errorf("lock the work directory: %w", err)
	} else if !locked {
		return nil, fmt.Errorf("another agent is using the work directory %s; give each its own", path)
	}
	if err := d.load(); err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

func (d *workDir) load() error {
	found, err := readOrCreate(filepath.Join(d.path, formatName), format)
	if err != nil {
		return err
	} else if found != format {
		return fmt.Errorf("the work directory %s has format %.20q and this version of muster reads format %s; run a "+
			"newer one, or give another --work-dir", d.path, found, format)
	}
	idPath := filepath.Join(d.path, idName)
	if d.id, err = readOrCreate(idPath, strings.ToLower(rand.Text()[:26])); err == nil && !validID.MatchString(d.id) {
		return fmt.Errorf("%s is damaged; make sure that no job is running here, and delete it", idPath)
	}
	return err
}

// readOrCreate returns the word in a file. An empty file counts as missing: a power cut leaves no processes either.
func readOrCreate(path, initial string) (string, error) {
	saved, err := os.ReadFile(path)
	if word := strings.TrimSpace(string(saved)); word != "" || err != nil && !errors.Is(err, fs.ErrNotExist) {
		return word, err
	}
	return initial, os.WriteFile(path, []byte(initial+"\n"), 0o644)
}

func (d *workDir) close() { _ = d.lock.Unlock() }

// markSetting is the prefix of an environment setting that every process of this agent's jobs starts with.
func (d *workDir) markSetting() string { return task.MarkName + "=" + d.id + "/" }

func (d *workDir) mark(job *pb.Job) string {
	return fmt.Sprintf("%s/%d/%d/", d.id, job.GetSerial(), job.GetStatus().GetAttempt())
}

func (d *workDir) scratchPrefix() string { return "mu-" + d.id[:8] + "-" }

// removeScratch removes the temporary directories of an earlier agent's tasks.
func (d *workDir) removeScratch() {
	entries, _ := os.ReadDir(os.TempDir()) // a task will say what is wrong with it
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), d.scratchPrefix()) {
			_ = workspace.RemoveTree(filepath.Join(os.TempDir(), entry.Name()))
		}
	}
}

// use keeps a workspace from being pruned until release is called. release is never nil. If the workspace belongs to
// another cluster's job with the same id and serial, it is emptied first.
func (d *workDir) use(w workspace.Dir, submittedMs int64) (release func(), err error) {
	path, stamp := filepath.Join(string(w), stampName), fmt.Sprintln(submittedMs)
	found, _ := os.ReadFile(path) // a stamp lost in a power cut must not cost the job its checkpoints
	if len(found) > 0 && string(found) != stamp {
		err = d.discard(w)
	}
	d.mu.Lock()
	d.inUse[w]++
	d.mu.Unlock()
	if err == nil && string(found) != stamp {
		err = cmp.Or(os.MkdirAll(string(w), 0o755), os.WriteFile(path, []byte(stamp), 0o644))
	}
	return func() {
		touch(w)
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.inUse[w]--; d.inUse[w] == 0 {
			delete(d.inUse, w)
		}
	}, err
}

// belongsTo reports whether a workspace is a job's, and not that of another cluster's job with its id and serial.
func belongsTo(w workspace.Dir, job *pb.Job) bool {
	stamp, _ := os.ReadFile(filepath.Join(string(w), stampName)) // see use
	return len(stamp) == 0 || string(stamp) == fmt.Sprintln(job.GetStatus().GetSubmittedUnixMs())
}

func (d *workDir) used(w workspace.Dir) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.inUse[w] > 0
}

// touch records that a workspace is in use now.
func touch(w workspace.Dir) { _ = os.Chtimes(string(w), time.Time{}, time.Now()) } // it may never have been made

// discard moves a workspace to the trash in one step, unless it is in use.
func (d *workDir) discard(w workspace.Dir) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if _, err := os.Lstat(string(w)); d.inUse[w] > 0 || errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	d.forget(w)
	return os.Rename(string(w), filepath.Join(d.path, trashName, rand.Text()))
}
