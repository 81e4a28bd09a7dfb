package server

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/disk"
)

const (
	// maxEntriesInFlight lets one entry be synced while another is replicated.
	// It also bounds the tail that a deposed leader must later give up.
	maxEntriesInFlight = 2
	// entryBytes is passed only by an entry of one batch.
	entryBytes = 8 << 20
	// maxBatchBytes leaves an entry room for its own fields. The log fails on a larger one, and the leader steps down.
	maxBatchBytes = disk.MaxEntryBytes - 1<<10
	// maxSubmittedBytes bounds the batches that await an entry.
	maxSubmittedBytes = 256 << 20
	tickInterval      = 100 * time.Millisecond
	// versionPause is how often the leader asks for the members' versions, while the cluster's is below its own.
	versionPause = 250 * time.Millisecond
)

// This fails to compile unless the leader takes every batch that a member can make.
const _ uint = maxBatchBytes - max(maxCommandBytes, batchBytes) - commandOverhead

// leader merges all members' batches into log entries, in each term in which this member leads.
type leader struct {
	config     *Config
	node       *consensus.Node
	machine    *fsm.Machine
	goroutines *sync.WaitGroup
	// duties are started in each term, once it is established, and must return when it ends.
	duties []func(*consensus.Leadership)

	// latest is the present term's state, or an earlier one's.
	latest atomic.Pointer[leaderState]
}

// leaderState is one term of leadership.
type leaderState struct {
	*consensus.Leadership
	arrived wake.Signal
	// version is the format of this term's entries, once it is established. It runs ahead of the state
	// machine's from when the leader decides to raise that, so that no command follows in a lower format.
	version atomic.Uint32

	mu        sync.Mutex
	submitted []submission
	bytes     int
}

type submission struct {
	batch  []byte
	refuse func(error)
}

func (l *leader) begin(leadership *consensus.Leadership) {
	term := &leaderState{Leadership: leadership, arrived: wake.NewSignal()}
	l.latest.Store(term)
	l.goroutines.Go(func() {
		l.lead(term)
		for batches := term.take(); len(batches) > 0; batches = term.take() {
			refuseAll(batches, consensus.ErrNotLeader)
		}
	})
}

// submit queues a batch. refuse, which must not block, is called if it may not have committed.
func (l *leader) submit(batch []byte, refuse func(error)) {
	term := l.latest.Load()
	if term == nil {
		refuse(consensus.ErrNotLeader)
		return
	}
	term.mu.Lock()
	defer term.mu.Unlock()
	switch {
	case term.Context.Err() != nil:
		refuse(consensus.ErrNotLeader)
	case len(batch) > maxBatchBytes: // a member of the first release may send one
		refuse(fmt.Errorf("the batch is %d bytes, over the limit of %d", len(batch), maxBatchBytes))
	case term.bytes+len(batch) > maxSubmittedBytes:
		refuse(errors.New("the leader has too many writes waiting"))
	default:
		term.submitted = append(term.submitted, submission{batch, refuse})
		term.bytes += len(batch)
		term.arrived.Raise()
	}
}

// take returns the batches for the next entry.
func (t *leaderState) take() (taken []submission) {
	t.mu.Lock()
	defer t.mu.Unlock()
	size := 0
	for len(t.submitted) > 0 && (size == 0 || size+len(t.submitted[0].batch) <= entryBytes) {
		taken = append(taken, t.submitted[0])
		size += len(t.submitted[0].batch)
		t.submitted[0], t.submitted = submission{}, t.submitted[1:]
	}
	t.bytes -= size
	return taken
}

func refuseAll(batches []submission, err error) {
	for _, submitted := range batches {
		submitted.refuse(err)
	}
}

// lead proposes entries until the term ends: at once when there are batches, and on a
// tick while something waits for time to pass.
func (l *leader) lead(term *leaderState) {
	done := make(chan error, maxEntriesInFlight)
	if !l.commitFirstEntry(term, done) {
		return
	}
	term.version.Store(l.machine.Version())
	// A new or restored cluster has its version before its first call. No other waits for that: a member may be down.
	if len(l.machine.Status().GetMembers()) == 0 && l.raiseVersion(term) && !l.commitFirstEntry(term, done) {
		return
	}
	l.node.LatestRoster()
	term.Establish()
	l.goroutines.Go(func() { l.keepRaisingVersion(term) })
	for _, duty := range l.duties {
		l.goroutines.Go(func() { duty(term.Leadership) })
	}

	clock := clusterClock{term: term.Term, baseMillis: l.machine.Position().TimeMillis, baseAt: time.Now()}
	tick := time.NewTimer(tickInterval)
	defer tick.Stop()
	for inFlight, tickDue := 0, true; ; {
		if inFlight < maxEntriesInFlight {
			position := l.machine.Position()
			raising := term.version.Load() > l.machine.Version()
			if batches := term.take(); len(batches) > 0 || (tickDue && (position.HasDeadlines || raising)) {
				l.propose(term.version.Load(), &logpb.Entry{Stamp: clock.stamp(time.Now(), position)}, batches, done)
				inFlight++
				tickDue = false
				tick.Reset(tickInterval)
				continue
			}
		}
		select {
		case <-term.arrived:
		case <-done:
			inFlight--
		case <-tick.C:
			tickDue = true
		case <-term.Context.Done():
			return
		}
	}
}

// commitFirstEntry reports false if the term ended first. Afterwards the commit index and cluster time are current.
func (l *leader) commitFirstEntry(term *leaderState, done chan error) bool {
	for {
		entry := &logpb.Entry{Incarnation: rand.Uint64() | 1, Stamp: &logpb.Stamp{UnixMs: time.Now().UnixMilli()}}
		// Raft first syncs an empty entry. The writes that arrive meanwhile join ours, which spares them
		// two syncs. Below the highest version they must wait, since the log may hold a later format.
		var batches []submission
		if l.machine.Version() == fsm.MaxVersion && l.node.AwaitIdle() == nil {
			batches = term.take()
		}
		l.propose(max(term.version.Load(), l.machine.Version()), entry, batches, done)
		select {
		case err := <-done:
			if err == nil {
				return true
			}
		case <-term.Context.Done():
		}
		if !wake.After(term.Context, consensus.RetryPause) {
			return false
		}
	}
}

// proposeEmpty proposes an entry that does nothing, and does not wait for it.
func (l *leader) proposeEmpty() {
	l.propose(l.machine.Version(), &logpb.Entry{}, nil, make(chan error, 1))
}

// propose completes an entry of the given format, and sends its outcome to done, which must have room.
func (l *leader) propose(version uint32, entry *logpb.Entry, batches []submission, done chan<- error) {
	entry.HistoryLimitBytes = l.config.HistoryBytes
	entry.QuotaBytes = l.config.Limits.quota()
	entry.MaxLeases = l.config.Limits.Leases
	for _, submitted := range batches {
		entry.Batches = append(entry.Batches, submitted.batch)
	}
	finish := func(err error) {
		if err != nil {
			refuseAll(batches, err)
		}
		done <- err
	}
	if data, err := fsm.EncodeEntry(version, entry); err != nil {
		finish(err)
	} else {
		l.node.Propose(data, finish)
	}
}

// keepRaisingVersion raises the cluster version as far as this build can, or until the term ends. The version is the
// least of the highest versions that the members support, learners included.
//
// What a member has published is not enough to raise it: the member may have been rolled back since, and be down
// or not yet have published again. So the leader asks every member, and one that does not answer holds it back.
func (l *leader) keepRaisingVersion(term *leaderState) {
	for term.version.Load() < fsm.MaxVersion {
		if l.raiseVersion(term) {
			term.arrived.Raise()
		} else if !wake.After(term.Context, versionPause) {
			return
		}
	}
}

// raiseVersion reports whether every member supports a higher version. If so, the term's next entry has that format.
func (l *leader) raiseVersion(term *leaderState) bool {
	current, least := term.version.Load(), uint32(fsm.MaxVersion)
	if least <= current {
		return false
	}
	answered := map[uint64]bool{l.node.Self().ID: true}
	for member, status := range l.node.Poll(term.Context, l.node.LatestRoster().Peers, pollTimeout) {
		least = min(least, status.GetMaxVersion())
		answered[member.ID] = true
	}
	// The roster is read again, since a member may have been added meanwhile.
	silent := func(member consensus.Member) bool { return !answered[member.ID] }
	if least <= current || slices.ContainsFunc(l.node.LatestRoster().Members, silent) {
		return false
	}
	term.version.Store(least)
	return true
}
