package simcluster

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Ask puts a request to the member with no network in between, so that the answer is that member's own.
func (m *Member) Ask(ctx context.Context, req *pb.Request) (*pb.Response, error) {
	p := m.latest.Load()
	if !p.running() || p.member.Load() == nil {
		return nil, fmt.Errorf("%s is not running", m)
	}
	return p.member.Load().Server().Do(auth.AsMember(ctx), req)
}

// Status returns how the member sees the cluster, or nil if it is not running.
func (m *Member) Status() *pb.Status { return m.status(&pb.GetStatus{}) }

func (m *Member) status(query *pb.GetStatus) *pb.Status {
	known := m.ID()
	response, err := m.Ask(m.cluster.t.Context(), ops.Status(query))
	if err == nil && !m.removed.Load() {
		// The member may have been replaced meanwhile, and the answer then has its old id.
		m.id.CompareAndSwap(known, response.GetStatus().GetMemberId())
	}
	return response.GetStatus()
}

// CurrentLeader returns the member that leads in the latest term as far as it knows, or nil.
func (c *Cluster) CurrentLeader() (leader *Member) {
	var term uint64
	for _, m := range c.Members {
		if status := m.Status(); status.GetLeaderId() == status.GetMemberId() && status.GetTerm() > term {
			leader, term = m, status.GetTerm()
		}
	}
	return leader
}

// Leader waits until the given members, or else all that run, can serve under one of them, and returns that one.
func (c *Cluster) Leader(among ...*Member) (leader *Member) {
	c.t.Helper()
	c.Await(func() (err error) {
		leader, _, err = c.survey(among, &pb.GetStatus{})
		return err
	})
	return leader
}

// WaitHealthy waits until all members that run can serve.
func (c *Cluster) WaitHealthy() {
	c.t.Helper()
	c.Leader()
}

// WaitConverged waits until the members that run stand at one index, and requires equal states there.
func (c *Cluster) WaitConverged() {
	c.t.Helper()
	var statuses []*pb.Status
	c.Await(func() (err error) {
		_, statuses, err = c.survey(nil, &pb.GetStatus{Hash: true})
		if err == nil && slices.ContainsFunc(statuses, func(s *pb.Status) bool {
			return s.GetAppliedIndex() != statuses[0].GetAppliedIndex() ||
				s.GetCommitIndex() != statuses[0].GetCommitIndex()
		}) {
			err = fmt.Errorf("the members are not at one index: %v", statuses)
		}
		return err
	})
	for _, status := range statuses {
		require.NotZero(c.t, status.GetStateHash())
		require.Equal(c.t, statuses[0].GetStateHash(), status.GetStateHash(), "the states differ: %v", statuses)
	}
}

// survey fails unless the members can all serve, under one of them.
func (c *Cluster) survey(members []*Member, query *pb.GetStatus) (leader *Member, statuses []*pb.Status, _ error) {
	if len(members) == 0 {
		members = slices.DeleteFunc(slices.Clone(c.Members), func(m *Member) bool { return !m.Running() })
	}
	for _, m := range members {
		status := m.status(query)
		statuses = append(statuses, status)
		switch first := statuses[0]; {
		case status == nil || status.GetTrouble() != "":
			return nil, nil, fmt.Errorf("%s cannot serve: %q", m, status.GetTrouble())
		case status.GetLeaderId() != first.GetLeaderId() || status.GetTerm() != first.GetTerm():
			return nil, nil, fmt.Errorf("%s and %s follow different leaders", members[0], m)
		case status.GetLeaderId() == status.GetMemberId():
			leader = m
		}
	}
	if leader == nil {
		return nil, nil, errors.New("none of the members leads")
	}
	return leader, statuses, nil
}
