package server

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/fsmtest"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/disk"
)

// startAtVersion1 restores a backup of format 1, and keeps the last of three members down.
func startAtVersion1(t *testing.T, adjust ...func(*Config)) *testCluster {
	machine, file := fsm.New(), filepath.Join(t.TempDir(), "backup")
	fsmtest.NewAtVersion(t, machine, 1)
	require.NoError(t, os.WriteFile(file, encodeBackup(t, machine.Snapshot()), 0o600))
	c := startSimulated(t, 3, adjust...)
	for i := range c.members {
		c.stop(i)
		c.configs[i].DataDir = t.TempDir()
		_, _, err := Restore(c.configs[i], RestoreOptions{File: file})
		require.NoError(t, err)
	}
	c.start(0)
	c.start(1)
	c.persist(0, put("k", nil))
	return c
}

// formats lists those of the entries with commands in a member's log, with repeats left out.
func (c *testCluster) formats(i int) (formats []byte) {
	for _, data := range c.entries(i) {
		var decoded logpb.Entry
		if len(data) > 0 && decoded.UnmarshalVT(data[1:]) == nil && len(decoded.GetBatches()) > 0 {
			formats = append(formats, data[0])
		}
	}
	return slices.Compact(formats)
}

func TestANewClusterHasTheHighestVersionFromItsFirstCall(t *testing.T) {
	simulate(t, func(t *testing.T) {
		for _, size := range []int{1, 3} {
			c := startSimulated(t, size)
			c.persist(size-1, get("k"))
			require.EqualValues(t, fsm.MaxVersion, c.members[size-1].machine.Version())
		}
	})
}

func TestTheVersionRisesOnlyOnceEveryMemberHasConfirmedIt(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startAtVersion1(t)
		leader := c.members[c.leader()]
		heldBy := func() (names []string) {
			for _, member := range c.do(0, ops.Status(&pb.GetStatus{})).GetStatus().GetMembers() {
				if member.GetHoldsVersionBack() {
					names = append(names, member.GetName())
				}
			}
			return names
		}
		require.Eventually(t, func() bool { return len(leader.machine.Status().GetMembers()) == 2 },
			testTimeout, testPoll)
		require.Eventually(t, func() bool { return slices.Equal(heldBy(), []string{"m2"}) }, testTimeout, testPoll)
		require.EqualError(t, leader.directory.requireVersion(2, "the feature"),
			"the feature needs cluster version 2, and the cluster is at version 1; upgrade and start these members: m2")

		// A member that published version 2 and is down may come back as the first release.
		members := leader.node.Roster().Members
		absent := members[slices.IndexFunc(members, func(m consensus.Member) bool { return m.Name == "m2" })]
		published := &logpb.Command_Publish{Publish: &pb.Member{Id: absent.ID, MaxVersion: 2}}
		require.True(t, leader.proposals.commit(c.ctx, &logpb.Command{Body: published}))
		require.False(t, leader.leader.raiseVersion(leader.leader.latest.Load()))
		require.Equal(t, []byte{1}, c.formats(0))

		c.start(2)
		for _, member := range c.members {
			require.Eventually(t, func() bool { return member.machine.Version() == 2 }, testTimeout, testPoll)
		}
		c.persist(2, put("k", nil))
		require.Equal(t, []byte{1, 2}, c.formats(2))
		require.Empty(t, heldBy())
		require.Nil(t, leader.directory.requireVersion(2, "the feature"))
		c.requireSameState()
	})
}

func TestAtVersion1TheNewerRulesHoldBeforeProposing(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startAtVersion1(t, func(config *Config) { config.Limits.QuotaBytes = 20 << 20 })
		var puts []*pb.Op
		for i := range 10_000 {
			puts = append(puts, ops.Put(fmt.Append(nil, i), nil, 0))
		}
		c.persist(0, ops.Batch(puts...))
		exist := &pb.Compare{End: []byte{0}, Relation: pb.Compare_RELATION_GREATER, Target: &pb.Compare_Version{}}
		c.refused(0, ops.Txn(&pb.Txn{Compares: slices.Repeat([]*pb.Compare{exist}, 1000), Success: puts[:1]}),
			pb.Code_CODE_TOO_LARGE, "too many keys")

		lease := c.do(0, ops.Grant(&pb.LeaseGrant{TtlMs: formatTTLMillis})).GetLease().GetId()
		join := &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
			Id: "run", Lease: lease, Offer: &pb.NodeOffer{Host: "host", Ranks: 1},
			Settings: &pb.RunSettings{MinNodes: 1, MaxNodes: 1, JoinTimeoutMs: formatTTLMillis},
		}}
		joined := c.do(0, ops.RendezvousCommand(&pb.RendezvousCommand{Command: join}))
		round := joined.GetRendezvous().GetView().GetAssignment()
		large := put("large", make([]byte, 7<<20))
		large.Prefix, large.Fence = []byte(round.GetNamespace()), round.GetFence()
		c.refused(0, large, pb.Code_CODE_NO_SPACE, "the round's store is full")

		c.do(0, put("later", nil)) // in the same session
		require.EqualValues(t, 1, c.members[0].machine.Version())
	})
}

func TestABatchEndsOnceItHasAnEntrysWork(t *testing.T) {
	queue := newProposalQueue(nil, nil)
	for range 3 {
		queue.add(t.Context(), &logpb.Command{}, fsm.EntryWork/2, func(*pb.Reply) {})
	}
	assert.Len(t, queue.take(func() {}).GetCommands(), 2)
}

func TestNoBatchCanOutgrowAnEntry(t *testing.T) {
	c := startCluster(t, 1)
	c.persist(0, put("k", nil))
	leader, refusals := c.members[0], make(chan error, 1)
	term := leader.node.Term()

	leader.leader.submit(make([]byte, disk.MaxEntryBytes), func(err error) { refusals <- err })
	require.ErrorContains(t, <-refusals, "over the limit")
	huge := &logpb.Command{Body: &logpb.Command_Call{Call: &pb.Call{Request: put("k",
		make([]byte, disk.MaxEntryBytes))}}}
	leader.proposals.add(c.ctx, huge, 0, func(reply *pb.Reply) { refusals <- reply.GetError() })
	require.Equal(t, pb.Code_CODE_TOO_LARGE, pb.AsError(<-refusals).GetCode())

	c.do(0, put("k", nil))
	require.Equal(t, term, leader.node.Term())
}
