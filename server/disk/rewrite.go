package disk

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wholefile"
)

// Rewrite is an operation that gives a directory a new history. It takes several writes, so a marker file stays in the
// directory until the last one. While it does, the directory opens only to run the same command again.
type Rewrite string

// The rewrites, named after the commands that perform them.
const (
	// Restore fills a new directory.
	Restore Rewrite = "snapshot restore"
	// Recover replaces what a directory holds.
	Recover Rewrite = "recover"
)

const unfinishedFile = "unfinished"

// unfinished returns the rewrite that the directory is marked with, or "".
func (s *Store) unfinished() (Rewrite, error) {
	mark, err := os.ReadFile(s.path(unfinishedFile))
	switch {
	case err == nil && len(mark) == 0:
		return "", damaged("its %s file is empty", unfinishedFile)
	case !errors.Is(err, os.ErrNotExist):
		return Rewrite(mark), err
	case exists(s.path(unfinishedFile+partialSuffix)) && !s.holdsData():
		// A restore was interrupted during its first write. A recovery interrupted there has changed nothing.
		return Restore, nil
	}
	return "", nil
}

func (s *Store) holdsData() bool {
	return slices.ContainsFunc([]string{identityFile, voteFile, boltLogFile, walDir, snapshotDir},
		func(name string) bool { return exists(s.path(name)) })
}

// checkUsable rejects a directory that does not suit the purpose, and reports whether it has the marker of an
// unfinished rewrite. It changes nothing.
func (s *Store) checkUsable(purpose Rewrite) (marked bool, err error) {
	switch unfinished, err := s.unfinished(); {
	case err != nil:
		return false, err
	case unfinished != "" && unfinished != purpose:
		return true, fmt.Errorf("'muster %s' was cut short in it, or is still running; run that again", unfinished)
	case unfinished != "":
		return true, nil
	}
	switch isNew := !exists(s.path(identityFile)); {
	case isNew && (exists(s.path("member", "snap")) || exists(s.path("member", "wal"))):
		return false, ErrEtcdData
	case isNew && purpose == Recover:
		return false, errors.New("it holds no member; correct --data-dir")
	case purpose == Restore && s.holdsData():
		return false, errors.New(
			"it holds a member's data, which a restore never overwrites; move it aside or choose another --data-dir")
	}
	return false, nil
}

// BeginRestore marks a directory so that it opens only for a restore. undo removes the mark, and may be called at any
// time before Open.
func BeginRestore(dir string) (undo func() error, err error) {
	if dir == "" {
		return nil, errNoDir
	}
	s := &Store{dir: dir}
	defer func() { err = s.explain(err) }()
	if marked, err := s.checkUsable(Restore); marked || err != nil {
		return func() error { return nil }, err
	}
	unmark := func() error { return os.Remove(s.path(unfinishedFile)) }
	if dir = filepath.Clean(dir); exists(dir) {
		return unmark, s.replaceFile(unfinishedFile, []byte(Restore))
	}
	// Create the directory atomically with its marker, since a member would start on an empty one.
	draft := &Store{dir: filepath.Join(filepath.Dir(dir), "."+filepath.Base(dir)+".restore")}
	if err := os.MkdirAll(draft.dir, 0o700); err != nil {
		return nil, err
	}
	if err := draft.replaceFile(unfinishedFile, []byte(Restore)); err != nil {
		return nil, err
	}
	if err := os.Rename(draft.dir, dir); err != nil {
		return nil, err
	}
	return func() error { return errors.Join(unmark(), os.Remove(dir)) }, wholefile.Sync(filepath.Dir(dir))
}

// resetForRestore makes a locked directory count as new, whatever an earlier restore left in it.
func (s *Store) resetForRestore() error {
	if err := s.replaceFile(unfinishedFile, []byte(Restore)); err != nil || !exists(s.path(identityFile)) {
		return err
	}
	// Data next to a draft identity counts as an interrupted initialisation, which create redoes.
	return os.Rename(s.path(identityFile), s.path(draftFile))
}

// DirOfSnapshot returns the data directory that contains path, if path is a snapshot's state file.
func DirOfSnapshot(path string) (dir string, found bool) {
	path, err := filepath.Abs(path)
	snapshots := filepath.Dir(filepath.Dir(path))
	found = err == nil && filepath.Base(path) == stateFile && filepath.Base(snapshots) == snapshotDir
	return filepath.Dir(snapshots), found
}

// History is what a rewritten directory starts from.
type History struct {
	Identity      Identity
	Configuration raft.Configuration
	// Index is the last entry that the state covers. It must be past the log's end.
	Index uint64
	Save  func(io.Writer) error
}

// Rewrite replaces the directory's contents with one snapshot and an empty log. Afterwards the store may only be
// closed.
func (s *Store) Rewrite(purpose Rewrite, history History) (err error) {
	defer func() { err = s.explain(err) }()
	stored, err := readManifest(s.path(identityFile))
	if err != nil {
		return err
	}
	stored.Identity = history.Identity
	if err := s.replaceFile(unfinishedFile, []byte(purpose)); err != nil {
		return err
	}
	// In this order, the directory is consistent after each step.
	term := s.votes.read().Numbers[string(currentTermKey)] + 1
	if err := s.votes.SetUint64(currentTermKey, term); err != nil {
		return err
	}
	if err := s.saveSnapshot(history, term); err != nil {
		return err
	}
	if err := s.log.DeleteRange(s.log.bounds()); err != nil {
		return err
	}
	// The high-water mark detects a loss of the snapshot.
	if err := s.votes.setHighWater(history.Index); err != nil {
		return err
	}
	if err := s.replaceFile(identityFile, encodeRecord(stored)); err != nil {
		return err
	}
	if err := os.Remove(s.path(unfinishedFile)); err != nil {
		return err
	}
	return wholefile.Sync(s.dir)
}

func (s *Store) saveSnapshot(history History, term uint64) error {
	// The file store wants a transport only to encode addresses.
	_, addresses := raft.NewInmemTransport("")
	sink, err := s.Snapshots.Create(raft.SnapshotVersionMax, history.Index, term, history.Configuration,
		history.Index, addresses)
	if err != nil {
		return err
	}
	if err := history.Save(sink); err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}

func (s *Store) replaceFile(name string, data []byte) error {
	if err := writeSynced(s.path(name+partialSuffix), data); err != nil {
		return err
	}
	if err := os.Rename(s.path(name+partialSuffix), s.path(name)); err != nil {
		return err
	}
	return wholefile.Sync(s.dir)
}
