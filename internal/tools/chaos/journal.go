package chaos

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/wake"
)

// leaderPoll is how often each member is asked who leads.
const leaderPoll = 250 * time.Millisecond

// journal records faults and leaders, and reports them as they happen.
type journal struct {
	now     func() time.Duration
	notify  func(Event)
	stop    context.CancelFunc
	polling sync.WaitGroup

	mu       sync.Mutex
	term     uint64
	episodes []Episode
	events   []Event
}

func startJournal(ctx context.Context, cluster *testbed.Cluster, now func() time.Duration,
	notify func(Event),
) *journal {
	j := &journal{now: now, notify: notify}
	ctx, j.stop = context.WithCancel(ctx)
	for i, m := range cluster.Members {
		j.polling.Go(func() {
			// Staggered, so that together they notice a change sooner.
			first := leaderPoll * time.Duration(i) / time.Duration(len(cluster.Members))
			for pause := first; wake.After(ctx, pause); pause = leaderPoll {
				j.askLeader(ctx, cluster, m)
			}
		})
	}
	return j
}

func (j *journal) askLeader(ctx context.Context, cluster *testbed.Cluster, m *testbed.Member) {
	ctx, cancel := context.WithTimeout(ctx, time.Second)
	defer cancel()
	status, err := m.Status(ctx)
	leader := slices.IndexFunc(cluster.Members, func(m *testbed.Member) bool { return m.ID() == status.GetLeaderId() })
	j.mu.Lock()
	defer j.mu.Unlock()
	if err == nil && leader >= 0 && status.GetTerm() > j.term {
		j.term = status.GetTerm()
		name := cluster.Members[leader].Name
		j.add(Event{At: j.now(), Leader: name, Text: fmt.Sprintf("%s leads in term %d", name, j.term)})
	}
}

// add needs mu.
func (j *journal) add(event Event) {
	j.events = append(j.events, event)
	if j.notify != nil {
		j.notify(event)
	}
}

func (j *journal) note(text string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.add(Event{At: j.now(), Text: text})
}

func (j *journal) broke(e Episode) {
	j.note(fmt.Sprintf("%s: %s (%s)", e.Fault.Name, e.Fault.About, strings.Join(e.Victims, ", ")))
}

func (j *journal) repaired(e Episode, recovered bool) {
	outcome := "all clients are served again after"
	if !recovered {
		outcome = "service has NOT returned after"
	}
	j.note(fmt.Sprintf("mended; %s %v", outcome, (e.Recovered - e.Repaired).Round(time.Millisecond)))
	j.mu.Lock()
	defer j.mu.Unlock()
	j.episodes = append(j.episodes, e)
}

// faultsBefore counts the faults, repaired by now, that began before a time.
func (j *journal) faultsBefore(t time.Duration) (n int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for _, e := range j.episodes {
		if e.Began < t {
			n++
		}
	}
	return n
}

func (j *journal) close() ([]Episode, []Event) {
	j.stop()
	j.polling.Wait()
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clip(j.episodes), slices.Clip(j.events)
}
