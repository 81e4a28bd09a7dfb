package client

import (
	"context"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Nodes lists the machines that agents have registered, lost ones too, by name.
func (c *Client) Nodes(ctx context.Context) ([]*pb.NodeUse, error) {
	result, err := c.schedule(ctx, ops.ListNodes())
	return result.GetNodes(), err
}

// DrainNode keeps new jobs off a node, and returns it with the jobs that it still has.
func (c *Client) DrainNode(ctx context.Context, drain *pb.DrainNode) (*pb.NodeUse, error) {
	result, err := c.schedule(ctx, ops.DrainNode(drain))
	if err != nil {
		return nil, err
	}
	return result.GetNodes()[0], nil
}

// ResumeNode lets a drained node take jobs again.
func (c *Client) ResumeNode(ctx context.Context, name string) error {
	_, err := c.schedule(ctx, ops.ResumeNode(name))
	return err
}

// RemoveNode forgets a lost node. One whose agent is alive is ErrConflict.
func (c *Client) RemoveNode(ctx context.Context, name string) error {
	_, err := c.schedule(ctx, ops.RemoveNode(name))
	return err
}

// Teams lists the teams that have a GPU cap or hold GPUs.
func (c *Client) Teams(ctx context.Context) ([]*pb.Team, error) {
	result, err := c.schedule(ctx, ops.ListTeams())
	return result.GetTeams(), err
}

// SetTeamCap bounds the GPUs that a team's jobs hold at once. It stops no job.
func (c *Client) SetTeamCap(ctx context.Context, team string, gpus uint32) error {
	_, err := c.schedule(ctx, ops.SetTeamCap(&pb.SetTeamCap{Team: team, Gpus: &gpus}))
	return err
}

// RemoveTeamCap undoes SetTeamCap.
func (c *Client) RemoveTeamCap(ctx context.Context, team string) error {
	_, err := c.schedule(ctx, ops.SetTeamCap(&pb.SetTeamCap{Team: team}))
	return err
}
