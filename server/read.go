package server

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/internal/util/wake"
)

// A read is linearizable if it sees every entry that had committed when it
// arrived. It takes the leader's commit index, and then needs a majority to
// report, after the read arrived, that they are in no later term: any later
// leader would have needed the vote of one of them. No clock is involved.
//
// Raft's VerifyLeader cannot serve: it counts replies to earlier requests.

// readRound is the reads that share one confirmation.
type readRound struct {
	confirmed chan struct{}
	index     uint64
}

type readQueue struct {
	arrived wake.Signal

	mu sync.Mutex
	// open is the round that has not yet begun to be confirmed, if any.
	open *readRound
	// owedSince is when the round being confirmed began; zero if there is none.
	owedSince time.Time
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

func (q *readQueue) begin() *readRound {
	q.mu.Lock()
	defer q.mu.Unlock()
	round := q.open
	q.open, q.owedSince = nil, time.Now()
	return round
}

func (q *readQueue) finish(round *readRound, index uint64) {
	round.index = index
	close(round.confirmed)
	q.mu.Lock()
	defer q.mu.Unlock()
	q.owedSince = time.Time{}
}

func (q *readQueue) waitingSince() time.Time {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.owedSince
}

// catchUp reports whether, before ctx or limit ended, this member applied
// everything that had committed when it was called.
func (s *Server) catchUp(ctx, limit context.Context) bool {
	round := s.reads.join()
	select {
	case <-round.confirmed:
		return s.applied.await(ctx, limit, round.index)
	case <-ctx.Done():
	case <-limit.Done():
	}
	return false
}

func (s *Server) confirmReads() {
	for s.reads.arrived.Wait(s.ctx) {
		round := s.reads.begin()
		for e := s.awaitLeader(); e != nil; e = s.awaitLeader() {
			index, err := s.readIndex(e)
			if err == nil {
				s.reads.finish(round, index)
				break
			}
			wake.After(e.ctx, retryPause)
		}
	}
}

func (s *Server) readIndex(e *epoch) (uint64, error) {
	if e.office != nil {
		return s.confirmIndex(e.ctx, e.office, s.self.ID)
	}
	// The epoch's term will not do: it was read before the reads arrived.
	return s.transport.ReadIndex(e.ctx, e.leader, s.raft.CurrentTerm())
}

// confirmIndex is the leader's part. witness is a member that is already known
// to have been in no later term since the reads arrived.
func (s *Server) confirmIndex(ctx context.Context, o *office, witness uint64) (uint64, error) {
	select {
	case <-o.established:
	case <-ctx.Done():
		return 0, ctx.Err()
	}
	// Raft's only entry that the state machine never sees opens a term, and this
	// index is past it. The term is read second, so the index is this office's.
	// The roster may be one change behind: its majorities meet those of the next.
	index, roster := s.raft.CommitIndex(), s.transport.Roster()
	if s.raft.State() != raft.Leader || s.raft.CurrentTerm() != o.term {
		return 0, errNotLeader
	}
	needed := roster.Quorum() - 1
	if witness != s.self.ID && roster.IsVoter(witness) {
		needed--
	}
	if needed <= 0 {
		return index, nil
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	verdicts, asked := make(chan bool, len(roster.Voters)), 0
	for _, peer := range roster.Voters {
		if peer.ID != witness {
			asked++
			go func() {
				term, err := s.transport.Term(ctx, peer.ID)
				verdicts <- err == nil && term <= o.term
			}()
		}
	}
	for ; asked > 0; asked-- {
		if <-verdicts {
			if needed--; needed == 0 {
				return index, nil
			}
		}
	}
	return 0, errors.New("a majority did not confirm the leader")
}
