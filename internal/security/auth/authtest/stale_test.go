package authtest

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/jobs/agentcalls"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

// A member that has restarted without a quorum has applied none of its log.
func TestALaggingMemberRejectsUnauthenticatedMembershipChanges(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 3)
	for member := range 3 {
		s.Stop(member)
	}
	s.Restart(0)
	require.False(t, s.Server(0).AuthEnabled())
	alone := s.Server(0)
	change := ops.ChangeMembers(ops.NewMember("intruder", []string{"http://127.0.0.1:1"}, true))
	backup := &pb.Request{Body: &pb.Request_ReadBackup{ReadBackup: &pb.ReadBackup{}}}
	answers := make(chan error)
	for _, req := range []*pb.Request{change, backup} {
		req.Serializable = true
		go func() {
			_, err := alone.Read(s.ctx, req, nil)
			answers <- err
		}()
	}
	s.Restart(1)
	s.Restart(2)
	for range 2 {
		assert.Equal(t, pb.Code_CODE_UNAUTHENTICATED, pb.AsError(<-answers).GetCode())
	}
	list, err := s.root.Do(s.ctx, ops.ListMembers())
	require.NoError(t, err)
	assert.Len(t, list.GetMembers().GetMembers(), 3)
}

func TestAnOwnerlessLeaseNeedsPermissionForItsNodeOrArrival(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 1)
	s.addUser("agent", &pb.Permission{Kind: pb.Permission_KIND_AGENT})
	s.must(s.root.DisableAuth(s.ctx))
	leases := map[string]client.LeaseID{}
	for _, holder := range []string{"agent", "ana"} {
		lease, err := s.root.Grant(s.ctx, time.Hour)
		s.must(err)
		leases[holder] = lease
	}
	_, err := agentcalls.RegisterNode(s.ctx, s.root, &pb.NodeSpec{Name: "n1", Address: "127.0.0.1", AgentId: "1", Cpus: 1}, leases["agent"])
	s.must(err)
	_, err = s.root.WithPrefix("a").Do(s.ctx, &pb.Request{Body: &pb.Request_RendezvousCommand{RendezvousCommand: &pb.RendezvousCommand{
		Command: &pb.RendezvousCommand_Arrive{Arrive: &pb.ArriveAtBarrier{Name: "gate", Size: 2, Ranks: []uint32{0}, Lease: int64(leases["ana"])}},
	}}})
	s.must(err)

	s.must(s.root.EnableAuth(s.ctx))
	bob := s.as("bob")
	for holder, lease := range leases {
		assert.ErrorIs(t, bob.Revoke(s.ctx, lease), client.ErrPermissionDenied, holder)
		_, err = s.as(holder).Renew(s.ctx, lease)
		assert.NoError(t, err, holder)
	}
}

func TestAskingWhetherAuthIsOnTellsNothingOfARound(t *testing.T) {
	t.Parallel()
	w := startWorld(t)
	req := w.parse("muster.v1.Request", `fence{$FENCE} auth_query{}`, "").(*pb.Request)
	_, err := w.Client().Do(w.ctx, req)
	assert.ErrorIs(t, err, client.ErrUnauthenticated)
	_, err = w.as("bob").Do(w.ctx, req)
	assert.ErrorIs(t, err, client.ErrPermissionDenied)
}

func TestALargeLoginJoinsNoQueue(t *testing.T) {
	t.Parallel()
	s := startSecured(t, 1)
	_, err := s.Server(0).Do(s.ctx, auth.Login(strings.Repeat("x", 1<<20), "guess"))
	assert.Equal(t, pb.Code_CODE_TOO_LARGE, pb.AsError(err).GetCode())
}
