package transport

import (
	"fmt"

	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

// A member that is started on an old copy of its directory has forgotten entries
// that it acknowledged, and its vote could elect a leader that lacks them. It cannot
// tell by itself, so every member remembers how far each other's log has reached,
// and says so in each call and reply. Only committed entries count, since no
// leader ever cuts those from a log.

// LostEntriesError says that another member knows this one's log to have been longer.
type LostEntriesError struct {
	Witness    Member
	Held, Last uint64
}

func (e LostEntriesError) Error() string {
	return fmt.Sprintf("its log ends at entry %d, but member %s knows that it had reached entry %d", e.Last, e.Witness, e.Held)
}

// position is an index in the log of the leader of a term.
type position struct{ term, index uint64 }

// checkHeld must come before a message is acted on.
func (t *Transport) checkHeld(from uint64, message *peerpb.Message) error {
	held := message.GetReachedIndex()
	if held == 0 {
		return nil
	}
	if last := t.raft.LastIndex(); last < held {
		witness, _ := t.Roster().Find(from)
		err := LostEntriesError{Witness: witness, Held: held, Last: last}
		t.disown(err)
		return err
	}
	return nil
}

// Held returns, by member id, a committed index that each peer's log is known to have reached.
func (t *Transport) Held() map[uint64]uint64 {
	held := map[uint64]uint64{}
	for id, p := range t.Roster().peers {
		held[id] = p.held.Load()
	}
	return held
}

func (t *Transport) heldBy(id uint64) uint64 {
	if p := t.Roster().peers[id]; p != nil {
		return p.held.Load()
	}
	return 0
}

func (p *peer) noteHeld(index uint64) {
	for known := p.held.Load(); index > known && !p.held.CompareAndSwap(known, index); {
		known = p.held.Load()
	}
}

func (p *peer) noteMatch(acknowledged position) {
	p.matched.Store(&acknowledged)
	p.noteCommittedMatch()
}

// noteCommittedMatch lets a leader know of each write that the peer helped to commit, before it is acknowledged.
func (p *peer) noteCommittedMatch() {
	if matched, committed := p.matched.Load(), p.committed.Load(); matched != nil && matched.term == committed.GetTerm() {
		p.noteHeld(min(matched.index, committed.GetIndex()))
	}
}
