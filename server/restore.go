package server

import (
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"slices"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backup"
	"github.com/muster/muster/internal/jobs/codepack"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/disk"
	"github.com/muster/muster/server/jobfiles/codestore"
)

// RestoreOptions say what to restore.
type RestoreOptions struct {
	File string
	// Bare accepts a file without its closing SHA-256.
	Bare bool
	// RevisionBump is added to the revision. Zero moves it past any revision that the old cluster can have reached.
	RevisionBump int64
}

// Backup describes a backup file.
type Backup struct {
	backup.File
	// State has the fields that the state machine knows.
	State *pb.Status
	// WithoutCode has the ids of the jobs that have not ended, and whose code is not in the file.
	WithoutCode []string
}

// InspectBackup checks a file by loading all of it.
func InspectBackup(options RestoreOptions) (Backup, error) {
	_, described, err := loadBackup(options)
	return described, err
}

func loadBackup(options RestoreOptions) (*fsm.Machine, Backup, error) {
	machine := fsm.New()
	file, err := backup.Read(options.File, options.Bare, machine.Restore)
	if err != nil {
		return nil, Backup{}, err
	}
	jobs := machine.Snapshot().JobsWithCode()
	// A snapshot that is still in its data directory has the code nearby.
	if dataDir, found := disk.DirOfSnapshot(options.File); found && options.Bare {
		file.Code = intactCodeIn(dataDir, jobs)
	}
	return machine, Backup{File: file, State: machine.Status(), WithoutCode: lackingCode(jobs, file.Code)}, nil
}

// intactCodeIn lists as much of the jobs' code as a data directory has undamaged.
func intactCodeIn(dataDir string, jobs []*pb.JobSpec) (code []backup.Archive) {
	for _, job := range oneForEachArchive(slices.Clone(jobs)) {
		archive := backup.ArchiveAt(job.GetCode(), filepath.Join(dataDir, codeDir, job.GetCode().GetSha256()), 0)
		if codepack.Validate(archive.Code) == nil && archive.Copy(io.Discard) == nil {
			code = append(code, archive)
		}
	}
	return code
}

func lackingCode(jobs []*pb.JobSpec, code []backup.Archive) (ids []string) {
	held := map[string]bool{}
	for _, archive := range code {
		held[archive.Code.GetSha256()] = true
	}
	for _, job := range jobs {
		if !held[job.GetCode().GetSha256()] {
			ids = append(ids, job.GetId())
		}
	}
	return ids
}

// Restore makes a new data directory for one member of a new cluster. Of the
// config it uses the name, directory, log store, initial cluster and token.
//
// The cluster's id depends on the file too. So the old cluster's members are
// refused, and so is one that was restored from another file, or not at all.
func Restore(config Config, options RestoreOptions) (restored Backup, cluster uint64, err error) {
	if options.RevisionBump < 0 || options.RevisionBump > fsm.MaxRevisionBump {
		return restored, 0, fmt.Errorf("the revision can be raised by 1 to %d", int64(fsm.MaxRevisionBump))
	}
	identity, err := config.identity()
	if err != nil {
		return restored, 0, err
	}
	// Reading a large backup takes long, and the directory must not be served if we are killed meanwhile.
	undo, err := disk.BeginRestore(config.DataDir)
	if err != nil {
		return restored, 0, err
	}
	machine, restored, err := loadBackup(options)
	if err != nil {
		return restored, 0, errors.Join(err, undo())
	}
	machine.ResetAfterRestore(options.RevisionBump)
	// The hash, unlike the file's digest, also tells apart revision bumps, and builds that restore differently.
	hash := machine.Snapshot().Hash()
	identity.ClusterID = digest("restored", []string{fmt.Sprint(identity.ClusterID, restored.Digest, hash)})
	store, err := disk.Open(disk.Options{
		Dir: config.DataDir, LogStore: config.LogStore, Identity: identity, Purpose: disk.Restore,
	})
	if err != nil {
		return restored, 0, err
	}
	defer store.Close()
	if err := restoreCode(config.DataDir, restored.Code); err != nil {
		return restored, 0, fmt.Errorf("cannot restore the jobs' code in %s: %w", config.DataDir, err)
	}
	return restored, identity.ClusterID, rewrite(store, disk.Restore, store.Identity, machine)
}

func restoreCode(dataDir string, code []backup.Archive) error {
	store, err := codestore.Open(filepath.Join(dataDir, codeDir), 0)
	if err != nil {
		return err
	}
	for _, archive := range code {
		if err := store.PutBeyondLimit(archive.Code, archive.Copy); err != nil {
			return err
		}
	}
	return nil
}

// rewrite has a directory begin with the machine's state, and the identity's members.
func rewrite(store *disk.Store, purpose disk.Rewrite, identity disk.Identity, machine *fsm.Machine) error {
	history := disk.History{Identity: identity, Index: machine.Position().Index, Save: machine.Snapshot().Save}
	return consensus.Rewrite(store, purpose, history)
}
