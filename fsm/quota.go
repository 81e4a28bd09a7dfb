package fsm

import (
	"github.com/dustin/go-humanize"

	"github.com/muster/muster/internal/api/keyrange"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The store is full while its size is at or over the quota. A full store rejects only requests that would make it
// larger, so the write that fills it succeeds and the next one fails. Unlike etcd's NOSPACE alarm, being full is not
// stored: it ends with the write that frees space.
//
// History, lost keys, barriers and sessions' results do not count. Each has its own limit, and deleting keys would not
// shrink them.

// leaseCost is a lease's size in bytes for the quota. Apply uses it, so changing it changes how old logs replay.
const leaseCost = 128

// entryLimits are the leader's limits, as carried by the latest entry. Zero means unlimited.
type entryLimits struct{ quotaBytes, leases int64 }

func limitsOf(entry *logpb.Entry) entryLimits {
	return entryLimits{quotaBytes: entry.GetQuotaBytes(), leases: entry.GetMaxLeases()}
}

// KnowsLimits reports whether an entry has carried the leader's limits since the last snapshot was loaded.
func (m *Machine) KnowsLimits() bool {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.state.limits != entryLimits{}
}

// size is what counts against the quota. It must be equal on all members, including one that loaded a snapshot.
func (s *state) size() int64 {
	size := s.keys.Size() + int64(s.leases.Len())*leaseCost + s.rendezvous.Size()
	if s.staged != nil {
		size += s.staged.keys.Size() + int64(s.staged.leases.Len())*leaseCost
	}
	return size
}

func (s *state) full() bool { return s.limits.quotaBytes > 0 && s.size() >= s.limits.quotaBytes }

// CheckRoom rejects a request that can only grow the store, if the store is full.
func (s *state) CheckRoom() *pb.Error {
	if s.full() {
		return s.noSpace()
	}
	return nil
}

func (s *state) noSpace() *pb.Error {
	return pb.Errorf(pb.Code_CODE_NO_SPACE,
		"the store is full: it has reached its quota of %s; delete keys, or raise --quota-backend-bytes",
		humanize.IBytes(uint64(s.limits.quotaBytes)))
}

// A round may use 1/roundShares of the quota. Ranks write to their round without credentials of their own, and one job
// must not fill the store for all others. Apply enforces this from version 2.
const roundShares = 4

// roundShare is the size of a round's keys and queues, and its limit. A zero limit means unlimited.
type roundShare struct {
	scope       keyrange.Scope
	size, limit int64
}

func (s *state) roundShare(fence *pb.Token) roundShare {
	if fence == nil || s.limits.quotaBytes <= 0 {
		return roundShare{}
	}
	prefix, live := s.rendezvous.PrefixOfRound(fence)
	if !live {
		return roundShare{}
	}
	scope := keyrange.Scope(prefix + "/")
	return roundShare{scope: scope, size: s.keys.SizeOf(scope), limit: max(s.limits.quotaBytes/roundShares, 1)}
}

func (r roundShare) exceeded() *pb.Error {
	return pb.Errorf(pb.Code_CODE_NO_SPACE,
		"the round's store is full: a round may hold %s, a quarter of the quota; delete its keys, "+
			"or raise --quota-backend-bytes",
		humanize.IBytes(uint64(r.limit)))
}

func (s *state) checkRoomForLease() *pb.Error {
	if limit := s.limits.leases; limit > 0 && int64(s.leases.Len()) >= limit {
		return pb.Errorf(pb.Code_CODE_TOO_MANY,
			"the cluster has reached its limit of %d leases; revoke some, or raise --max-leases", limit)
	}
	return s.CheckRoom()
}
