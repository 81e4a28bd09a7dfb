package consensus

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/internal/util/lists"
)

// Each timer of failover is a floor, chosen for a saturated machine with a fast disk
// and network, plus a multiple of the syncs and round trips that the members observe.
const (
	// StallTimeout is how long a member goes without a leader, or without progress, before it reports trouble,
	// not counting the Allowance. An ordinary election is well inside it.
	StallTimeout = time.Second
	// RetryPause follows a failure to reach the leader, unless the leader changes.
	RetryPause = 20 * time.Millisecond

	// minSilence is how long a follower hears nothing before it polls the others. Heartbeats come every 60 to 120 ms.
	minSilence        = 200 * time.Millisecond
	minPollTimeout    = 50 * time.Millisecond
	minRaftTimeout    = 600 * time.Millisecond
	minControlTimeout = time.Second
	minDiskStall      = time.Second
	// maxSyncTime keeps a disk that hangs again and again from passing for a slow one.
	maxSyncTime = 3 * time.Second
)

// raftTimeout is how long raft's follower and leader go without hearing from each
// other. Heartbeats wait for no disk, and failover rarely waits for this: see watchLeader.
func (c Config) raftTimeout() time.Duration { return max(minRaftTimeout, c.ElectionTimeout) }

// controlTimeout bounds a dial and a call on the control lane. A peer that misses it counts as unreachable.
func (c Config) controlTimeout() time.Duration { return max(minControlTimeout, c.ElectionTimeout) }

// roundTrip is the usual round trip to the most distant voter, which may be the leader.
func (n *Node) roundTrip() (longest time.Duration) {
	roster := n.Roster()
	for _, voter := range roster.Voters {
		longest = max(longest, roster.peers[voter.ID].roundTrips.Get())
	}
	return longest
}

// majoritySyncTime is the usual sync on the slowest disk that a majority with this member must wait for,
// not counting its own. So a voter that is slow, or unreachable, does not lengthen the others' timers.
func (n *Node) majoritySyncTime() time.Duration {
	roster := n.Roster()
	syncs := []time.Duration{0} // this member's place in the majority
	for _, voter := range roster.Voters {
		if p := roster.peers[voter.ID]; p.link.Unreachable() == nil {
			syncs = append(syncs, time.Duration(p.syncTime.Load()))
		}
	}
	slices.Sort(syncs)
	return syncs[min(roster.Quorum(), len(syncs))-1]
}

// Allowance is what a timeout should add for slow disks and distant members. It is twice what
// they add to a vote or a write, each of which takes two syncs and a round trip.
func (n *Node) Allowance() time.Duration {
	return 4*min(max(n.disk.SyncTime(), n.majoritySyncTime()), maxSyncTime) + 2*n.roundTrip()
}

// ElectionTimeout is how long a candidate waits for votes in its first try.
func (n *Node) ElectionTimeout() time.Duration { return n.config.raftTimeout() + n.Allowance() }

// pollTimeout is how long a follower that has lost its leader waits for answers, the leader's included.
func (n *Node) pollTimeout() time.Duration { return minPollTimeout + 2*n.roundTrip() }

// silenceLeft is how much more silence it takes to count the leader as lost: none if it has disconnected.
func (n *Node) silenceLeft() time.Duration {
	silence := n.config.ElectionTimeout
	if silence == 0 {
		// A heartbeat is sent only once the one before has been answered.
		silence = minSilence + 2*n.roundTrip()
	}
	return max(silence-time.Since(n.follower.lastHeard()), 0)
}

// diskStalled reports that an append is taking far longer than this disk's usual. A leader then falls silent.
func (n *Node) diskStalled() bool {
	taken := n.disk.AppendingFor()
	// The first append of a term also waits for the vote, and perhaps for the high-water mark before it.
	return taken > max(minDiskStall, n.config.ElectionTimeout) && taken > 6*min(n.disk.SyncTime(), maxSyncTime)
}

// Trouble says why this member makes no progress, or "" if it does. It is cheap enough to ask for every ping.
// writesStalledSince is when the member's pending writes last made progress, or zero if there are none.
func (n *Node) Trouble(writesStalledSince time.Time) string {
	overdue := func(since time.Time) bool {
		// The first comparison spares a healthy member the second, which takes locks.
		return !since.IsZero() && time.Since(since) > StallTimeout && time.Since(since) > StallTimeout+n.Allowance()
	}
	l, readsSince := n.Leadership(), n.reads.confirmingSince.Load()
	switch awaited := n.admission.awaited.Load(); {
	case awaited != nil:
		return fmt.Sprintf("no quorum: member %s has a new data directory, and forms a cluster only once "+
			"every initial member has answered; it awaits %s", n.self.Name, nameAll(*awaited))
	case l.Leader == 0 && (l.Term == 0 || overdue(l.began)):
		return n.explain("has no leader")
	case n.diskStalled():
		return fmt.Sprintf("member %s has waited %v for its disk", n.self, n.disk.AppendingFor().Round(time.Second))
	case overdue(writesStalledSince), readsSince != nil && overdue(*readsSince):
		return n.explain("gets no answers through the leader")
	case overdue(n.applied.behindSince(n.AnnouncedCommit())):
		return fmt.Sprintf("member %s has fallen behind the leader", n.self.Name)
	}
	return ""
}

func (n *Node) unreachableVoters() []Member {
	return slices.DeleteFunc(slices.Clone(n.Roster().Voters), func(m Member) bool { return n.Unreachable(m.ID) == nil })
}

// explain names the voters that are unreachable, if any are.
func (n *Node) explain(symptom string) string {
	roster, missing := n.Roster(), n.unreachableVoters()
	text := fmt.Sprintf("member %s %s", n.self.Name, symptom)
	if len(missing) > 0 {
		text += " and cannot reach " + nameAll(missing)
	}
	if size, quorum := roster.Size(), roster.Quorum(); size-len(missing) < quorum {
		text = fmt.Sprintf("no quorum: %s; %d of the %d members must be up and connected", text, quorum, size)
	}
	return text
}

func nameAll(members []Member) string {
	return strings.Join(lists.Map(members, func(m Member) string { return m.String() + " (" + m.Addrs[0] + ")" }), ", ")
}
