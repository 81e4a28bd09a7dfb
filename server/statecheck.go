package server

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
)

const (
	// hashPauseFactor is how many times as long as a hash took the leader waits before
	// the next, at least. Hashing then takes 1% of a core at most.
	hashPauseFactor = 100
	// reportTimeout is how long a check waits for hashes, beyond that pause.
	reportTimeout = 10 * time.Second
)

// stateChecker compares the members' states through the log. The leader proposes a mark; each member freezes its state
// as it applies that, hashes it in the background and proposes the hash; the leader raises an alarm if they differ.
type stateChecker struct {
	config    *Config
	node      *consensus.Node
	machine   *fsm.Machine
	proposals *proposalQueue
	results   *prometheus.CounterVec

	marked, reported wake.Signal
	// pause is hashPauseFactor times what this member's latest hash took, in nanoseconds.
	pause atomic.Int64
	// unchecked is set while a hash has arrived that no check of this member's has seen.
	unchecked atomic.Bool

	mu sync.Mutex
	// frozen is the state at the latest mark, until it is hashed.
	frozen *fsm.Snapshot
	// index and revision are the latest mark's, and ownEntries counts the entries that checks have made since.
	index, ownEntries uint64
	revision          int64
	hashes            map[uint64]uint64 // by member
}

// applied runs between an entry and the next.
func (c *stateChecker) applied(index uint64, applied *fsm.Applied) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ownEntries++
	for _, step := range applied.StateChecks {
		if step.GetBegin() {
			c.frozen, c.hashes = c.machine.Snapshot(), map[uint64]uint64{}
			c.index, c.ownEntries, c.revision = index, 0, applied.Revision
			c.marked.Raise()
		} else if report := step.GetReport(); report != nil && report.GetIndex() == c.index && c.hashes != nil {
			c.hashes[report.GetMemberId()] = report.GetHash()
			c.unchecked.Store(true)
			c.reported.Raise()
		}
	}
}

// reportHashes skips the marks that pass while it is busy.
func (c *stateChecker) reportHashes(ctx context.Context) {
	for c.marked.Wait(ctx) {
		c.mu.Lock()
		frozen, index := c.frozen, c.index
		c.frozen = nil
		c.mu.Unlock()
		if frozen == nil {
			continue
		}
		began := time.Now()
		hash := frozen.Hash()
		c.pause.Store(hashPauseFactor * int64(time.Since(began)))
		report := &logpb.StateHash{MemberId: c.node.Self().ID, Index: index, Hash: hash}
		c.commit(ctx, &logpb.StateCheck{Step: &logpb.StateCheck_Report{Report: report}})
	}
}

// commit reports whether this member applied the step. If not, the next check makes up for it.
func (c *stateChecker) commit(ctx context.Context, step *logpb.StateCheck) bool {
	return c.proposals.commit(ctx, &logpb.Command{Body: &logpb.Command_StateCheck{StateCheck: step}})
}

func (c *stateChecker) checkOnSchedule(ctx context.Context) {
	for wake.After(ctx, max(c.config.StateCheckInterval, time.Duration(c.pause.Load()))) {
		// A member that was away, or has restarted, reports when it reaches the mark.
		l, late := c.node.Leadership(), c.unchecked.Load()
		if l.Local && len(c.node.Roster().Peers) > 0 && (late || c.outdated(c.machine.Status())) {
			c.check(l.Context)
		}
	}
}

// outdated is false if nothing but the latest check has been applied since its
// mark, so that an idle cluster writes nothing.
func (c *stateChecker) outdated(now *pb.Status) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return now.GetAppliedIndex() > c.index+c.ownEntries || now.GetRevision() != c.revision
}

func (c *stateChecker) reports() (index uint64, hashes map[uint64]uint64) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.index, maps.Clone(c.hashes)
}

func (c *stateChecker) check(ctx context.Context) {
	if !c.commit(ctx, &logpb.StateCheck{Step: &logpb.StateCheck_Begin{Begin: true}}) {
		return
	}
	members, began := len(c.node.Roster().Members), time.Now()
	_, hashes := c.reports()
	for len(hashes) < members && ctx.Err() == nil && time.Since(began) < reportTimeout+time.Duration(c.pause.Load()) {
		waiting, cancel := context.WithTimeout(ctx, time.Second)
		c.reported.Wait(waiting)
		cancel()
		_, hashes = c.reports()
	}
	c.unchecked.Store(false)
	index, hashes := c.reports()
	result, odd := "equal", outliers(hashes)
	if len(odd) > 0 {
		result = "different"
	} else if len(hashes) < members {
		result = "incomplete"
	}
	for _, id := range odd {
		detail := fmt.Sprintf("at log index %d the members' states differed, and no majority agreed", index)
		if id != 0 {
			member, _ := c.node.LatestRoster().Find(id)
			detail = fmt.Sprintf("at log index %d the state of member %s differed from the majority's", index, member)
		}
		alarm := &pb.Alarm{Kind: pb.Alarm_KIND_CORRUPT, MemberId: id, Detail: detail}
		c.commit(ctx, &logpb.StateCheck{Step: &logpb.StateCheck_Raise{Raise: alarm}})
	}
	c.results.WithLabelValues(result).Inc()
	c.config.Logger.Debug("states compared", "index", index, "result", result, "hashes", hashes)
}

// outliers returns the members whose hash is not that of most. If the hashes
// differ and there is no such majority, it returns a zero.
func outliers(hashes map[uint64]uint64) (members []uint64) {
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
