package fsm

import (
	"github.com/dustin/go-humanize"

	"github.com/muster/muster/internal/api/keyrange"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The store is full while its size is at or over the quota. A full store refuses
// whatever would make it larger, and nothing else, so the write that fills it
// still lands and the next one is refused. Being full is never stored: it ends
// with the write that makes room.
//
// History, lost keys, barriers and sessions' results do not count. Each has its
// own bound, and no delete would shrink them.

// leaseCost is what a lease counts for. Apply enforces it, so changing it changes what an old log means.
const leaseCost = 128

// entryLimits are the leader's, as the latest entry carried them. Zero is no limit.
type entryLimits struct{ quotaBytes, leases int64 }

func limitsOf(entry *logpb.Entry) entryLimits {
	return entryLimits{quotaBytes: entry.GetQuotaBytes(), leases: entry.GetMaxLeases()}
}

// KnowsLimits reports whether an entry has brought the leader's limits since the last snapshot was loaded.
func (m *Machine) KnowsLimits() bool {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.state.limits != entryLimits{}
}

// size must be the same on every member, one that has loaded a snapshot included.
func (s *state) size() int64 {
	size := s.keys.Size() + int64(s.leases.Len())*leaseCost + s.rendezvous.Size()
	if s.staged != nil {
		size += s.staged.keys.Size() + int64(s.staged.leases.Len())*leaseCost
	}
	return size
}

func (s *state) full() bool { return s.limits.quotaBytes > 0 && s.size() >= s.limits.quotaBytes }

// checkRoom is for a request that can only make the store larger.
func (s *state) checkRoom() *pb.Error {
	if s.full() {
		return s.noSpace()
	}
	return nil
}

func (s *state) noSpace() *pb.Error {
	return pb.Errorf(pb.Code_CODE_NO_SPACE, "the store is full: it has reached its quota of %s; delete keys, or raise --quota-backend-bytes",
		humanize.IBytes(uint64(s.limits.quotaBytes)))
}

// roundShares is how many rounds it takes to fill the store. Ranks write to their round with no credential of their
// own, and one job must not stop all others. Apply enforces it from version 2.
const roundShares = 4

// roundShare is what a round's keys and queues count for, and may. With a limit of zero there is nothing to check.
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
		"the round's store is full: a round may hold %s, a quarter of the quota; delete its keys, or raise --quota-backend-bytes",
		humanize.IBytes(uint64(r.limit)))
}

func (s *state) checkRoomForLease() *pb.Error {
	if most := s.limits.leases; most > 0 && int64(s.leases.Len()) >= most {
		return pb.Errorf(pb.Code_CODE_TOO_MANY, "the cluster has reached its limit of %d leases; revoke some, or raise --max-leases", most)
	}
	return s.checkRoom()
}

// CheckRoom is the rendezvous table's.
func (h rendezvousHost) CheckRoom() *pb.Error { return h.checkRoom() }
