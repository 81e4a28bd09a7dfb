package disk

import "github.com/hashicorp/raft"

// reconcile reads the whole log and checks that log, snapshot and term agree. It also completes the operations that
// raft performs in two writes, in case a crash came between them.
func (s *Store) reconcile(snapshots *snapshotStore) error {
	snapshot, err := snapshots.newest()
	if err != nil {
		return err
	}
	if err := s.log.load(); err != nil {
		return err
	}
	first, last := s.log.bounds()
	var newest, atSnapshot raft.Log
	s.log.cache.get(last, &newest)
	if first <= snapshot.Index && snapshot.Index <= last && last != 0 {
		if err := s.log.get(snapshot.Index, &atSnapshot); err != nil {
			return err
		}
	}
	votes := s.votes.read()
	term := votes.Numbers[string(currentTermKey)]
	reached := max(last, snapshot.Index)

	switch {
	case reached < votes.HighWater:
		return damaged("the log ends at entry %d but had reached entry %d", reached, votes.HighWater)
	case first > snapshot.Index+1:
		return damaged("the log starts at entry %d, and no snapshot covers entries %d to %d",
			first, snapshot.Index+1, first-1)
	case term < max(newest.Term, snapshot.Term):
		return damaged("%s is at term %d but the log had reached term %d",
			voteFile, term, max(newest.Term, snapshot.Term))

	case last != 0 && first <= snapshot.Index && atSnapshot.Term != snapshot.Term:
		// The log ends before the snapshot or conflicts with it, so nothing could be appended.
		s.logger.Info("dropping the log that an installed snapshot replaced", "snapshot", snapshot.ID)
		return s.log.DeleteRange(first, last)
	case reached == 0 && term == 1:
		// Bootstrapping writes term 1 and then entry 1. Nobody votes or leads in that term.
		return s.votes.SetUint64(currentTermKey, 0)
	}
	return nil
}

// load verifies every entry, and leaves the newest in the cache.
func (l *checkedLog) load() error {
	err := catchPanic(func() (err error) {
		if l.first, err = l.raw.FirstIndex(); err != nil {
			return err
		}
		l.last, err = l.raw.LastIndex()
		return err
	})
	switch {
	case err != nil:
		return unreadable("the log", err)
	case l.first > l.last || (l.first == 0) != (l.last == 0):
		return damaged("the log starts at entry %d but ends at entry %d", l.first, l.last)
	}
	for index := max(1, l.first); index <= l.last; index++ {
		var entry raft.Log
		if err := l.read(index, &entry); err != nil {
			return err
		}
		l.cache.add(&entry)
	}
	return nil
}
