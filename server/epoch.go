package server

import (
	"context"
	"time"

	"github.com/hashicorp/raft"

	"github.com/muster/muster/transport"
)

// epoch is a stretch of time in which this member's idea of the leader stays
// the same. It may lag raft, so nothing rests on it for safety.
type epoch struct {
	term uint64
	// leader is zero if there is none.
	leader uint64
	// office is set if this member is the leader.
	office *office
	began  time.Time
	// ctx ends after the next epoch is in place.
	ctx context.Context
	end context.CancelFunc
}

func (s *Server) newEpoch(term, leader uint64, office *office) *epoch {
	e := &epoch{term: term, leader: leader, office: office, began: time.Now()}
	e.ctx, e.end = context.WithCancel(s.ctx)
	return e
}

// awaitLeader returns an epoch that has a leader, or nil once the server stops.
func (s *Server) awaitLeader() *epoch {
	for s.ctx.Err() == nil {
		e := s.epoch.Load()
		if e.leader != 0 {
			return e
		}
		<-e.ctx.Done()
	}
	return nil
}

func (s *Server) trackLeadership() {
	// Observations only prompt a fresh look, so dropping those that find one waiting is fine.
	observations := make(chan raft.Observation, 1)
	s.raft.RegisterObserver(raft.NewObserver(observations, false, func(o *raft.Observation) bool {
		_, ok := o.Data.(raft.LeaderObservation)
		return ok
	}))
	for {
		_, id := s.raft.LeaderWithID()
		s.enterEpoch(s.raft.CurrentTerm(), transport.MemberID(id))
		select {
		case <-observations:
		case <-s.ctx.Done():
			return
		}
	}
}

func (s *Server) enterEpoch(term, leader uint64) {
	last := s.epoch.Load()
	if leader == last.leader && (term == last.term || leader == 0) {
		return
	}
	var o *office
	if leader == s.self.ID {
		o = newOffice(term)
	}
	e := s.newEpoch(term, leader, o)
	s.epoch.Store(e)
	last.end()
	if o != nil {
		s.goroutines.Go(func() { s.lead(e.ctx, o) })
		s.goroutines.Go(func() { s.schedule(e.ctx, o) })
	}
	if leader == 0 {
		s.logger.Info("no leader", "term", term)
	} else {
		s.logger.Info("leader elected", "leader", s.nameOf(leader), "term", term)
		s.metrics.leaderChanges.Inc()
	}
}

func (s *Server) nameOf(id uint64) string {
	member, _ := s.transport.Refresh().Find(id)
	return member.String()
}
