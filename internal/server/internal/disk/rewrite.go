package disk

import (
	"errors"
	"fmt"
	"io"
	"os"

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

// admit is the part of opening a locked directory that concerns rewrites.
func (s *Store) admit(purpose Rewrite) error {
	unfinished, err := os.ReadFile(s.path(unfinishedFile))
	marked := !errors.Is(err, os.ErrNotExist)
	switch {
	case marked && err != nil:
		return err
	case marked && Rewrite(unfinished) != purpose:
		return fmt.Errorf("'muster %s' was cut short in it; run that again", unfinished)
	case purpose != Restore:
		return nil
	case marked && exists(s.path(identityFile)):
		// Beside a draft, the data counts as a set-up to be done again.
		return os.Rename(s.path(identityFile), s.path(draftFile))
	case marked:
		return nil
	}
	for _, name := range []string{identityFile, voteFile, boltLogFile, walDir, snapshotDir} {
		if exists(s.path(name)) {
			return errors.New("it holds a member's data, which a restore never overwrites; move it aside or choose another --data-dir")
		}
	}
	return s.replaceFile(unfinishedFile, []byte(purpose))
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
