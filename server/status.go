package server

import (
	"context"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/util/version"
	"github.com/muster/muster/internal/util/wake"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/watch"
	"github.com/muster/muster/transport"
)

// surveyPatience is how long a status or a list of waits waits for other members.
const surveyPatience = 500 * time.Millisecond

func (s *Server) status(ctx context.Context, req *pb.GetStatus) (*pb.Response, error) {
	own := &pb.Activity{AppliedIndex: s.applied.load(), Calls: s.metrics.calls.Counts()}
	roster, activity := s.transport.Refresh(), map[uint64]*pb.Activity{s.self.ID: own}
	versions := map[uint64]uint32{s.self.ID: fsm.MaxVersion}
	for member, standing := range s.poll(ctx, roster.Peers, surveyPatience) {
		versions[member.ID] = max(standing.GetMaxVersion(), 1)
		activity[member.ID] = &pb.Activity{AppliedIndex: standing.GetAppliedIndex(), Calls: standing.GetCalls()}
	}
	status := s.machine.Status()
	if req.GetHash() {
		status = s.machine.HashedStatus()
	}
	status.ClusterId, status.MemberId, status.Term = s.Identity()
	status.LeaderId, status.CommitIndex = s.epoch.Load().leader, s.raft.CommitIndex()
	status.QuotaBytes = s.limiter.quota(status)
	status.Version, status.Trouble, status.Alarms = version.Version, s.trouble(), s.Alarms()
	status.Members = s.describe(roster, func(id uint64) bool { return activity[id] != nil })
	s.describeVersions(status, versions)
	if req.GetActivity() {
		for _, member := range status.GetMembers() {
			member.Activity = activity[member.GetId()]
		}
	}
	return &pb.Response{Revision: status.GetRevision(), Status: status}, nil
}

func clientURLs(published []*pb.Member, id uint64) []string {
	for _, member := range published {
		if member.GetId() == id {
			return member.GetClientUrls()
		}
	}
	return nil
}

func (s *Server) publication() *logpb.Command {
	return &logpb.Command{Body: &logpb.Command_Publish{Publish: &pb.Member{
		Id: s.self.ID, Name: s.self.Name, ClientUrls: s.config.ClientURLs, GuardsJobs: s.config.GuardsJobs,
		MaxVersion: fsm.MaxVersion,
	}}}
}

// publishSelf puts this member's publication in the log, unless it is there.
func (s *Server) publishSelf() {
	command := s.publication()
	isOurs := func(member *pb.Member) bool { return proto.Equal(member, command.GetPublish()) }
	for s.catchUp(s.ctx, s.ctx) && !slices.ContainsFunc(s.machine.Status().GetMembers(), isOurs) {
		answered := wake.NewSignal()
		s.proposals.add(s.ctx, command, func(*pb.Reply) { answered.Raise() })
		answered.Wait(s.ctx)
	}
}

func (s *Server) listWaits(ctx context.Context, prefix []byte, limit uint32) *pb.Response {
	// The others' waits are for a caller whose permission can be checked against the present.
	var peers []transport.Member
	patient, cancel := context.WithTimeout(s.ctx, surveyPatience)
	defer cancel()
	if s.catchUp(ctx, patient) {
		peers = s.transport.Roster().Peers
	}
	lists := []*pb.WaitList{s.hub.Blocked(prefix, limit)}
	for _, list := range askAll(ctx, peers, surveyPatience, func(id uint64) (*pb.WaitList, error) {
		return s.transport.ListWaits(ctx, id, prefix, limit)
	}) {
		lists = append(lists, list)
	}
	return &pb.Response{Revision: s.machine.History().Revision, Waits: watch.MergeBlocked(limit, lists...)}
}
