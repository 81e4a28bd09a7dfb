package watch

import "github.com/muster/muster/internal/util/wake"

// Subscribe returns a signal that each entry which wakes a topic raises, until
// cancel. Loading a snapshot does not raise it.
func (h *Hub) Subscribe(topic string) (signal wake.Signal, cancel func()) {
	signal = wake.NewSignal()
	h.mu.Lock()
	defer h.mu.Unlock()
	addTo(h.topics, topic, signal)
	return signal, func() {
		h.mu.Lock()
		defer h.mu.Unlock()
		removeFrom(h.topics, topic, signal)
	}
}
