package fsm

import (
	"slices"

	pb "github.com/muster/muster/proto/muster/v1"
)

// Reconfigure applies the Raft configuration entry at index, whose members are ids. It drops the published URLs and the
// alarms of all other members.
func (m *Machine) Reconfigure(index uint64, ids []uint64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.state; index > s.index {
		s.index = index
		gone := func(id uint64) bool { return id != 0 && !slices.Contains(ids, id) }
		s.members = slices.DeleteFunc(slices.Clone(s.members), func(member *pb.Member) bool {
			return gone(member.GetId())
		})
		s.alarms = slices.DeleteFunc(slices.Clone(s.alarms), func(alarm *pb.Alarm) bool {
			return gone(alarm.GetMemberId())
		})
	}
}
