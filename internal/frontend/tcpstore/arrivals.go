package tcpstore

import (
	"sync"

	pb "github.com/muster/muster/proto/muster/v1"
)

// arrivals merges the ranks that reach a barrier while an earlier add to its
// key is under way into one add. Each is told the count after them all, as if
// it had come last.
type arrivals struct {
	mu     sync.Mutex
	latest map[string]*crowd
}

type crowd struct {
	// Once closed is set, under the lock, ranks no longer changes.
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
	c := &crowd{ranks: 1, closed: ahead == nil, done: make(chan struct{})}
	if a.latest == nil {
		a.latest = map[string]*crowd{}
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
