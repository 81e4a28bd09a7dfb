package server

import (
	"context"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/version"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/watch"
)

// pollTimeout is how long a member waits for the others to describe themselves.
const pollTimeout = 500 * time.Millisecond

// status describes the whole cluster, by asking every member.
func (s *Server) status(ctx context.Context, req *pb.GetStatus) *pb.Response {
	self, roster := s.node.Self().ID, s.node.LatestRoster()
	activity := map[uint64]*pb.Activity{self: {AppliedIndex: s.node.AppliedIndex(), Calls: s.metrics.calls.Counts()}}
	versions := map[uint64]uint32{self: fsm.MaxVersion}
	for member, peer := range s.node.Poll(ctx, roster.Peers, pollTimeout) {
		versions[member.ID] = max(peer.GetMaxVersion(), 1)
		activity[member.ID] = &pb.Activity{AppliedIndex: peer.GetAppliedIndex(), Calls: peer.GetCalls()}
	}
	status := s.machine.Status()
	if req.GetHash() {
		status = s.machine.HashedStatus()
	}
	status.ClusterId, status.MemberId, status.LeaderId = s.node.ClusterID(), self, s.node.Leadership().Leader
	status.Term, status.CommitIndex = s.node.Term(), s.node.CommitIndex()
	status.Trouble, status.Alarms = s.health.trouble(), s.health.alarms()
	status.QuotaBytes = s.limiter.quota(status)
	status.Version = version.Version
	status.Members = s.directory.describe(roster, func(id uint64) bool { return activity[id] != nil })
	s.directory.describeVersions(status, versions)
	if req.GetActivity() {
		for _, member := range status.GetMembers() {
			member.Activity = activity[member.GetId()]
		}
	}
	return &pb.Response{Revision: status.GetRevision(), Status: status}
}

func (s *Server) listWaits(ctx context.Context, prefix []byte, limit uint32) *pb.Response {
	briefly, cancel := context.WithTimeout(s.ctx, pollTimeout)
	defer cancel()
	caughtUp := s.node.CatchUp(ctx, briefly)
	lists := []*pb.WaitList{s.hub.Blocked(prefix, limit)}
	// The others' waits are for a caller whose permission can be checked against the present.
	if caughtUp {
		lists = append(lists, s.node.ListWaits(ctx, &peerpb.ListWaits{Prefix: prefix, Limit: limit}, pollTimeout)...)
	}
	return &pb.Response{Revision: s.machine.History().Revision, Waits: watch.MergeBlocked(limit, lists...)}
}
