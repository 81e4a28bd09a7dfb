package server

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// The members compare their states through the log. The leader proposes a mark;
// each member freezes its state as it applies that, hashes it in the background
// and proposes the hash; the leader raises an alarm for those that differ.
const (
	// DefaultStateCheckInterval is a Config's.
	DefaultStateCheckInterval = 5 * time.Minute
	// hashRest is how many times as long as a hash took the leader waits before
	// the next, at least. Hashing then takes 1% of a core at most.
	hashRest = 100
	// reportPatience is how long a check waits for hashes, beyond that rest.
	reportPatience = 10 * time.Second
)

type stateChecks struct {
	marked, reported wake.Signal
	// hashTook is how long this member's latest hash took.
	hashTook atomic.Int64
	// unjudged is set while a hash has arrived that no check of this member's has seen.
	unjudged atomic.Bool

	mu sync.Mutex
	// frozen is the state at the latest mark, until it is hashed.
	frozen *fsm.Snapshot
	// index and revision are the latest mark's, and ownEntries counts the entries
	// that checks have made since.
	index, ownEntries uint64
	revision          int64
	hashes            map[uint64]uint64 // by member
}

// noteStateChecks runs between an entry and the next.
func (s *Server) noteStateChecks(index uint64, applied *fsm.Applied) {
	c := &s.checks
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ownEntries++
	for _, step := range applied.StateChecks {
		if step.GetBegin() {
			c.frozen, c.hashes = s.machine.Snapshot(), map[uint64]uint64{}
			c.index, c.ownEntries, c.revision = index, 0, applied.Revision
			c.marked.Raise()
		} else if report := step.GetReport(); report != nil && report.GetIndex() == c.index && c.hashes != nil {
			c.hashes[report.GetMemberId()] = report.GetHash()
			c.unjudged.Store(true)
			c.reported.Raise()
		}
	}
}

// reportHashes skips the marks that pass while it is busy.
func (s *Server) reportHashes() {
	c := &s.checks
	for c.marked.Wait(s.ctx) {
		c.mu.Lock()
		frozen, index := c.frozen, c.index
		c.frozen = nil
		c.mu.Unlock()
		if frozen == nil {
			continue
		}
		began := time.Now()
		hash := frozen.Hash()
		c.hashTook.Store(int64(time.Since(began)))
		report := &logpb.StateHash{MemberId: s.self.ID, Index: index, Hash: hash}
		s.proposeStateCheck(s.ctx, &logpb.StateCheck{Step: &logpb.StateCheck_Report{Report: report}})
	}
}

// proposeStateCheck reports whether this member applied the step. If not, the next check makes up for it.
func (s *Server) proposeStateCheck(ctx context.Context, step *logpb.StateCheck) bool {
	replies := make(chan *pb.Reply, 1)
	s.proposals.add(ctx, &logpb.Command{Body: &logpb.Command_StateCheck{StateCheck: step}}, func(reply *pb.Reply) { replies <- reply })
	select {
	case reply := <-replies:
		return reply.GetError() == nil
	case <-ctx.Done():
		return false
	}
}

func (s *Server) checkStates() {
	c := &s.checks
	for wake.After(s.ctx, max(s.config.StateCheckInterval, c.rest())) {
		// A member that was away, or has restarted, reports when it reaches the mark.
		late := c.unjudged.Load()
		if e := s.epoch.Load(); e.office != nil && len(s.transport.Roster().Peers) > 0 && (late || c.outdated(s.machine.Status())) {
			s.checkStatesOnce(e.ctx)
		}
	}
}

func (c *stateChecks) rest() time.Duration { return hashRest * time.Duration(c.hashTook.Load()) }

// outdated is false if nothing but the latest check has been applied since its
// mark, so that an idle cluster writes nothing.
func (c *stateChecks) outdated(now *pb.Status) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return now.GetAppliedIndex() > c.index+c.ownEntries || now.GetRevision() != c.revision
}

func (c *stateChecks) reports() (index uint64, hashes map[uint64]uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.index, maps.Clone(c.hashes)
}

func (s *Server) checkStatesOnce(ctx context.Context) {
	c := &s.checks
	if !s.proposeStateCheck(ctx, &logpb.StateCheck{Step: &logpb.StateCheck_Begin{Begin: true}}) {
		return
	}
	members, began := len(s.transport.Roster().Members), time.Now()
	_, hashes := c.reports()
	for len(hashes) < members && ctx.Err() == nil && time.Since(began) < reportPatience+c.rest() {
		waiting, cancel := context.WithTimeout(ctx, time.Second)
		c.reported.Wait(waiting)
		cancel()
		_, hashes = c.reports()
	}
	c.unjudged.Store(false)
	index, hashes := c.reports()
	result, odd := "equal", oddOnesOut(hashes)
	if len(odd) > 0 {
		result = "different"
	} else if len(hashes) < members {
		result = "incomplete"
	}
	for _, id := range odd {
		detail := fmt.Sprintf("at log index %d the members' states differed, and no majority agreed", index)
		if id != 0 {
			detail = fmt.Sprintf("at log index %d the state of member %s differed from the majority's", index, s.nameOf(id))
		}
		alarm := &pb.Alarm{Kind: pb.Alarm_KIND_CORRUPT, MemberId: id, Detail: detail}
		s.proposeStateCheck(ctx, &logpb.StateCheck{Step: &logpb.StateCheck_Raise{Raise: alarm}})
	}
	s.metrics.stateChecks.WithLabelValues(result).Inc()
	s.logger.Debug("states compared", "index", index, "result", result, "hashes", hashes)
}

// oddOnesOut returns the members whose hash is not that of most. If the hashes
// differ and there is no such majority, it returns a zero.
func oddOnesOut(hashes map[uint64]uint64) (members []uint64) {
	shares := map[uint64]int{}
	for _, hash := range hashes {
		shares[hash]++
	}
	for _, id := range slices.Sorted(maps.Keys(hashes)) {
		if 2*shares[hashes[id]] <= len(hashes) {
			members = append(members, id)
		}
	}
	if len(members) > 0 && len(members) == len(hashes) {
		return []uint64{0}
	}
	return members
}
