// Package watch wakes whoever waits on the state machine: watchers of keys,
// waits for keys, and queries parked on a topic. Nothing is polled.
package watch

import (
	"context"
	"sync"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/wake"
	"github.com/muster/muster/internal/util/weakcache"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Hub must be told of each step that its machine takes, before the next.
type Hub struct {
	// Limits may be changed before the hub is used.
	Limits  Limits
	machine *fsm.Machine

	// large has the responses for revisions with many events.
	large weakcache.Cache[largeRevision, pb.WatchResponse]

	// An entry's wake-ups take mu after the entry has been applied. So whoever looks at the
	// state and then parks, under mu, misses nothing. It comes before the machine's lock.
	mu sync.Mutex
	// history ends with the last entry whose wake-ups are done. The machine may be one entry ahead.
	history  fsm.History
	watchers watcherIndex
	waits    map[string]*keyWaits
	topics   map[string]map[wake.Signal]struct{}
	parked   map[wake.Signal]struct{}
	// restores counts the times that the state has jumped.
	restores int
	progress progressSchedule
}

// NewHub returns the hub of a machine.
func NewHub(machine *fsm.Machine) *Hub {
	return &Hub{
		Limits: DefaultLimits, machine: machine, history: machine.History(), watchers: newWatcherIndex(),
		waits: map[string]*keyWaits{}, topics: map[string]map[wake.Signal]struct{}{},
		parked: map[wake.Signal]struct{}{},
	}
}

// Applied wakes those whom an entry concerns.
func (h *Hub) Applied(applied *fsm.Applied) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.history = h.machine.History()
	if applied.Imported {
		h.jumped(1) // any watcher may have missed something
	}
	if applied.AccessChanged {
		h.wakeAll()
	}
	for _, change := range applied.Changes {
		h.watchers.mark(change)
		if change.After != nil {
			h.keyWritten(change.After)
		}
	}
	for _, queue := range applied.Pushes {
		h.itemPushed(queue)
	}
	for _, topic := range applied.Topics {
		for signal := range h.topics[topic] {
			signal.Raise()
		}
	}
	h.reportProgress()
}

// Restored has everyone look at the state again, once the machine has loaded a snapshot.
func (h *Hub) Restored() {
	h.mu.Lock()
	defer h.mu.Unlock()
	unseen := h.history.Revision + 1
	h.history = h.machine.History()
	h.jumped(unseen)
}

// jumped has everyone look at the state again, and watchers from a revision on.
func (h *Hub) jumped(unseen int64) {
	h.restores++
	for w := range h.watchers.all {
		w.mark(unseen)
	}
	h.wakeAll()
}

func (h *Hub) wakeAll() {
	for signal := range h.parked {
		signal.Raise()
	}
	for w := range h.watchers.all {
		w.signal.Raise()
	}
}

// Query answers a read, parking it for as long as the machine says so. It
// returns neither response nor error if ctx ends first.
func (h *Hub) Query(ctx context.Context, req *pb.Request, guard fsm.Guard) (*pb.Response, *pb.Error) {
	signal := wake.NewSignal()
	h.mu.Lock()
	defer h.mu.Unlock()
	for ctx.Err() == nil {
		if err := guard.Check(); err != nil {
			return nil, err
		}
		response, topic, err := h.machine.Read(req)
		if response != nil || err != nil {
			return response, err
		}
		if err := h.admitWait(); err != nil {
			return nil, err
		}
		h.park(ctx, signal, req.GetFence(), topic)
	}
	return nil, nil
}

// park releases h.mu until the signal is raised, a topic or the fence is woken,
// the state is restored or ctx ends.
func (h *Hub) park(ctx context.Context, signal wake.Signal, fence *pb.Token, topics ...string) {
	if fence != nil {
		topics = append(topics, fsm.FenceTopic(fence))
	}
	h.parked[signal] = struct{}{}
	for _, topic := range topics {
		addTo(h.topics, topic, signal)
	}
	h.mu.Unlock()
	signal.Wait(ctx)
	h.mu.Lock()
	for _, topic := range topics {
		removeFrom(h.topics, topic, signal)
	}
	delete(h.parked, signal)
}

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

// Counts returns how many watches are open and how many calls are parked.
func (h *Hub) Counts() (watchers, parked int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(h.watchers.all), len(h.parked)
}

func addTo[K, V comparable](sets map[K]map[V]struct{}, key K, value V) {
	if sets[key] == nil {
		sets[key] = map[V]struct{}{}
	}
	sets[key][value] = struct{}{}
}

func removeFrom[K, V comparable](sets map[K]map[V]struct{}, key K, value V) {
	if delete(sets[key], value); len(sets[key]) == 0 {
		delete(sets, key)
	}
}
