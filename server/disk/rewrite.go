package disk

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"github.com/hashicorp/raft"
)

// Rewrite is a reason to give a directory a new history. That takes several
// writes, so a file marks the directory until the last, and meanwhile it opens
// only for the same command to be run again.
type Rewrite string

// The rewrites, as the commands that do them.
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
		// A restore got no further than its first write. A recovery that did has changed nothing.
		return Restore, nil
	}
	return "", nil
}

func (s *Store) holdsData() bool {
	return slices.ContainsFunc([]string{identityFile, voteFile, boltLogFile, walDir, snapshotDir},
		func(name string) bool { return exists(s.path(name)) })
}

// admit refuses a directory that is not fit for the purpose, and reports whether
// it is marked. It changes nothing.
func (s *Store) admit(purpose Rewrite) (marked bool, err error) {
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
		return false, errors.New("it holds a member's data, which a restore never overwrites; move it aside or choose another --data-dir")
	}
	return false, nil
}

// BeginRestore marks a directory, so that from now on it opens only for a
// restore. undo leaves the directory as it was, and may be called until Open is.
func BeginRestore(dir string) (undo func() error, err error) {
	if dir == "" {
		return nil, errNoDir
	}
	s := &Store{dir: dir}
	if undo, err = s.beginRestore(); err != nil {
		return nil, s.explain(err)
	}
	return undo, nil
}

func (s *Store) beginRestore() (undo func() error, err error) {
	if marked, err := s.admit(Restore); marked || err != nil {
		return func() error { return nil }, err
	}
	unmark := func() error { return os.Remove(s.path(unfinishedFile)) }
	dir := filepath.Clean(s.dir)
	if exists(dir) {
		return unmark, s.replaceFile(unfinishedFile, []byte(Restore))
	}
	// The directory appears with its mark in it, since an empty one would be served.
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
	return func() error { return errors.Join(unmark(), os.Remove(dir)) }, syncPath(filepath.Dir(dir))
}

// resetForRestore has a locked directory set up anew, whatever an earlier restore left in it.
func (s *Store) resetForRestore() error {
	if err := s.replaceFile(unfinishedFile, []byte(Restore)); err != nil || !exists(s.path(identityFile)) {
		return err
	}
	// Beside a draft, the data counts as a set-up to be done again.
	return os.Rename(s.path(identityFile), s.path(draftFile))
}

// DirOfSnapshot returns the data directory in which path is a snapshot's state, if it is one.
func DirOfSnapshot(path string) (dir string, found bool) {
	path, err := filepath.Abs(path)
	snapshots := filepath.Dir(filepath.Dir(path))
	return filepath.Dir(snapshots), err == nil && filepath.Base(path) == stateFile && filepath.Base(snapshots) == snapshotDir
}

// History is what a rewritten directory starts from.
type History struct {
	Identity      Identity
	Configuration raft.Configuration
	// Index is the last entry that the state covers. It must be past the log's end.
	Index uint64
	Save  func(io.Writer) error
}

// Rewrite leaves the directory with one snapshot and an empty log. The store is
// then good only for closing.
func (s *Store) Rewrite(purpose Rewrite, history History) error {
	if err := s.rewrite(purpose, history); err != nil {
		return s.explain(err)
	}
	return nil
}

func (s *Store) rewrite(purpose Rewrite, history History) error {
	stored, err := readManifest(s.path(identityFile))
	if err != nil {
		return err
	}
	stored.Identity = history.Identity
	identity, err := encodeRecord(stored)
	if err != nil {
		return err
	}
	if err := s.replaceFile(unfinishedFile, []byte(purpose)); err != nil {
		return err
	}
	// In this order, the directory is whole after each step.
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
	// The mark is what notices if the snapshot goes missing.
	if err := s.votes.setHighWater(history.Index); err != nil {
		return err
	}
	if err := s.replaceFile(identityFile, identity); err != nil {
		return err
	}
	if err := os.Remove(s.path(unfinishedFile)); err != nil {
		return err
	}
	return syncPath(s.dir)
}

func (s *Store) saveSnapshot(history History, term uint64) error {
	// The file store wants a transport only to encode addresses.
	_, addresses := raft.NewInmemTransport("")
	sink, err := s.Snapshots.Create(raft.SnapshotVersionMax, history.Index, term, history.Configuration, history.Index, addresses)
	if err != nil {
		return err
	}
	if err := history.Save(sink); err != nil {
		return errors.Join(err, sink.Cancel())
	}
	return sink.Close()
}

// replaceFile leaves a file with its old contents or its new, whatever happens.
func (s *Store) replaceFile(name string, data []byte) error {
	if err := writeSynced(s.path(name+partialSuffix), data); err != nil {
		return err
	}
	if err := os.Rename(s.path(name+partialSuffix), s.path(name)); err != nil {
		return err
	}
	return syncPath(s.dir)
}
