package server

import (
	"context"
	"slices"
	"strings"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/transport"
)

// The cluster version is the least of the highest versions that the members support, learners included. It never falls.
//
// What a member has published is not enough to raise it: the member may have been rolled back since, and be down
// or not yet have published again. So the leader asks every member, and one that does not answer holds it back.

// versionPause is how often the leader asks, while the version is below its own highest.
const versionPause = 250 * time.Millisecond

// tendVersion raises the cluster version as far as this build can, or until the term ends.
func (s *Server) tendVersion(ctx context.Context, o *office) {
	for o.version.Load() < fsm.MaxVersion {
		if s.raiseVersion(ctx, o) {
			o.arrived.Raise()
		} else if !wake.After(ctx, versionPause) {
			return
		}
	}
}

// raiseVersion reports whether every member supports a higher version. If so, the term's next entry has that format.
func (s *Server) raiseVersion(ctx context.Context, o *office) bool {
	roster, current := s.transport.Refresh(), o.version.Load()
	least, answered := uint32(fsm.MaxVersion), map[uint64]bool{s.self.ID: true}
	if least <= current {
		return false
	}
	for member, standing := range s.poll(ctx, roster.Peers, surveyPatience) {
		least, answered[member.ID] = min(least, standing.GetMaxVersion()), true
	}
	// The roster is read again, since a member may have been added meanwhile.
	silent := func(member transport.Member) bool { return !answered[member.ID] }
	if least <= current || slices.ContainsFunc(s.transport.Refresh().Members, silent) {
		return false
	}
	o.version.Store(least)
	return true
}

// publishedVersion is zero for a member that has published nothing.
func (s *Server) publishedVersion(id uint64) uint32 {
	for _, member := range *s.membership.published.Load() {
		if member.GetId() == id {
			return max(member.GetMaxVersion(), 1)
		}
	}
	return 0
}

// describeVersions completes a status. answers has the highest version of each member that answered just now.
func (s *Server) describeVersions(status *pb.Status, answers map[uint64]uint32) {
	highest := uint32(0)
	for _, member := range status.GetMembers() {
		if member.MaxVersion = answers[member.GetId()]; member.GetMaxVersion() == 0 {
			member.MaxVersion = s.publishedVersion(member.GetId())
		}
		highest = max(highest, member.GetMaxVersion())
	}
	current := status.GetClusterVersion()
	for _, member := range status.GetMembers() {
		member.HoldsVersionBack = highest > current && answers[member.GetId()] <= current
	}
}

// requireVersion refuses a feature that the cluster's version does not have yet, and names the members to upgrade.
func (s *Server) requireVersion(version uint32, feature string) *pb.Error {
	current := s.machine.Version()
	if current >= version {
		return nil
	}
	if s.publishedVersion(s.self.ID) < version {
		return pb.Errorf(pb.Code_CODE_RETRY, "the member has just started, and does not know the cluster version yet")
	}
	var behind []string
	for _, member := range s.transport.Roster().Peers {
		if s.publishedVersion(member.ID) < version {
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
