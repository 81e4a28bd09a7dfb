// Package recent estimates how long an operation usually takes, from its last few durations.
package recent

import (
	"slices"
	"sync"
	"time"
)

const samples = 5

// Median follows a lasting change within three samples, and ignores a single stall. Its zero value is ready.
type Median struct {
	mu    sync.Mutex
	ring  [samples]time.Duration
	added int
}

func (m *Median) Add(took time.Duration) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.ring[m.added%samples] = took
	m.added++
}

// Get returns zero until there is a sample.
func (m *Median) Get() time.Duration {
	m.mu.Lock()
	ring, count := m.ring, min(m.added, samples)
	m.mu.Unlock()
	slices.Sort(ring[:count])
	return ring[max(count-1, 0)/2]
}
