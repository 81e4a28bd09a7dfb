package consensus

import (
	"fmt"
	"slices"
	"strings"
	"time"
)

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
		return fmt.Sprintf("member %s has waited %v for its disk", n.self.Name, n.disk.AppendingFor().Round(time.Second))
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
	names := make([]string, len(members))
	for i, member := range members {
		names[i] = fmt.Sprintf("%s (%s)", member, member.Addrs[0])
	}
	return strings.Join(names, ", ")
}
