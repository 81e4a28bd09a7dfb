package disk

import (
	"errors"
	"fmt"
	"maps"
	"sync"

	raftboltdb "github.com/hashicorp/raft-boltdb/v2"
)

// currentTermKey is raft's name for the term.
var currentTermKey = []byte("CurrentTerm")

var votesKey = []byte("votes")

// votes is stored as a single record. With a Bolt key for each value, damage to
// a key would read as "never voted".
type votes struct {
	Numbers map[string]uint64 `json:"numbers"`
	Values  map[string][]byte `json:"values"`
	// HighWater is an index that the log or a snapshot is known to have reached.
	HighWater uint64 `json:"high_water"`
}

// voteStore is raft's StableStore, and keeps the log's high-water mark.
type voteStore struct {
	fail  func(error) error
	write func(votes) error

	mu      sync.Mutex
	db      *raftboltdb.BoltStore // nil once closed
	current votes
}

func createVotes(path string) error {
	db, err := newBolt(path)
	if err != nil {
		return err
	}
	return errors.Join(writeVotes(db, votes{Numbers: map[string]uint64{}, Values: map[string][]byte{}}), db.Close())
}

func writeVotes(db *raftboltdb.BoltStore, v votes) error {
	record, err := encodeRecord(v)
	if err != nil {
		return err
	}
	return db.Set(votesKey, record)
}

func openVotes(path string, fail func(error) error) (*voteStore, error) {
	db, err := openBolt(path)
	if err != nil {
		return nil, err
	}
	s := &voteStore{db: db, fail: fail, write: func(v votes) error { return writeVotes(db, v) }}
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

func (s *voteStore) update(change func(*votes)) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.db == nil {
		return errClosed
	}
	next := s.current
	next.Numbers, next.Values = maps.Clone(next.Numbers), maps.Clone(next.Values)
	change(&next)
	if err := s.write(next); err != nil {
		return s.fail(fmt.Errorf("writing %s: %w", voteFile, err))
	}
	s.current = next
	return nil
}

// read returns maps that update replaces but never modifies.
func (s *voteStore) read() votes {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.current
}

func (s *voteStore) Set(key, value []byte) error {
	return s.update(func(v *votes) { v.Values[string(key)] = append([]byte(nil), value...) })
}

func (s *voteStore) SetUint64(key []byte, value uint64) error {
	return s.update(func(v *votes) { v.Numbers[string(key)] = value })
}

// Get returns nil for a key that was never set.
func (s *voteStore) Get(key []byte) ([]byte, error) { return s.read().Values[string(key)], nil }

// GetUint64 returns 0 for a key that was never set.
func (s *voteStore) GetUint64(key []byte) (uint64, error) { return s.read().Numbers[string(key)], nil }

func (s *voteStore) setHighWater(index uint64) error {
	return s.update(func(v *votes) { v.HighWater = index })
}

func (s *voteStore) close() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	db := s.db
	s.db = nil
	return db.Close()
}
