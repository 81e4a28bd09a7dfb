package disk

import (
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"
)

const (
	// keptSnapshots keeps the previous snapshot too, for a transfer that chose it just before the newest was taken.
	keptSnapshots = 2
	// partialSuffix is on a snapshot's directory until raft has finished writing it.
	partialSuffix = ".tmp"
	// metaSumFile holds a checksum of raft's meta.json, which has a checksum of the state but none of itself.
	metaSumFile = "meta.sum"
	stateFile   = "state.bin" // raft chooses this name
)

// snapshotStore is raft's file store, but it verifies the metadata and never falls back to an older snapshot.
type snapshotStore struct {
	votes *voteStore
	files *raft.FileSnapshotStore
	dir   string
	fail  func(error) error
}

// quietLogger demotes the file store's per-file messages to the debug level.
type quietLogger struct{ hclog.Logger }

func (l quietLogger) Info(msg string, args ...any) { l.Debug(msg, args...) }

func openSnapshots(dataDir string, logger hclog.Logger, votes *voteStore,
	fail func(error) error) (*snapshotStore, error) {
	files, err := raft.NewFileSnapshotStoreWithLogger(dataDir, keptSnapshots, quietLogger{logger})
	if err != nil {
		return nil, err
	}
	s := &snapshotStore{files: files, dir: filepath.Join(dataDir, snapshotDir), votes: votes, fail: fail}
	names, err := os.ReadDir(s.dir)
	if err != nil {
		return nil, err
	}
	var newestTerm, newestIndex uint64
	var newestID string
	for _, name := range names {
		var term, index uint64
		if strings.HasSuffix(name.Name(), partialSuffix) {
			if err := os.RemoveAll(filepath.Join(s.dir, name.Name())); err != nil {
				return nil, err
			}
		} else if _, err := fmt.Sscanf(name.Name(), "%d-%d-", &term, &index); err == nil &&
			slices.Compare([]uint64{term, index}, []uint64{newestTerm, newestIndex}) >= 0 {
			newestTerm, newestIndex, newestID = term, index, name.Name()
		}
	}
	if newestID == "" {
		return s, nil
	}
	// The newest is chosen by name, because List skips one whose metadata it cannot parse.
	_, state, err := s.open(newestID)
	if err != nil {
		return nil, err
	}
	_ = state.Close()
	if listed, err := s.newest(); err != nil {
		return nil, err
	} else if listed.ID != newestID || listed.Index != newestIndex {
		return nil, damaged("snapshot %s: its metadata puts it out of order", listed.ID)
	}
	return s, nil
}

func metaSum(meta *raft.SnapshotMeta) uint32 {
	covered := fmt.Appendf(nil, "%s %d %d %d %d ",
		meta.ID, meta.Version, meta.Index, meta.Term, meta.ConfigurationIndex)
	for _, server := range meta.Configuration.Servers {
		covered = fmt.Appendf(covered, "%d %q %q ", server.Suffrage, server.ID, server.Address)
	}
	return crc32.Checksum(covered, castagnoli)
}

func (s *snapshotStore) Create(version raft.SnapshotVersion, index, term uint64, configuration raft.Configuration,
	configurationIndex uint64, transport raft.Transport,
) (raft.SnapshotSink, error) {
	if err := s.votes.flush(); err != nil {
		return nil, err
	}
	sink, err := s.files.Create(version, index, term, configuration, configurationIndex, transport)
	if err != nil {
		return nil, err
	}
	record := encodeRecord(metaSum(&raft.SnapshotMeta{
		ID: sink.ID(), Version: version, Index: index, Term: term,
		Configuration: configuration, ConfigurationIndex: configurationIndex,
	}))
	if err := writeSynced(filepath.Join(s.dir, sink.ID()+partialSuffix, metaSumFile), record); err != nil {
		return nil, errors.Join(err, sink.Cancel())
	}
	return sink, nil
}

// List returns only the newest snapshot. Given an older one, raft would fall back to it and then panic because the
// entries after it are gone.
func (s *snapshotStore) List() ([]*raft.SnapshotMeta, error) {
	all, err := s.files.List()
	return all[:min(1, len(all))], err
}

// newest returns the zero value if there is no snapshot.
func (s *snapshotStore) newest() (raft.SnapshotMeta, error) {
	list, err := s.List()
	if len(list) == 0 {
		return raft.SnapshotMeta{}, err
	}
	return *list[0], nil
}

func (s *snapshotStore) Open(id string) (*raft.SnapshotMeta, io.ReadCloser, error) {
	meta, state, err := s.open(id)
	// A missing file may only mean that newer snapshots have replaced this one.
	if errors.Is(err, ErrDamaged) && !errors.Is(err, fs.ErrNotExist) {
		return nil, nil, s.fail(err)
	}
	return meta, state, err
}

func (s *snapshotStore) open(id string) (*raft.SnapshotMeta, io.ReadCloser, error) {
	meta, state, err := s.files.Open(id)
	if err != nil {
		return nil, nil, unreadable("snapshot "+id, err)
	}
	if err := s.checkMeta(id, meta); err != nil {
		_ = state.Close()
		return nil, nil, unreadable("snapshot "+id+": its metadata", err)
	}
	return meta, state, nil
}

func (s *snapshotStore) checkMeta(id string, meta *raft.SnapshotMeta) error {
	record, err := os.ReadFile(filepath.Join(s.dir, id, metaSumFile))
	if err != nil {
		return err
	}
	var sum uint32
	if err := decodeRecord(record, &sum); err != nil {
		return err
	}
	state, err := os.Stat(filepath.Join(s.dir, id, stateFile))
	if err != nil {
		return err
	}
	if sum != metaSum(meta) || meta.Size != state.Size() {
		return errChecksum
	}
	return nil
}
