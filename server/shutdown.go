package server

import (
	"context"
	"math"
	"time"

	"github.com/muster/muster/transport"
)

const (
	handOverTimeout = 2 * time.Second
	// settleTimeout bounds each wait in Close for work that is under way.
	settleTimeout = 2 * time.Second
)

// HandOver passes leadership on, if this member has it, and then sends clients
// elsewhere. It takes two seconds at most, or longer on slow machines. Calls under way go on until Close.
func (s *Server) HandOver() {
	defer s.leave()
	ctx, cancel := context.WithTimeout(s.leaving, handOverTimeout+s.allowance())
	defer cancel()
	if s.epoch.Load().office != nil && !s.abdicate(ctx) {
		s.logger.Warn("no other member took over in time")
	}
}

// abdicate reports false if ctx ended before another member led. An attempt can
// come to nothing, since raft's candidates ignore the order to campaign.
func (s *Server) abdicate(ctx context.Context) bool {
	for ctx.Err() == nil {
		e := s.epoch.Load()
		if e.leader != 0 && e.office == nil {
			return true
		}
		if e.office != nil {
			heir, others := s.chooseHeir(ctx)
			if others == 0 {
				return true // there is nobody to hand over to
			}
			if heir != nil {
				s.handTo(*heir)
			}
		}
		select {
		case <-e.ctx.Done():
		case <-time.After(s.electionTimeout() / 2):
		case <-ctx.Done():
		}
	}
	return false
}

func (s *Server) handTo(heir transport.Member) {
	s.logger.Info("handing leadership over", "to", heir.String())
	// The future is not awaited: it can hang, and only the outcome matters.
	s.raft.LeadershipTransferToServer(heir.Server().ID, heir.Server().Address)
}

// chooseHeir returns the most current member that can campaign, and how many are there.
func (s *Server) chooseHeir(ctx context.Context) (heir *transport.Member, others int) {
	var longest uint64
	voters := s.transport.Roster().Voters
	for member, standing := range s.poll(ctx, voters, handOverTimeout/4) {
		if standing.GetCanCampaign() && (heir == nil || standing.GetLastIndex() > longest) {
			heir, longest = &member, standing.GetLastIndex()
		}
	}
	for _, peer := range voters {
		if s.transport.Absence(peer.ID) == nil {
			others++
		}
	}
	return heir, others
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
	if s.files != nil {
		s.files.Close()
	}
	if s.disk == nil {
		return nil
	}
	return s.disk.Close()
}
