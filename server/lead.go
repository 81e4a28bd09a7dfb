package server

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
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
)

// This fails to compile unless the leader takes every batch that a member can make.
const _ uint = maxBatchBytes - max(maxCommandBytes, batchBytes) - commandOverhead

// office is one term of leadership. It merges all members' batches into entries.
type office struct {
	term uint64
	// established is closed once an entry of this term has been applied. Only
	// then are the commit index and cluster time known to be current.
	established chan struct{}
	arrived     wake.Signal
	// version is the format of this term's entries, once it is established. It runs ahead of the state
	// machine's from when the leader decides to raise that, so that no command follows in a lower format.
	version atomic.Uint32

	mu        sync.Mutex
	submitted []submission
	bytes     int
	over      bool
}

type submission struct {
	batch  []byte
	refuse func(error)
}

func newOffice(term uint64) *office {
	return &office{term: term, established: make(chan struct{}), arrived: wake.NewSignal()}
}

// submit queues a batch. refuse, which must not block, is called if it may not have committed.
func (o *office) submit(batch []byte, refuse func(error)) {
	o.mu.Lock()
	defer o.mu.Unlock()
	switch {
	case o.over:
		refuse(errNotLeader)
	case len(batch) > maxBatchBytes: // a member of the first release may send one
		refuse(fmt.Errorf("the batch is %d bytes, over the limit of %d", len(batch), maxBatchBytes))
	case o.bytes+len(batch) > maxSubmittedBytes:
		refuse(errors.New("the leader has too many writes waiting"))
	default:
		o.submitted, o.bytes = append(o.submitted, submission{batch, refuse}), o.bytes+len(batch)
		o.arrived.Raise()
	}
}

func (o *office) take() []submission {
	o.mu.Lock()
	defer o.mu.Unlock()
	var taken []submission
	size := 0
	for len(o.submitted) > 0 && (size == 0 || size+len(o.submitted[0].batch) <= entryBytes) {
		taken, size = append(taken, o.submitted[0]), size+len(o.submitted[0].batch)
		o.submitted[0], o.submitted = submission{}, o.submitted[1:]
	}
	o.bytes -= size
	return taken
}

func (o *office) resign() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for _, s := range o.submitted {
		s.refuse(errNotLeader)
	}
	o.submitted, o.over = nil, true
}

// lead proposes entries until ctx ends: at once when there are batches, and on a
// tick while something waits for time to pass.
func (s *Server) lead(ctx context.Context, o *office) {
	defer o.resign()
	settled := make(chan error, maxEntriesInFlight)
	if !s.establish(ctx, o, settled) {
		return
	}
	o.version.Store(s.machine.Version())
	// A new or restored cluster has its version before its first call. No other waits for that: a member may be down.
	if len(s.machine.Status().GetMembers()) == 0 && s.raiseVersion(ctx, o) && !s.establish(ctx, o, settled) {
		return
	}
	s.transport.Refresh()
	close(o.established)
	s.goroutines.Go(func() { s.tendVersion(ctx, o) })
	s.goroutines.Go(func() { s.tendMembers(ctx, o) })

	clock := newClusterClock(o.term, s.machine.Position().TimeMillis, time.Now())
	tick := time.NewTimer(tickInterval)
	defer tick.Stop()
	for inFlight, tickDue := 0, true; ; {
		if inFlight < maxEntriesInFlight {
			position, raising := s.machine.Position(), o.version.Load() > s.machine.Version()
			if batches := o.take(); len(batches) > 0 || (tickDue && (position.HasDeadlines || raising)) {
				s.proposeAt(o.version.Load(), &logpb.Entry{Stamp: clock.stamp(time.Now(), position)}, batches, settled)
				inFlight, tickDue = inFlight+1, false
				tick.Reset(tickInterval)
				continue
			}
		}
		select {
		case <-o.arrived:
		case <-settled:
			inFlight--
		case <-tick.C:
			tickDue = true
		case <-ctx.Done():
			return
		}
	}
}

// establish commits the term's first entry.
func (s *Server) establish(ctx context.Context, o *office, settled chan error) bool {
	for {
		entry := &logpb.Entry{Incarnation: rand.Uint64() | 1, Stamp: &logpb.Stamp{UnixMs: time.Now().UnixMilli()}}
		// Raft first syncs an empty entry. The writes that arrive meanwhile join ours, which spares them
		// two syncs. Below the highest version they must wait, since the log may hold a later format.
		var batches []submission
		if s.machine.Version() == fsm.MaxVersion && s.transport.AwaitRaft() == nil {
			batches = o.take()
		}
		s.proposeAt(max(o.version.Load(), s.machine.Version()), entry, batches, settled)
		select {
		case err := <-settled:
			if err == nil {
				return true
			}
		case <-ctx.Done():
		}
		if !wake.After(ctx, retryPause) {
			return false
		}
	}
}

// propose sends the entry's fate to settled, which must have room.
func (s *Server) propose(entry *logpb.Entry, batches []submission, settled chan<- error) {
	s.proposeAt(s.machine.Version(), entry, batches, settled)
}

// proposeAt is propose for an entry of the given format.
func (s *Server) proposeAt(version uint32, entry *logpb.Entry, batches []submission, settled chan<- error) {
	entry.HistoryLimitBytes = s.config.HistoryBytes
	entry.QuotaBytes, entry.MaxLeases = s.config.Limits.quota(), s.config.Limits.Leases
	for _, submitted := range batches {
		entry.Batches = append(entry.Batches, submitted.batch)
	}
	settle := func(err error) {
		if err != nil {
			for _, submitted := range batches {
				submitted.refuse(err)
			}
		}
		settled <- err
	}
	data, err := fsm.EncodeEntry(version, entry)
	if err != nil {
		settle(err)
		return
	}
	if !s.unsettled.TryAcquire(1) { // Close is waiting
		settle(errNotLeader)
		return
	}
	future := s.raft.Apply(data, 0)
	go func() {
		defer s.unsettled.Release(1)
		settle(future.Error())
	}()
}
