package server

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	pb "github.com/muster/muster/proto/muster/v1"
)

func checkOften(config *Config) { config.StateCheckInterval = 10 * time.Millisecond }

// awaitChecked waits until a check has covered all that the members have applied.
func (c *testCluster) awaitChecked() {
	c.t.Helper()
	require.Eventually(c.t, func() bool {
		for _, member := range c.members {
			_, hashes := member.checker.reports()
			if len(hashes) < len(c.members) || member.checker.outdated(member.machine.Status()) {
				return false
			}
		}
		return true
	}, testTimeout, testPoll)
}

func TestEqualStatesRaiseNoAlarmAndAnIdleClusterIsNotChecked(t *testing.T) {
	simulate(t, func(t *testing.T) {
		c := startSimulated(t, 3, checkOften)
		for i := range 60 {
			c.persist(i%3, add("counter"))
		}
		// An election is a change too, so on a busy machine it may take several looks.
		require.Eventually(t, func() bool {
			c.awaitChecked()
			last := c.members[0].node.LastIndex()
			time.Sleep(30 * c.configs[0].StateCheckInterval)
			return c.members[0].node.LastIndex() == last
		}, testTimeout, testPoll)
		require.Empty(t, c.members[0].Alarms())
	})
}

func TestAMemberThatDiffersIsNamedAndServesNobody(t *testing.T) {
	t.Parallel()
	for _, role := range []string{"follower", "leader"} {
		t.Run(role, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, 3, checkOften)
			odd := c.leader()
			if role == "follower" {
				odd = c.follower()
			}
			sound, member := (odd+1)%3, c.members[odd]
			c.persist(sound, put("k", []byte("old")))
			c.awaitChecked()
			// It misses an entry, as a fault in Apply might make it.
			member.machine.Reconfigure(member.machine.Position().Index+1, nil)
			c.persist(sound, put("k", []byte("new")))
			require.Eventually(t, func() bool { return len(c.members[sound].Alarms()) > 0 }, testTimeout, testPoll)
			alarms := c.members[sound].Alarms()
			require.Len(t, alarms, 1)
			require.Equal(t, member.node.Self().ID, alarms[0].GetMemberId())
			require.Eventually(t, func() bool {
				return member.health.corrupt.Load() != nil &&
					!member.node.Leadership().Local
			}, testTimeout, testPoll)

			require.Contains(t, member.Health().GetTrouble(), "CORRUPT")
			for _, req := range []*pb.Request{get("k"), put("k", nil),
				{Body: &pb.Request_ReadBackup{ReadBackup: &pb.ReadBackup{}}}} {
				_, err := member.Do(c.ctx, req)
				require.Equal(t, pb.Code_CODE_CORRUPT, pb.AsError(err).GetCode())
			}
			_, err := member.OpenWatch(c.ctx, &pb.WatchRequest{Key: []byte("k")}).Recv()
			require.ErrorContains(t, err, "CORRUPT")
			c.persist(sound, put("other", nil))
			require.Equal(t, "new", c.value(sound, "k"))

			// A restart applies the log again, but only an operator clears the alarm.
			c.stop(odd)
			member = c.start(odd)
			require.Eventually(t, func() bool { return member.health.corrupt.Load() != nil }, testTimeout, testPoll)
			c.persist(sound, put("other", nil))
			c.awaitChecked()
			c.persist(odd, &pb.Request{Body: &pb.Request_SetAlarm{SetAlarm: &pb.SetAlarm{Alarm: alarms[0],
				Clear: true}}})
			c.awaitChecked()
			require.Equal(t, "new", c.value(odd, "k"))
		})
	}
}

func TestOutliers(t *testing.T) {
	for _, c := range []struct {
		hashes map[uint64]uint64
		want   []uint64
	}{
		{map[uint64]uint64{}, nil},
		{map[uint64]uint64{1: 7}, nil},
		{map[uint64]uint64{1: 7, 2: 7, 3: 7}, nil},
		{map[uint64]uint64{1: 7, 2: 8, 3: 7}, []uint64{2}},
		{map[uint64]uint64{1: 7, 2: 8}, []uint64{0}},
		{map[uint64]uint64{1: 7, 2: 7, 3: 8, 4: 8, 5: 9}, []uint64{0}},
		{map[uint64]uint64{1: 9, 2: 7, 3: 8, 4: 8, 5: 8}, []uint64{1, 2}},
	} {
		require.Equal(t, c.want, outliers(c.hashes), "%v", c.hashes)
	}
}
