package disk

import (
	"bytes"
	"errors"
	"fmt"
	"maps"
	"sync"
	"time"

	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/muster/muster/internal/util/recent"
	"github.com/muster/muster/internal/util/wake"
)

// These are raft's names for the term and for the two halves of a vote.
var (
	currentTermKey = []byte("CurrentTerm")
	voteTermKey    = []byte("LastVoteTerm")
	candidateKey   = []byte("LastVoteCand")
)

var votesKey = []byte("votes")

// votes is stored as a single record. With a Bolt key for each value, a damaged key would read as "never voted".
type votes struct {
	Numbers map[string]uint64 `json:"numbers"`
	Values  map[string][]byte `json:"values"`
	// HighWater is an index that the log or a snapshot is known to have reached.
	HighWater uint64 `json:"high_water"`
	// PeerIndexes maps each other member's id to a committed index that its log is known to have reached.
	PeerIndexes map[uint64]uint64 `json:"held,omitempty"`
}

// boltSyncs is how many syncs one Bolt transaction takes.
const boltSyncs = 2

// voteStore is raft's StableStore, and keeps the log's high-water mark.
//
// Raft saves a vote in three calls. A write for each would be slow, and a crash between them could record a vote for
// the previous candidate. So those calls change only memory, and flush writes them together. flush must precede
// anything that depends on the term or vote: a log entry, a snapshot, or any message except RequestVote.
//
// Lock order: writeMu, mu.
type voteStore struct {
	fail  func(error) error
	write func(votes) error
	// syncs tracks the duration of one sync, here and in the log.
	syncs recent.Median

	writeMu wake.Lock
	db      *raftboltdb.BoltStore // nil once closed

	mu      sync.Mutex // never held across I/O
	current votes
	// voteTerm is the first half of a vote, held back until Set supplies the candidate.
	voteTerm uint64
	// changes counts raft's changes to current, and written counts those that are on disk.
	changes, written uint64
}

func createVotes(path string) error {
	db, err := newBolt(path)
	if err != nil {
		return err
	}
	none := votes{Numbers: map[string]uint64{}, Values: map[string][]byte{}}
	return errors.Join(db.Set(votesKey, encodeRecord(none)), db.Close())
}

func openVotes(path string, fail func(error) error) (*voteStore, error) {
	db, err := openBolt(path)
	if err != nil {
		return nil, err
	}
	s := &voteStore{db: db, fail: fail, writeMu: wake.NewLock(), write: func(v votes) error {
		return db.Set(votesKey, encodeRecord(v))
	}}
	record, err := db.Get(votesKey)
	if err == nil {
		err = decodeRecord(record, &s.current)
	}
	if err != nil {
		_ = db.Close()
		return nil, unreadable(voteFile+": the term and vote", err)
	}
	return s, nil
}

// read returns the current votes. Their maps are copied on write, and must not be modified.
func (s *voteStore) read() votes {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current
}

// change must be called with mu held.
func (s *voteStore) change(edit func(*votes)) {
	s.current.Numbers, s.current.Values = maps.Clone(s.current.Numbers), maps.Clone(s.current.Values)
	edit(&s.current)
	s.changes++
}

// Set completes a vote and starts writing it, so that a candidate's write overlaps with its voters' writes.
func (s *voteStore) Set(key, value []byte) error {
	if !bytes.Equal(key, candidateKey) {
		return fmt.Errorf("raft saves %q, which is not part of a vote", key)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.change(func(v *votes) { v.Numbers[string(voteTermKey)], v.Values[string(key)] = s.voteTerm, bytes.Clone(value) })
	go func() { _ = s.flush() }() // a failure is reported through s.fail
	return nil
}

func (s *voteStore) SetUint64(key []byte, value uint64) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if bytes.Equal(key, voteTermKey) {
		s.voteTerm = value
	} else if s.current.Numbers[string(key)] != value {
		s.change(func(v *votes) { v.Numbers[string(key)] = value })
	}
	return nil
}

// Get returns nil for a key that was never set.
func (s *voteStore) Get(key []byte) ([]byte, error) { return s.read().Values[string(key)], nil }

// GetUint64 returns 0 for a key that was never set.
func (s *voteStore) GetUint64(key []byte) (uint64, error) { return s.read().Numbers[string(key)], nil }

// flush returns once the current term and vote are on disk. If they already are, it does not wait for a write of the
// high-water mark.
func (s *voteStore) flush() error {
	s.mu.Lock()
	wanted, done := s.changes, s.written == s.changes
	s.mu.Unlock()
	if done {
		return nil
	}
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	if s.written >= wanted { // written changes only under both locks
		return nil
	}
	return s.save(func(*votes) {})
}

// update changes and writes the fields that raft does not set.
func (s *voteStore) update(edit func(*votes)) error {
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	return s.save(edit)
}

// save must be called with writeMu held.
func (s *voteStore) save(edit func(*votes)) error {
	if s.db == nil {
		return errClosed
	}
	s.mu.Lock()
	next, changes := s.current, s.changes
	s.mu.Unlock()
	edit(&next)
	began := time.Now()
	if err := s.write(next); err != nil {
		return s.fail(fmt.Errorf("writing %s: %w", voteFile, err))
	}
	s.syncs.Add(time.Since(began) / boltSyncs)
	s.mu.Lock()
	defer s.mu.Unlock()
	edit(&s.current)
	s.written = changes
	return nil
}

func (s *voteStore) setHighWater(index uint64) error {
	return s.update(func(v *votes) { v.HighWater = index })
}

func (s *voteStore) close() error {
	err := s.flush()
	s.writeMu.Lock()
	defer s.writeMu.Unlock()
	db := s.db
	s.db = nil
	return errors.Join(err, db.Close())
}

// SyncVote returns once the term and vote in Stable are on disk. The log and the snapshot store do this themselves.
func (s *Store) SyncVote() error { return s.votes.flush() }

// SyncTime is how long a sync usually takes, or 0 before the first.
func (s *Store) SyncTime() time.Duration { return s.votes.syncs.Get() }

// PeerIndexes returns what SavePeerIndexes last saved.
func (s *Store) PeerIndexes() map[uint64]uint64 { return s.votes.read().PeerIndexes }

// SavePeerIndexes saves the other members' log indexes that source returns, each time the high-water mark is checked.
func (s *Store) SavePeerIndexes(source func() map[uint64]uint64) { s.log.peerIndexes.Store(&source) }
