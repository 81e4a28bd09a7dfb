package server

import (
	"context"
	"math"
	"time"

	"github.com/muster/muster/internal/pb/peerpb"
	"github.com/muster/muster/transport"
)

const (
	handOverTimeout = 2 * time.Second
	// settleTimeout bounds each wait in Close for work that is under way.
	settleTimeout = 2 * time.Second
)

// HandOver passes leadership on, if this member has it, and then sends clients
// elsewhere. It takes two seconds at most. Calls under way go on until Close.
func (s *Server) HandOver() {
	defer s.leave()
	e := s.epoch.Load()
	if e.office == nil || s.leaving.Err() != nil {
		return
	}
	ctx, cancel := context.WithTimeout(s.ctx, handOverTimeout)
	defer cancel()
	var heir *transport.Member
	var best *peerpb.Standing
	for member, standing := range s.poll(ctx, handOverTimeout/4) {
		if heir == nil || standing.GetLastIndex() > best.GetLastIndex() {
			heir, best = &member, standing
		}
	}
	if heir == nil {
		return
	}
	s.logger.Info("handing leadership over", "to", heir.Name)
	// The future is not awaited: it can hang, and only the outcome matters.
	s.raft.LeadershipTransferToServer(heir.Server().ID, heir.Server().Address)
	for e.leader == s.self.ID || e.leader == 0 {
		select {
		case <-e.ctx.Done():
			e = s.epoch.Load()
		case <-ctx.Done():
		}
		if ctx.Err() != nil {
			s.logger.Warn("no other member took over in time")
			return
		}
	}
}

// Close stops the member. Calls under way fail with CODE_CLOSED.
func (s *Server) Close() error { return s.close() }

func (s *Server) shutDown() error {
	ctx, cancel := context.WithTimeout(s.ctx, settleTimeout/4)
	defer cancel()
	s.writer.Close(ctx)
	return s.release()
}

// release ends whatever has been started.
func (s *Server) release() error {
	s.stop()
	if s.transport != nil {
		_ = s.transport.Close()
	}
	if s.raft != nil {
		// Raft never answers a proposal that it still holds at shutdown. Without
		// a transport it soon steps down, which answers them all.
		ctx, cancel := context.WithTimeout(context.Background(), settleTimeout)
		defer cancel()
		_ = s.unsettled.Acquire(ctx, math.MaxInt64)
		if err := s.raft.Shutdown().Error(); err != nil {
			return err
		}
	}
	s.goroutines.Wait()
	if s.disk == nil {
		return nil
	}
	return s.disk.Close()
}
