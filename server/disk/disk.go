// Package disk manages a member's data directory: its identity, its log, its term and vote, and its snapshots.
//
//	lock        held while a member runs
//	identity    format version, ids, the initial cluster and the log store
//	vote.db     term, vote, and how far the log is known to reach
//	wal/        the log, or log.db with the bolt store
//	snapshots/  the two newest snapshots
//	code/       jobs' code, which package codestore keeps
//	unfinished  only while a restore or a recovery is under way
//
// Everything has a checksum. Open verifies everything that raft will read at startup, because raft reacts to damage by
// panicking or by silently dropping entries.
//
// The log, the votes and the snapshots implement hashicorp/raft's storage interfaces, and so use its types: types of
// our own would only add a layer. Nothing but package consensus runs raft.
package disk

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/gofrs/flock"
	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/internal/util/wholefile"
)

// The values of Options.LogStore.
const (
	WAL  = "wal"
	Bolt = "bolt"
)

const (
	lockFile     = "lock"
	identityFile = "identity"
	draftFile    = "identity.new"
	voteFile     = "vote.db"
	boltLogFile  = "log.db"
	walDir       = "wal"
	snapshotDir  = "snapshots" // raft chooses this name
)

var errNoDir = errors.New("no data directory was named: pass --data-dir")

// Options names the directory to open, and says how to initialise it if it is new.
type Options struct {
	Dir string
	// LogStore is WAL or Bolt. Empty means what the directory has, or WAL if it is new.
	LogStore string
	// Identity is recorded only if the directory is new.
	Identity Identity
	// Purpose is empty for normal operation.
	Purpose Rewrite
	// Join, if set, is called to get the identity of a new directory.
	Join   func() (Identity, error)
	Logger hclog.Logger
	// Appended, if set, is called with the duration of each log append, including its sync.
	Appended func(time.Duration)
	// Faults is nil except under test.
	Faults *Faults
}

type Store struct {
	// Identity is the stored identity, which may differ from Options.Identity.
	Identity Identity
	// Log retains the Data of appended entries and shares it with readers, so nobody may modify it.
	Log       raft.LogStore
	Stable    raft.StableStore
	Snapshots raft.SnapshotStore

	dir    string
	logger hclog.Logger
	lock   *flock.Flock
	votes  *voteStore
	log    *checkedLog
	failed chan error

	failOnce, closeOnce sync.Once
}

// Open locks the directory, sets it up if it is new, and verifies it.
func Open(opts Options) (*Store, error) {
	if opts.Dir == "" {
		return nil, errNoDir
	}
	if opts.LogStore != "" && opts.LogStore != WAL && opts.LogStore != Bolt {
		return nil, fmt.Errorf("there is no log store %q: choose %s or %s", opts.LogStore, WAL, Bolt)
	}
	s := &Store{
		dir:    opts.Dir,
		logger: cmp.Or(opts.Logger, hclog.NewNullLogger()),
		lock:   flock.New(filepath.Join(opts.Dir, lockFile)),
		failed: make(chan error, 1),
	}
	if err := s.open(opts); err != nil {
		_ = s.Close()
		return nil, s.explain(err)
	}
	return s, nil
}

func (s *Store) open(opts Options) error {
	// Check before creating the lock file, so that a rejected directory is left untouched.
	if _, err := s.checkUsable(opts.Purpose); err != nil {
		return err
	}
	if opts.Join != nil && !exists(s.path(identityFile)) {
		var err error
		if opts.Identity, err = opts.Join(); err != nil {
			return err
		}
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	if locked, err := s.lock.TryLock(); err != nil {
		return err
	} else if !locked {
		return ErrInUse
	}
	// Another process may have changed the directory before the lock was ours.
	if _, err := s.checkUsable(opts.Purpose); err != nil {
		return err
	}
	if opts.Purpose == Restore {
		if err := s.resetForRestore(); err != nil {
			return err
		}
	}
	if !exists(s.path(identityFile)) {
		if err := s.create(manifest{opts.Identity, cmp.Or(opts.LogStore, WAL)}, opts.Faults); err != nil {
			return err
		}
	}
	stored, err := readManifest(s.path(identityFile))
	if err != nil {
		return err
	}
	if opts.LogStore != "" && opts.LogStore != stored.LogStore {
		return fmt.Errorf("%w: it was made with --log-store=%s, not %s",
			ErrOtherLogStore, stored.LogStore, opts.LogStore)
	}

	if s.votes, err = openVotes(s.path(voteFile), s.fail); err != nil {
		return err
	}
	snapshots, err := openSnapshots(s.dir, s.logger.Named("snapshots"), s.votes, s.fail)
	if err != nil {
		return err
	}
	raw, err := s.openRawLog(stored.LogStore, opts.Faults)
	if err != nil {
		return err
	}
	s.log = &checkedLog{
		raw: raw, votes: s.votes, snapshots: snapshots, fail: s.fail, appended: opts.Appended,
		opened: time.Now(), writeMu: wake.NewLock(), markMu: wake.NewLock(),
	}
	if err := s.reconcile(snapshots); err != nil {
		return err
	}
	s.Identity, s.Log, s.Stable, s.Snapshots = stored.Identity, s.log, s.votes, snapshots
	if f := opts.Faults; f != nil {
		s.votes.write = f.votes(s.path(voteFile), s.votes.write)
		s.Snapshots = faultySnapshots{snapshots, f, s.log}
	}
	s.log.startMarking()
	return nil
}

func (s *Store) openRawLog(kind string, faults *Faults) (rawLog, error) {
	if kind != Bolt {
		return openWAL(s.path(walDir), s.logger.Named("wal"), faults)
	}
	log, err := openBolt(s.path(boltLogFile))
	if err != nil || faults == nil {
		return log, err
	}
	return faultyBoltLog{log, faults, s.path(boltLogFile)}, nil
}

// create initialises a new directory. The identity is written first under a draft name, and renamed last. So data next
// to a draft is an interrupted initialisation, and data with neither file has lost its identity.
func (s *Store) create(m manifest, faults *Faults) error {
	m.DataDirID = cmp.Or(m.DataDirID, rand.Uint64()|1)
	data := []string{voteFile, boltLogFile, walDir, snapshotDir}
	interrupted := exists(s.path(draftFile))
	for _, name := range data {
		if !interrupted && exists(s.path(name)) {
			return damaged("it holds %s but no %s file", name, identityFile)
		}
		if err := os.RemoveAll(s.path(name)); err != nil {
			return err
		}
	}
	if err := writeSynced(s.path(draftFile), encodeRecord(m)); err != nil {
		return err
	}
	err := createVotes(s.path(voteFile))
	if err != nil {
		return err
	}
	if m.LogStore == Bolt {
		err = createBolt(s.path(boltLogFile))
	} else {
		err = createWAL(s.path(walDir), faults.segmentBytes())
	}
	if err != nil {
		return err
	}
	if err := os.Mkdir(s.path(snapshotDir), 0o700); err != nil {
		return err
	}
	if err := wholefile.Sync(s.dir); err != nil {
		return err
	}
	if err := os.Rename(s.path(draftFile), s.path(identityFile)); err != nil {
		return err
	}
	return wholefile.Sync(s.dir, s.path(".."))
}

// AppendingFor is how long the append now in progress has taken, or 0 if there is none.
func (s *Store) AppendingFor() time.Duration { return s.log.appendingFor() }

// Failed delivers one error if damage is read or a write fails. The member must then stop.
func (s *Store) Failed() <-chan error { return s.failed }

// Close releases the directory. Shut raft down first.
func (s *Store) Close() (err error) {
	s.closeOnce.Do(func() {
		if s.log != nil {
			err = s.log.close()
		}
		if s.votes != nil {
			err = errors.Join(err, s.votes.close())
		}
		err = errors.Join(err, s.lock.Unlock())
	})
	return err
}

// fail reports err on Failed, if it is the first failure, and returns it.
func (s *Store) fail(err error) error {
	s.failOnce.Do(func() { s.failed <- s.explain(err) })
	return err
}

func (s *Store) path(elem ...string) string {
	return filepath.Join(s.dir, filepath.Join(elem...))
}

// exists returns false only if path certainly does not exist. Any other error shows up when the path is opened.
func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// writeSynced writes a file and makes both it and its name durable.
func writeSynced(path string, data []byte) error {
	if err := os.WriteFile(path, data, 0o600); err != nil {
		return err
	}
	return wholefile.Sync(path, filepath.Dir(path))
}
