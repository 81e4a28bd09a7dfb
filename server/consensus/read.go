package consensus

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/internal/util/wake"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
)

// This is Raft's ReadIndex. A read is linearizable if it sees every entry that had committed when it arrived. It takes
// the leader's commit index, and then needs a majority to report, after the read arrived, that they are in no later
// term: any later leader would have needed the vote of one of them. No clock is involved.

// readRound is the reads that share one confirmation.
type readRound struct {
	confirmed chan struct{}
	index     uint64
}

type readQueue struct {
	arrived wake.Signal
	// confirmingSince is when the round that is being confirmed began, or nil if there is none.
	confirmingSince atomic.Pointer[time.Time]

	mu sync.Mutex
	// open is the round that has not yet begun to be confirmed, if any.
	open *readRound
}

func (q *readQueue) join() *readRound {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.open == nil {
		q.open = &readRound{confirmed: make(chan struct{})}
		q.arrived.Raise()
	}
	return q.open
}

// CatchUp reports whether, before ctx or limit ended, this member applied
// everything that had committed when it was called.
func (n *Node) CatchUp(ctx, limit context.Context) bool {
	round := n.reads.join()
	select {
	case <-round.confirmed:
		return n.applied.await(ctx, limit, round.index)
	case <-ctx.Done():
	case <-limit.Done():
	}
	return false
}

func (n *Node) confirmReads() {
	q := &n.reads
	for q.arrived.Wait(n.ctx) {
		q.mu.Lock()
		round := q.open
		q.open = nil
		q.mu.Unlock()
		q.confirmingSince.Store(new(time.Now()))
		for l := n.AwaitLeader(); l != nil; l = n.AwaitLeader() {
			var err error
			if round.index, err = n.readIndex(l); err == nil {
				close(round.confirmed)
				q.confirmingSince.Store(nil)
				break
			}
			wake.After(l.Context, RetryPause)
		}
	}
}

func (n *Node) readIndex(l *Leadership) (uint64, error) {
	if l.Local {
		return n.confirmIndex(l.Context, l, n.self.ID)
	}
	// This member's term counts towards the majority. l.Term will not do, since it was read before the reads arrived.
	request := &peerpb.Message{Body: &peerpb.Message_ReadIndex{ReadIndex: &peerpb.ReadIndex{Term: n.Term()}}}
	reply, err := n.control(l.Context, l.Leader, request)
	return reply.GetReadIndex().GetIndex(), err
}

// confirmIndex is the leader's part. asker is already known to have been in no later term since the reads arrived.
func (n *Node) confirmIndex(ctx context.Context, l *Leadership, asker uint64) (uint64, error) {
	select {
	case <-l.established:
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	// Raft's only entry that the state machine never sees opens a term, and this index is past it. The term is read
	// second, so the index is of this term. The roster may be one change behind: its majorities meet those of the next.
	index, roster := n.CommitIndex(), n.Roster()
	if !n.leads(l.Term) {
		return 0, ErrNotLeader
	}
	needed := roster.Quorum() - 1
	if _, votes := findMember(roster.Voters, asker); votes {
		needed--
	}
	if needed <= 0 {
		return index, nil
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	confirmations, asked := make(chan bool, len(roster.Voters)), 0
	for _, voter := range roster.Voters {
		if voter.ID != asker {
			asked++
			go func() {
				reply, err := n.control(ctx, voter.ID, &peerpb.Message{Body: &peerpb.Message_Term{}})
				confirmations <- err == nil && reply.GetTerm() <= l.Term
			}()
		}
	}
	for ; asked > 0; asked-- {
		if <-confirmations {
			if needed--; needed == 0 {
				return index, nil
			}
		}
	}
	return 0, errors.New("a majority did not confirm the leader")
}
