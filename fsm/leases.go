package fsm

import (
	"encoding/binary"
	"iter"
	"math"

	"github.com/cespare/xxhash/v2"

	"github.com/muster/muster/fsm/internal/lease"
	"github.com/muster/muster/internal/api/keyrange"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (s *state) CheckLease(id int64) *pb.Error {
	_, err := s.findLease(id)
	return err
}

func (s *state) findLease(id int64) (lease.Lease, *pb.Error) {
	found, ok := s.leases.Get(id)
	if !ok {
		return found, pb.Errorf(pb.Code_CODE_LEASE_NOT_FOUND,
			"lease %d does not exist: it has expired, was revoked, or was never granted", id)
	}
	return found, nil
}

func (s *state) grantLease(grant *pb.LeaseGrant) (*pb.Lease, *pb.Error) {
	id := grant.GetId()
	if _, taken := s.leases.Get(id); taken {
		return nil, pb.Errorf(pb.Code_CODE_LEASE_EXISTS, "lease %d already exists", id)
	}
	if err := s.checkRoomForLease(); err != nil {
		return nil, err
	}
	if id == 0 {
		id = s.unusedLeaseID()
	}
	return s.describeLease(s.leases.Renew(id, grant.GetTtlMs(), s.now, s.caller.Owner())), nil
}

// unusedLeaseID returns a hashed id, so that an id from another cluster, or from before a restore, almost certainly
// matches no lease.
func (s *state) unusedLeaseID() int64 {
	for {
		token := s.NewToken()
		seed := binary.BigEndian.AppendUint64(nil, token.GetIncarnation())
		seed = binary.BigEndian.AppendUint64(seed, token.GetSerial())
		id := int64(xxhash.Sum64(seed) & math.MaxInt64)
		if _, taken := s.leases.Get(id); id != 0 && !taken {
			return id
		}
	}
}

func (s *state) renewLease(id int64) (*pb.Lease, *pb.Error) {
	found, err := s.findLease(id)
	if err != nil {
		return nil, err
	}
	return s.describeLease(s.leases.Renew(id, found.TTL, s.now, found.Owner)), nil
}

func (s *state) endLease(id int64, expired bool) {
	s.leases.Remove(id)
	var removed []*Version
	for _, key := range s.keys.LeasedKeys(id) {
		removed = append(removed, s.keys.Delete(keyrange.Range{Start: key, Single: true})...)
	}
	s.commit()
	if expired {
		s.leasesExpired++
		s.keys.RememberLost(removed, s.unixMillis)
	}
	s.rendezvous.LeaseEnded(id, expired)
	s.jobs.LeaseEnded(id, expired)
}

func (s *state) describeLease(l lease.Lease) *pb.Lease {
	return &pb.Lease{Id: l.ID, TtlMs: l.TTL, RemainingMs: l.Deadline - s.now}
}

func (s *state) getLease(scope keyrange.Scope, get *pb.LeaseGet) (*pb.Lease, *pb.Error) {
	found, err := s.findLease(get.GetId())
	if err != nil {
		return nil, err
	}
	described := s.describeLease(found)
	if get.GetKeys() {
		visible := scope.All()
		for _, key := range s.keys.LeasedKeys(found.ID) {
			if visible.Contains(key) {
				described.Keys = append(described.Keys, scope.Relative(key))
			}
		}
	}
	return described, nil
}

func listLeases(records iter.Seq[*logpb.Record], now int64) *pb.LeaseList {
	list := &pb.LeaseList{}
	for record := range records {
		l := record.GetLease()
		list.Leases = append(list.Leases, &pb.Lease{
			Id: l.GetId(), TtlMs: l.GetTtlMs(), RemainingMs: l.GetDeadlineMs() - now,
		})
	}
	return list
}
