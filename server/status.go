package server

import (
	"context"
	"time"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/metering"
	"github.com/muster/muster/internal/util/version"
	peerpb "github.com/muster/muster/proto/muster/peer/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/watch"
)

// pollTimeout is how long a member waits for the others to describe themselves.
const pollTimeout = 500 * time.Millisecond

// reporter answers the requests that describe the whole cluster, by asking every member.
type reporter struct {
	node      *consensus.Node
	machine   *fsm.Machine
	hub       *watch.Hub
	health    *health
	directory *directory
	limiter   *limiter
	meter     *metering.Meter
}

func (r *reporter) status(ctx context.Context, req *pb.GetStatus) *pb.Response {
	self, roster := r.node.Self().ID, r.node.LatestRoster()
	activity := map[uint64]*pb.Activity{self: {AppliedIndex: r.node.AppliedIndex(), Calls: r.meter.Counts()}}
	versions := map[uint64]uint32{self: fsm.MaxVersion}
	for member, peer := range r.node.Poll(ctx, roster.Peers, pollTimeout) {
		versions[member.ID] = max(peer.GetMaxVersion(), 1)
		activity[member.ID] = &pb.Activity{AppliedIndex: peer.GetAppliedIndex(), Calls: peer.GetCalls()}
	}
	status := r.machine.Status()
	if req.GetHash() {
		status = r.machine.HashedStatus()
	}
	status.ClusterId, status.MemberId, status.LeaderId = r.node.ClusterID(), self, r.node.Leadership().Leader
	status.Term, status.CommitIndex = r.node.Term(), r.node.CommitIndex()
	status.Trouble, status.Alarms = r.health.trouble(), r.health.alarms()
	status.QuotaBytes = r.limiter.quota(status)
	status.Version = version.Version
	status.Members = r.directory.describe(roster, func(id uint64) bool { return activity[id] != nil })
	r.directory.describeVersions(status, versions)
	if req.GetActivity() {
		for _, member := range status.GetMembers() {
			member.Activity = activity[member.GetId()]
		}
	}
	return &pb.Response{Revision: status.GetRevision(), Status: status}
}

func (r *reporter) listWaits(ctx context.Context, prefix []byte, limit uint32) *pb.Response {
	briefly, cancel := context.WithTimeout(r.health.running, pollTimeout)
	defer cancel()
	caughtUp := r.node.CatchUp(ctx, briefly)
	lists := []*pb.WaitList{r.hub.Blocked(prefix, limit)}
	// The others' waits are for a caller whose permission can be checked against the present.
	if caughtUp {
		lists = append(lists, r.node.ListWaits(ctx, &peerpb.ListWaits{Prefix: prefix, Limit: limit}, pollTimeout)...)
	}
	return &pb.Response{Revision: r.machine.History().Revision, Waits: watch.MergeBlocked(limit, lists...)}
}
