package fault

import (
	"context"
	"os"
	"time"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/tools/testbed"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
)

// changeTime is about how long a membership change is in flight on loopback.
const changeTime = 10 * time.Millisecond

// A member comes back at its old addresses, under a new id and with an empty disk.
var membershipFaults = []Fault{
	{Name: "replace-leader", About: "remove the leader, and later add it as a new member", Membership: true,
		inject: func(s *faultEnv) error { return s.Remove(s.ctx, s.toRejoin(s.hitLeader())) }},
	{Name: "replace-follower", About: "remove a follower, and later add it as a new member", Membership: true,
		inject: func(s *faultEnv) error { return s.Remove(s.ctx, s.toRejoin(s.hitFollower())) }},
	{Name: "wipe-follower", About: "restart a follower without its data, which must stop it", Membership: true,
		inject: func(s *faultEnv) error {
			m := s.toRejoin(s.hitFollower())
			m.Kill()
			if err := os.RemoveAll(m.DataDir); err != nil {
				return err
			}
			return m.RestartRefused(s.ctx, "under its old identity")
		}},
	{Name: "crash-changing-members", About: "kill the leader while it removes a follower", Membership: true,
		Outage: true, inject: func(s *faultEnv) error {
			m, leader := s.toRejoin(s.hitFollower()), s.hitLeader()
			m.ExpectExit()
			ctx, cancel := context.WithCancel(s.ctx)
			defer cancel()
			probe, err := leader.Probe(ctx)
			if err != nil {
				return err
			}
			defer probe.Close()
			err = probe.Send(ops.ChangeMembers(&pb.MemberChange{Kind: pb.MemberChange_KIND_REMOVE, Id: m.ID()}))
			wake.After(ctx, time.Duration(s.random.Int64N(int64(changeTime))))
			leader.Kill()
			s.undo = append([]func() error{leader.Restart}, s.undo...)
			return err
		}},
}

// toRejoin makes Repair remove a member, unless it was already removed, and add it again.
func (s *faultEnv) toRejoin(m *testbed.Member) *testbed.Member {
	s.undo = append(s.undo, func() error {
		if err := s.Remove(s.ctx, m); err != nil {
			return err
		}
		return s.Rejoin(s.ctx, m)
	})
	return m
}
