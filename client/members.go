package client

import (
	"context"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Status returns one member's view of the cluster. It needs no quorum.
func (c *Client) Status(ctx context.Context) (*pb.Status, error) {
	resp, err := c.Do(ctx, ops.Status(&pb.GetStatus{}))
	return resp.GetStatus(), err
}

// A change of members that is already in effect succeeds, so after a failure any
// but AddMember and AddLearner can simply be made again. Each returns the members after it.

// Members lists the members that the cluster has agreed on.
func (c *Client) Members(ctx context.Context) (*pb.MemberList, error) {
	response, err := c.Do(ctx, ops.ListMembers())
	return response.GetMembers(), err
}

// AddMember adds a learner that becomes a voter once it has started and caught up.
func (c *Client) AddMember(
	ctx context.Context, name string, peerURLs ...string,
) (id uint64, _ *pb.MemberList, _ error) {
	change := ops.NewMember(name, peerURLs, false)
	list, err := c.changeMembers(ctx, change)
	return change.GetId(), list, err
}

// AddLearner adds a member that has no vote until PromoteMember.
func (c *Client) AddLearner(
	ctx context.Context, name string, peerURLs ...string,
) (id uint64, _ *pb.MemberList, _ error) {
	change := ops.NewMember(name, peerURLs, true)
	list, err := c.changeMembers(ctx, change)
	return change.GetId(), list, err
}

// PromoteMember gives a learner a vote. It fails with ErrBehind until that has caught up.
func (c *Client) PromoteMember(ctx context.Context, id uint64) (*pb.MemberList, error) {
	return c.changeMembers(ctx, &pb.MemberChange{Kind: pb.MemberChange_KIND_PROMOTE, Id: id})
}

// RemoveMember removes a member, which then stops. A leader transfers its leadership first.
// It fails with ErrUnsafe if too few of the others are up.
func (c *Client) RemoveMember(ctx context.Context, id uint64) (*pb.MemberList, error) {
	return c.changeMembers(ctx, &pb.MemberChange{Kind: pb.MemberChange_KIND_REMOVE, Id: id})
}

// UpdateMember changes a member's peer URLs.
func (c *Client) UpdateMember(ctx context.Context, id uint64, peerURLs ...string) (*pb.MemberList, error) {
	return c.changeMembers(ctx, &pb.MemberChange{Kind: pb.MemberChange_KIND_UPDATE, Id: id, PeerUrls: peerURLs})
}

// MoveLeader returns once the given voter leads.
func (c *Client) MoveLeader(ctx context.Context, id uint64) (*pb.MemberList, error) {
	return c.changeMembers(ctx, &pb.MemberChange{Kind: pb.MemberChange_KIND_MOVE_LEADER, Id: id})
}

func (c *Client) changeMembers(ctx context.Context, change *pb.MemberChange) (*pb.MemberList, error) {
	response, err := c.Do(ctx, ops.ChangeMembers(change))
	if err != nil && ctx.Err() != nil {
		// The call is retried like a read, but like a write it may have taken effect.
		err = backend.Interrupted(ctx, c.link.Trouble(), true)
	}
	return response.GetMembers(), err
}
