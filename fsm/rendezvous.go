package fsm

import (
	"github.com/muster/muster/fsm/internal/rendezvous"
	"github.com/muster/muster/internal/api/keyrange"
	pb "github.com/muster/muster/proto/muster/v1"
)

// CheckFence returns nil if there is no fence or its round is live.
func (m *Machine) CheckFence(fence *pb.Token) *pb.Error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.state.checkFence(fence)
}

// FenceTopic is the topic that is woken when a fence's round ends.
func FenceTopic(fence *pb.Token) string { return rendezvous.FenceTopic(fence) }

func (s *state) checkFence(fence *pb.Token) *pb.Error {
	if fence == nil {
		return nil
	}
	return s.rendezvous.CheckFence(fence)
}

// The state's exported methods implement rendezvous.Host and jobs.Host, by which those tables reach the rest of it.

func (s *state) Now() int64        { return s.now }
func (s *state) UnixMillis() int64 { return s.unixMillis }
func (s *state) Version() uint32   { return s.version }
func (s *state) Wake(topic string) { s.applied.Topics = append(s.applied.Topics, topic) }

func (s *state) LeaseRenewedAt(id int64) (int64, bool) {
	found, alive := s.leases.Get(id)
	return found.RenewedAt, alive
}

func (s *state) DeletePrefix(prefix string) {
	scope := keyrange.ScopeOf([]byte(prefix))
	all := scope.All()
	s.keys.StopMetering(scope)
	s.keys.Delete(all)
	s.keys.DeleteQueues(all)
	s.commit()
}
