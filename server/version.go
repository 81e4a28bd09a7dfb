package server

import (
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
)

// The cluster version is the least of the highest versions that the members support, learners included. It never falls.
//
// What a member has published is not enough to raise it: the member may have been rolled back since, and be down
// or not yet have published again. So the leader asks every member, and one that does not answer holds it back.

// versionPause is how often the leader asks, while the version is below its own highest.
const versionPause = 250 * time.Millisecond

// keepRaisingVersion raises the cluster version as far as this build can, or until the term ends.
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

// publishedVersion is zero for a member that has published nothing.
func (d *directory) publishedVersion(id uint64) uint32 {
	if member := d.publishedBy(id); member != nil {
		return max(member.GetMaxVersion(), 1)
	}
	return 0
}

// describeVersions completes a status. answers has the highest version of each member that answered just now.
func (d *directory) describeVersions(status *pb.Status, answers map[uint64]uint32) {
	highest := uint32(0)
	for _, member := range status.GetMembers() {
		if member.MaxVersion = answers[member.GetId()]; member.GetMaxVersion() == 0 {
			member.MaxVersion = d.publishedVersion(member.GetId())
		}
		highest = max(highest, member.GetMaxVersion())
	}
	current := status.GetClusterVersion()
	for _, member := range status.GetMembers() {
		member.HoldsVersionBack = highest > current && answers[member.GetId()] <= current
	}
}

// checkKnown refuses a call that this member, or any other, would not understand.
func (d *directory) checkKnown(call *pb.Call) *pb.Error {
	need, err := fsm.NeedOf(call)
	if err != nil {
		return err
	}
	return d.requireVersion(need.Version, need.Feature)
}

// requireVersion refuses a feature that the cluster's version does not have yet, and names the members to upgrade.
func (d *directory) requireVersion(version uint32, feature string) *pb.Error {
	current := d.machine.Version()
	if current >= version {
		return nil
	}
	if d.publishedVersion(d.node.Self().ID) < version {
		return pb.Errorf(pb.Code_CODE_RETRY, "the member has just started, and does not know the cluster version yet")
	}
	var behind []string
	for _, member := range d.node.Roster().Peers {
		if d.publishedVersion(member.ID) < version {
			behind = append(behind, member.String())
		}
	}
	remedy := "it rises once every member is running; see 'muster status'"
	if len(behind) > 0 {
		remedy = "upgrade and start these members: " + strings.Join(behind, ", ")
	}
	return pb.Errorf(pb.Code_CODE_CONFLICT, "%s needs cluster version %d, and the cluster is at version %d; %s",
		feature, version, current, remedy)
}
