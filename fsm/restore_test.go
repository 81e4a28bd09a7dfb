package fsm_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/fsmtest"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// restoreAndReset restores a saved state, and has a leader open the new log at a time of day.
func restoreAndReset(t *testing.T, saved []byte, revisionBump, unixMillis int64) (*fsm.Machine, *fsmtest.Log) {
	before := restore(t, saved)
	before.ResetAfterRestore(revisionBump)
	machine := restore(t, save(t, before))
	log := fsmtest.Resume(t, machine, machine.Position(), &logpb.Entry{Incarnation: 0xFEED, Stamp: &logpb.Stamp{UnixMs: unixMillis}})
	return machine, log
}

func TestARestoreKeepsDataAndEndsSessionsAndRounds(t *testing.T) {
	old, log := start(t)
	log.Must(grant(1), grant(2), ops.Batch(ops.Put([]byte("leased"), []byte("v"), 2), ops.Put([]byte("plain"), []byte("w"), 0)))
	view := log.Must(ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
		Id: "run", Lease: 1, Settings: &pb.RunSettings{MinNodes: 1, MaxNodes: 1, JoinTimeoutMs: 60_000}, Offer: &pb.NodeOffer{Host: "h", Ranks: 1},
	}}})).GetRendezvous().GetView()
	fence := view.GetAssignment().GetFence()
	require.NotNil(t, fence)
	log.Must(ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Arrive{Arrive: &pb.ArriveAtBarrier{Name: "half", Size: 2, Ranks: []uint32{0}}}}))
	log.Must(&pb.Request{Body: &pb.Request_SetAlarm{SetAlarm: &pb.SetAlarm{Alarm: &pb.Alarm{Kind: pb.Alarm_KIND_CORRUPT}}}})
	log.Advance(9000)

	machine, next := restoreAndReset(t, save(t, old), 0, 1_800_000_000_000)
	requireSame(t, &pb.OpResult{Kvs: allKeys(t, old, 0)}, &pb.OpResult{Kvs: allKeys(t, machine, 0)})
	require.Empty(t, machine.Alarms())
	require.NotEqual(t, log.Session.GetIncarnation(), next.Session.GetIncarnation())
	require.Equal(t, pb.Code_CODE_SESSION_EXPIRED, code(send(next, log.Session, 1, 0, push("x"))))
	require.ErrorContains(t, machine.CheckFence(fence), "the cluster was restored")

	// The node had heard of changes to its run that are now lost.
	ahead := &pb.AwaitView{Ref: view.GetRef(), AfterEpoch: view.GetEpoch() + 1000}
	response, _, err := machine.Read(ops.RendezvousQuery(&pb.RendezvousQuery{Query: &pb.RendezvousQuery_AwaitView{AwaitView: ahead}}))
	require.Nil(t, err)
	require.Equal(t, pb.RunState_RUN_STATE_ABANDONED, response.GetRendezvous().GetView().GetState())
	_, _, err = machine.Read(ops.GetBarrier("half"))
	require.Equal(t, pb.Code_CODE_NOT_FOUND, err.GetCode())

	next.Advance(9999)
	require.Len(t, allKeys(t, machine, 0), 2, "a lease has its whole time again")
	next.Advance(1)
	require.Len(t, allKeys(t, machine, 0), 1)
}

func TestARestoreBumpsTheRevisionPastTheOldHistory(t *testing.T) {
	old, log := start(t)
	revision := log.Must(ops.Batch(ops.Put([]byte("k"), nil, 0))).GetRevision()
	saved := save(t, old)
	const now = 1_800_000_000_000
	for name, c := range map[string]struct{ revisionBump, unixMillis, want int64 }{
		"by the clock":           {0, now, now * 1000},
		"a second time":          {0, now + 5, now*1000 + 5000},
		"with a clock far wrong": {0, 5, revision + 1_000_000_001},
		"as told":                {700, now, revision + 700},
	} {
		t.Run(name, func(t *testing.T) {
			machine, _ := restoreAndReset(t, saved, c.revisionBump, c.unixMillis)
			machine = restore(t, save(t, machine))
			history := machine.History()
			require.Equal(t, c.want, history.Revision)
			for _, lost := range []int64{1, revision + 1, c.want - 1} {
				require.ErrorContains(t, history.CheckWatch(lost), "the cluster was restored")
				require.Equal(t, pb.Code_CODE_COMPACTED, machine.CheckResume(&pb.Wait{SinceRevision: lost}).GetCode())
			}
			require.Nil(t, history.CheckWatch(c.want))
			require.Nil(t, machine.CheckResume(&pb.Wait{SinceRevision: c.want}))
		})
	}
}

func TestRestoresInQuickSuccessionNeverRepeatARevision(t *testing.T) {
	old, _ := start(t)
	const now = 1_800_000_000_000
	first, _ := restoreAndReset(t, save(t, old), 0, now)
	saved, reached := save(t, first), first.History().Revision
	for seconds := range int64(3) {
		machine, log := restoreAndReset(t, saved, 0, now+(seconds+1)*1000)
		require.Greater(t, machine.History().Restored, reached)
		reached = log.Must(ops.Batch(ops.Put([]byte("k"), nil, 0))).GetRevision()
	}
	behind, _ := restoreAndReset(t, saved, 0, now-1000)
	require.Greater(t, behind.History().Restored, reached, "the clock is behind the backup")
}
