package server

import (
	"context"
	"slices"
	"strings"
	"sync/atomic"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
)

// directory describes the members to clients. It joins the roster with what each member has
// published about itself through the log: its client URLs and its highest cluster version.
type directory struct {
	config    *Config
	node      *consensus.Node
	machine   *fsm.Machine
	proposals *proposalQueue

	// published is a copy of the state machine's list, so that no long Apply can delay a ping.
	published atomic.Pointer[[]*pb.Member]
	cached    atomic.Pointer[cachedVoters]
}

// cachedVoters is a pb.Directory with what it was made from.
type cachedVoters struct {
	roster    *consensus.Roster
	published *[]*pb.Member
	voters    *pb.Directory
}

func (d *directory) reload() { d.published.Store(new(d.machine.Status().GetMembers())) }

func (d *directory) publishedBy(id uint64) *pb.Member {
	for _, member := range *d.published.Load() {
		if member.GetId() == id {
			return member
		}
	}
	return nil
}

// describe lists a roster for clients.
func (d *directory) describe(roster *consensus.Roster, reachable func(id uint64) bool) []*pb.Member {
	members := make([]*pb.Member, len(roster.Members))
	for i, m := range roster.Members {
		isSelf := m.ID == d.node.Self().ID
		members[i] = &pb.Member{
			Id: m.ID, Name: m.Name, PeerUrls: m.URLs, ClientUrls: d.publishedBy(m.ID).GetClientUrls(),
			Reachable: isSelf || reachable(m.ID), Started: m.DataDirID != 0,
			Learner: m.Learner, PromotesItself: m.AutoPromote,
		}
		// A client that follows this list must find at least the member it asked, even before that has reached the log.
		if isSelf {
			members[i].ClientUrls = d.config.ClientURLs
		}
	}
	return members
}

// Directory is where clients find the voters. It returns the same pointer until that may have changed.
func (s *Server) Directory() *pb.Directory { return s.directory.voters() }

func (d *directory) voters() *pb.Directory {
	roster, published := d.node.Roster(), d.published.Load()
	if c := d.cached.Load(); c != nil && c.roster == roster && c.published == published {
		return c.voters
	}
	voters := &pb.Directory{}
	for _, member := range d.describe(roster, func(uint64) bool { return false }) {
		if member.GetId() == d.node.Self().ID {
			voters.OwnUrls = member.GetClientUrls()
		}
		if !member.GetLearner() {
			voters.VoterUrls = append(voters.VoterUrls, member.GetClientUrls()...)
		}
	}
	d.cached.Store(&cachedVoters{roster, published, voters})
	return voters
}

func (d *directory) publication() *logpb.Command {
	return &logpb.Command{Body: &logpb.Command_Publish{Publish: &pb.Member{
		Id: d.node.Self().ID, Name: d.config.Name, ClientUrls: d.config.ClientURLs, GuardsJobs: d.config.GuardsJobs,
		MaxVersion: fsm.MaxVersion,
	}}}
}

// publish puts this member's publication in the log, unless it is there.
func (d *directory) publish(ctx context.Context) {
	command := d.publication()
	isOurs := func(member *pb.Member) bool { return proto.Equal(member, command.GetPublish()) }
	for d.node.CatchUp(ctx, ctx) && !slices.ContainsFunc(d.machine.Status().GetMembers(), isOurs) {
		d.proposals.commit(ctx, command)
	}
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
