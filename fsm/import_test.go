package fsm_test

import (
	"bytes"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/fsmtest"
	pb "github.com/muster/muster/proto/muster/v1"
)

func importedKey(key string, lease int64) *pb.KeyValue {
	return &pb.KeyValue{Key: []byte(key), Value: []byte("v"), CreateRevision: 5, ModRevision: 40, Version: 3, Lease: lease}
}

func allKeys(t require.TestingT, machine *fsm.Machine, revision int64) []*pb.KeyValue {
	response, _, err := machine.Read(ops.Page{Revision: revision}.Request())
	require.Nil(t, err)
	return ops.First(response).GetKvs()
}

// stagedAt50 stages key a, and key b under lease 7.
func stagedAt50(t *testing.T) (*fsm.Machine, *fsmtest.Log, *pb.Token) {
	machine := fsm.New()
	log := fsmtest.New(t, machine)
	id := log.Must(ops.BeginImport(50)).GetImportId()
	log.Must(ops.StageImport(id, &pb.Import_Chunk{Kvs: []*pb.KeyValue{importedKey("a", 0), importedKey("b", 7)}}))
	log.Must(ops.StageImport(id, &pb.Import_Chunk{Leases: []*pb.Lease{{Id: 7, TtlMs: 9000, RemainingMs: 2000}}}))
	return machine, log, id
}

func TestImportAppearsAllAtOnce(t *testing.T) {
	machine, log, id := stagedAt50(t)
	log.Advance(60_000)
	require.Empty(t, allKeys(t, machine, 0))
	require.EqualValues(t, 1, machine.Status().GetRevision())
	require.Zero(t, machine.Status().GetLeases())

	require.EqualValues(t, 50, log.Must(ops.CommitImport(id, 2, 1)).GetRevision())
	requireSame(t, importedKey("b", 7), allKeys(t, machine, 50)[1])
	_, _, err := machine.Read(ops.Page{Revision: 49}.Request())
	require.Equal(t, pb.Code_CODE_COMPACTED, err.GetCode())

	log.Advance(1999)
	require.Len(t, allKeys(t, machine, 0), 2)
	log.Advance(1)
	require.Len(t, allKeys(t, machine, 0), 1)
	log.Must(ops.Batch(ops.Put([]byte("a"), nil, 0)))
	requireSame(t, &pb.KeyValue{Key: []byte("a"), CreateRevision: 5, ModRevision: 52, Version: 4}, allKeys(t, machine, 0)[0])
}

func TestImportCommitsOnlyCompleteDataIntoAnEmptyStore(t *testing.T) {
	orphan := &pb.Import_Chunk{Kvs: []*pb.KeyValue{importedKey("a", 8)}}
	for name, c := range map[string]struct {
		meanwhile func(*fsmtest.Log, *pb.Token)
		message   string
	}{
		"a key":   {func(l *fsmtest.Log, _ *pb.Token) { l.Must(ops.Batch(ops.Put([]byte("k"), nil, 0))) }, "not empty"},
		"a queue": {func(l *fsmtest.Log, _ *pb.Token) { l.Must(ops.Batch(ops.Push([]byte("q"), nil))) }, "not empty"},
		"a lease": {func(l *fsmtest.Log, _ *pb.Token) { l.Must(ops.Grant(&pb.LeaseGrant{TtlMs: 9000})) }, "not empty"},
		"a later revision": {func(l *fsmtest.Log, _ *pb.Token) {
			for range 49 {
				l.Must(ops.Batch(ops.Put([]byte("k"), nil, 0), ops.Delete([]byte("k"))))
			}
		}, "reached revision 50"},
		"another import": {func(l *fsmtest.Log, _ *pb.Token) { l.Must(ops.BeginImport(50)) }, "is over"},
		"an abort":       {func(l *fsmtest.Log, id *pb.Token) { l.Must(ops.AbortImport(id)) }, "is over"},
		"silence":        {func(l *fsmtest.Log, _ *pb.Token) { l.Advance(300_000) }, "is over"},
		"an orphan":      {func(l *fsmtest.Log, id *pb.Token) { l.Must(ops.StageImport(id, orphan)) }, "not part of it"},
		"a key too many": {func(l *fsmtest.Log, id *pb.Token) {
			l.Must(ops.StageImport(id, &pb.Import_Chunk{Kvs: []*pb.KeyValue{importedKey("c", 0)}}))
		}, "but has 3 and 1"},
	} {
		t.Run(name, func(t *testing.T) {
			machine, log, id := stagedAt50(t)
			c.meanwhile(log, id)
			before := machine.Status()
			require.Contains(t, log.Write(ops.CommitImport(id, 2, 1)).GetError().GetMessage(), c.message)
			require.Equal(t, before.GetRevision(), machine.Status().GetRevision())
			require.Equal(t, before.GetKeys(), machine.Status().GetKeys())
			require.Equal(t, before.GetLeases(), machine.Status().GetLeases())
		})
	}
}

func TestAnAbandonedImportKeepsTimeGoingUntilItIsDropped(t *testing.T) {
	machine, log, _ := stagedAt50(t)
	require.True(t, machine.Position().HasDeadlines)
	log.Advance(300_000)
	require.False(t, machine.Position().HasDeadlines)
}

func TestImportRefusesABadChunkWhole(t *testing.T) {
	_, log, id := stagedAt50(t)
	for message, change := range map[string]func(*pb.Import_Chunk){
		"is of revision 51":        func(c *pb.Import_Chunk) { c.Kvs[1].ModRevision = 51 },
		`"d": it cannot have`:      func(c *pb.Import_Chunk) { c.Kvs[1].Version = 0 },
		`"d": the value is`:        func(c *pb.Import_Chunk) { c.Kvs[1].Value = make([]byte, request.MaxValueBytes+1) },
		"no lease 1 with 2000 of ": func(c *pb.Import_Chunk) { c.Leases = []*pb.Lease{{Id: 1, TtlMs: 1000, RemainingMs: 2000}} },
	} {
		chunk := &pb.Import_Chunk{Kvs: []*pb.KeyValue{importedKey("c", 0), importedKey("d", 0)}}
		change(chunk)
		require.Contains(t, log.Write(ops.StageImport(id, chunk)).GetError().GetMessage(), message)
	}
	log.Must(ops.CommitImport(id, 2, 1))
}

func TestImportSurvivesASnapshotAtAnyStep(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		g, original := generator{t, 50}, fsm.New()
		log := fsmtest.New(t, original)
		var snapshots []*fsm.Snapshot
		write := func(req *pb.Request) *pb.Reply {
			log.TimeMillis += g.number(0, 250)
			defer func() { snapshots = append(snapshots, original.Snapshot()) }()
			return log.Write(req)
		}
		id := write(ops.BeginImport(50)).GetResponse().GetImportId()
		keys, leases := map[string]bool{}, map[int64]bool{}
		for range g.number(0, 5) {
			kv, lease := importedKey(string(g.key()), 0), &pb.Lease{Id: g.lease(), TtlMs: 2000, RemainingMs: g.number(0, 2000)}
			kv.Lease = pick(g, 0, lease.GetId())
			keys[string(kv.GetKey())], leases[lease.GetId()] = true, true
			write(ops.StageImport(id, &pb.Import_Chunk{Kvs: []*pb.KeyValue{kv}, Leases: []*pb.Lease{lease}}))
		}
		require.Nil(t, write(ops.CommitImport(id, int64(len(keys)), int64(len(leases)))).GetError())
		for range 5 {
			write(g.request())
		}

		for _, snapshot := range snapshots {
			var saved bytes.Buffer
			require.NoError(t, snapshot.Save(&saved))
			restored := fsm.New()
			require.NoError(t, restored.Restore(&saved))
			for _, entry := range log.Entries {
				_, err := restored.Apply(entry.Index, entry.Term, entry.Data)
				require.NoError(t, err)
			}
			requireSame(t, original.HashedStatus(), restored.HashedStatus())
			require.NotNil(t, restored.History().CheckWatch(50))
		}
	})
}
