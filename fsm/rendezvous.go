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

// rendezvousHost implements rendezvous.Host, which gives that table access to the rest of the state.
type rendezvousHost struct{ *state }

func (h rendezvousHost) Now() int64          { return h.now }
func (h rendezvousHost) NewToken() *pb.Token { return h.newToken() }
func (h rendezvousHost) Wake(topic string)   { h.applied.Topics = append(h.applied.Topics, topic) }

func (h rendezvousHost) LeaseRenewedAt(id int64) (int64, bool) {
	found, alive := h.leases.Get(id)
	return found.RenewedAt, alive
}

func (h rendezvousHost) DeletePrefix(prefix string) {
	scope := keyrange.ScopeOf([]byte(prefix))
	all := scope.All()
	h.keys.StopMetering(scope)
	h.keys.Delete(all)
	h.keys.DeleteQueues(all)
	h.commit()
}

func (h rendezvousHost) Version() uint32 { return h.version }
