package server

import (
	"cmp"
	"context"
	"fmt"
	"runtime"

	"github.com/dustin/go-humanize"

	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/watch"
)

// Limits bound what callers can make a member hold. Zero stands for the default.
type Limits struct {
	// QuotaBytes bounds the store, unless it is negative, and Leases its leases.
	// The leader's values count.
	QuotaBytes, Leases int64
	// Watchers and Waiters bound the watches open and the calls parked on this member.
	Watchers, Waiters int
	// PendingBytes bounds the calls that this member holds while they await a quorum or their turn.
	PendingBytes int64
}

// DefaultLimits has etcd's quota.
var DefaultLimits = Limits{
	QuotaBytes: 2 << 30, Leases: 1 << 22, PendingBytes: metering.DefaultPendingBytes,
	Watchers: watch.DefaultLimits.Watchers, Waiters: watch.DefaultLimits.Parked,
}

func (l Limits) withDefaults() Limits {
	d := DefaultLimits
	return Limits{
		QuotaBytes: cmp.Or(l.QuotaBytes, d.QuotaBytes), Leases: cmp.Or(l.Leases, d.Leases), PendingBytes: cmp.Or(l.PendingBytes, d.PendingBytes),
		Watchers: cmp.Or(l.Watchers, d.Watchers), Waiters: cmp.Or(l.Waiters, d.Waiters),
	}
}

// quota is zero if there is none, as entries have it.
func (l Limits) quota() int64 { return max(l.QuotaBytes, 0) }

// quota is the one in force. A snapshot does not hold it, so until the next entry
// this member's own stands in for the leader's.
func (s *Server) quota(status *pb.Status) int64 {
	if !s.machine.KnowsLimits() {
		return s.config.Limits.quota()
	}
	return status.GetQuotaBytes()
}

// spaceAlarms has NOSPACE while the store is full. It is not stored, so nobody has to clear it.
func (s *Server) spaceAlarms() []*pb.Alarm {
	status := s.machine.Status()
	quota := s.quota(status)
	if quota == 0 || status.GetUsedBytes() < quota {
		return nil
	}
	return []*pb.Alarm{{Kind: pb.Alarm_KIND_NOSPACE, MemberId: s.self.ID, Detail: fmt.Sprintf(
		"the store holds %s and its quota is %s; delete keys, or raise --quota-backend-bytes",
		humanize.IBytes(uint64(status.GetUsedBytes())), humanize.IBytes(uint64(quota)))}}
}

func (s *Server) applyLimits() {
	limits := s.config.Limits
	s.hub.Limits.Watchers, s.hub.Limits.Parked = limits.Watchers, limits.Waiters
	s.pending, s.proposals.meter = metering.NewBudget(limits.PendingBytes), s.metrics.calls
	s.scans = make(chan struct{}, scansPerCore*runtime.GOMAXPROCS(0))
}

// scansPerCore lets a few short scans pass a long one. More would only take memory.
const scansPerCore = 4

// awaitScanTurn takes a place in s.scans, unless it fails. A few bytes ask for a
// result of any size, which must not be built faster than it is sent.
func (s *Server) awaitScanTurn(ctx, limit context.Context, req *pb.Request) error {
	taken, refusal := s.pending.Admit(req)
	if refusal != nil {
		return s.metrics.calls.Failed(refusal)
	}
	defer s.pending.Return(taken)
	select {
	case s.scans <- struct{}{}:
	case <-ctx.Done():
		return s.interrupted(ctx)
	case <-limit.Done():
		return s.interrupted(limit)
	}
	if s.config.AwaitRoom != nil {
		s.config.AwaitRoom(ctx)
	}
	if ctx.Err() != nil {
		<-s.scans
		return s.interrupted(ctx)
	}
	return nil
}

// catchUpFor is catchUp for a caller's read, which counts as pending meanwhile.
func (s *Server) catchUpFor(ctx, limit context.Context, req *pb.Request) error {
	taken, refusal := s.pending.Admit(req)
	if refusal != nil {
		return s.metrics.calls.Failed(refusal)
	}
	defer s.pending.Return(taken)
	if !s.catchUp(ctx, limit) {
		return s.interrupted(wake.Ended(ctx, limit))
	}
	return nil
}
