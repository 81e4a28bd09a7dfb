package tcpstore

import (
	"sync"

	pb "github.com/muster/muster/proto/muster/v1"
)

// arrivals batches barrier arrivals. Ranks that arrive while an add to the barrier's key is in flight share the next
// add. Each gets the count after the whole batch, as if it had arrived last.
type arrivals struct {
	mu     sync.Mutex
	latest map[string]*arrivalBatch
}

type arrivalBatch struct {
	// ranks stops changing once closed is set. Both are guarded by arrivals.mu.
	ranks  int64
	closed bool

	done     chan struct{}
	response *pb.Response
	err      error
}

// count returns once an add that includes this arrival has been written.
func (a *arrivals) count(key []byte, write func(*pb.Request) (*pb.Response, error)) (*pb.Response, error) {
	a.mu.Lock()
	ahead := a.latest[string(key)]
	if ahead != nil && !ahead.closed {
		ahead.ranks++
		a.mu.Unlock()
		<-ahead.done
		return ahead.response, ahead.err
	}
	c := &arrivalBatch{ranks: 1, closed: ahead == nil, done: make(chan struct{})}
	if a.latest == nil {
		a.latest = map[string]*arrivalBatch{}
	}
	a.latest[string(key)] = c
	a.mu.Unlock()

	if ahead != nil {
		<-ahead.done
		a.mu.Lock()
		c.closed = true
		a.mu.Unlock()
	}
	c.response, c.err = write(add(key, c.ranks))
	close(c.done)

	a.mu.Lock()
	defer a.mu.Unlock()
	if a.latest[string(key)] == c {
		delete(a.latest, string(key))
	}
	return c.response, c.err
}
