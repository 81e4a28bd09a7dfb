package fsm_test

import (
	"bytes"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/fsm/internal/snapfile"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/fsmtest"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// variedHistory has every kind of command, and returns snapshots that between
// them have every kind of record.
func variedHistory(f *testing.F) (entries []fsmtest.Entry, snapshots [][]byte) {
	machine, log := start(f)
	id := log.Must(ops.BeginImport(5)).GetImportId()
	log.Must(ops.StageImport(id, &pb.Import_Chunk{
		Kvs:    []*pb.KeyValue{{Key: []byte("imported"), CreateRevision: 2, ModRevision: 3, Version: 2, Lease: 9}},
		Leases: []*pb.Lease{{Id: 9, TtlMs: 1000, RemainingMs: 1000}},
	}))
	snapshots = append(snapshots, save(f, machine))
	log.Must(ops.CommitImport(id, 1, 1))
	log.Advance(2000)

	for lease := range int64(4) {
		log.Must(ops.Grant(&pb.LeaseGrant{Id: lease + 1, TtlMs: 5000}))
	}
	log.Must(ops.Batch(ops.Put(key, []byte("1"), 1), ops.Push([]byte("q"), []byte("item")), ops.Push([]byte("q"), nil)))
	log.Must(ops.Batch(ops.Append(key, []byte("2")), ops.Pop([]byte("q")), ops.QueueLength([]byte("q"))))
	log.Must(ops.Batch(ops.Add([]byte("n"), 1, pb.AddOp_ENCODING_DECIMAL), ops.Count(), ops.LostBelow(nil)))
	log.Must(ops.Batch(ops.Nested(ops.CompareAndSet(ops.ValueIs(key, []byte("12")), nil, 0).GetTxn()), ops.Delete([]byte("n"))))
	log.Must(ops.Batch(ops.Range(&pb.RangeOp{End: []byte{0}, Revision: 7, Limit: 2, Descending: true}), ops.DeleteBelow([]byte("p"))))
	log.Must(&pb.Request{Body: &pb.Request_Compact{Compact: &pb.Compact{Revision: 6}}})

	join := func(lease int64, host string, ref *pb.NodeRef) *pb.NodeView {
		return log.Must(ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
			Id: "job", Lease: lease, Ref: ref, Offer: &pb.NodeOffer{Host: host, Address: "10.0.0.1", Port: 1, Ranks: 2},
			Settings: &pb.RunSettings{MinNodes: 2, MaxNodes: 2, MaxRestarts: 2, LastCallMs: 100, JoinTimeoutMs: 9000},
		}}})).GetRendezvous().GetView()
	}
	arrive := func(arrival *pb.ArriveAtBarrier) {
		log.Must(ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Arrive{Arrive: arrival}}))
	}
	join(1, "a", nil)
	view := join(2, "b", nil)
	join(3, "spare", nil)
	arrive(&pb.ArriveAtBarrier{Name: "b", Size: 3, Ranks: []uint32{0, 2}, Values: [][]byte{{1}, {2}}, Lease: 4})
	arrive(&pb.ArriveAtBarrier{Name: "open", Size: 2, Ranks: []uint32{0, 1}, Values: [][]byte{{1}, {2}}})
	arrive(&pb.ArriveAtBarrier{Name: "in-round", Size: 4, Ranks: []uint32{1}, Round: view.GetAssignment().GetFence()})
	snapshots = append(snapshots, save(f, machine))
	log.Must(ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Report{Report: &pb.ReportRound{
		Ref: view.GetRef(), Round: 1, Failures: []*pb.RankFailure{{Rank: 2, What: "exit 1"}},
	}}}))
	join(2, "b", view.GetRef())
	log.Must(ops.Renew(2), ops.Abandon(4))
	snapshots = append(snapshots, save(f, machine))
	log.Must(ops.Revoke(1), ops.DeleteBarrier("b"))
	for range 3 {
		log.Advance(4000)
	}
	log.Call(&pb.Call{Kind: pb.Call_KIND_CLOSE_SESSION, Session: log.Session})
	log.Advance(3_600_000)
	return log.Entries, snapshots
}

// FuzzApply puts any bytes in the place of one entry of a history. A panic in
// Apply would stop every member, and again at each restart.
func FuzzApply(f *testing.F) {
	history, _ := variedHistory(f)
	for i, entry := range history {
		f.Add(uint8(i), entry.Data)
		decoded, batch := &logpb.Entry{}, &logpb.Batch{}
		require.NoError(f, decoded.UnmarshalVT(entry.Data[1:]))
		require.NoError(f, batch.UnmarshalVT(decoded.GetBatches()[0]))
		variants := extremes(decoded)
		for _, extreme := range extremes(batch) {
			encoded, err := extreme.MarshalVT()
			require.NoError(f, err)
			variants = append(variants, &logpb.Entry{Stamp: decoded.GetStamp(), Batches: [][]byte{encoded}})
		}
		for _, variant := range variants {
			data, err := fsm.EncodeEntry(fsm.MaxVersion, variant)
			require.NoError(f, err)
			f.Add(uint8(i), data)
		}
	}
	f.Fuzz(func(t *testing.T, position uint8, data []byte) {
		at := int(position) % len(history)
		machine := fsm.New()
		for _, entry := range history[:at] {
			_, err := machine.Apply(entry.Index, entry.Term, entry.Data)
			require.NoError(t, err)
		}
		if _, err := machine.Apply(history[at].Index, history[at].Term, data); err != nil {
			require.Less(t, machine.Position().Index, history[at].Index, "a refused entry was applied")
			return
		}
		restored := restore(t, save(t, machine))
		for _, entry := range history[at+1:] {
			for _, replica := range []*fsm.Machine{machine, restored} {
				_, err := replica.Apply(entry.Index, entry.Term, entry.Data)
				require.NoError(t, err)
			}
		}
		require.True(t, bytes.Equal(save(t, machine), save(t, restored)), "a restored replica has diverged")
	})
}

func FuzzSnapshotBytes(f *testing.F) {
	_, snapshots := variedHistory(f)
	for _, saved := range snapshots {
		f.Add(saved)
		f.Add(saved[:len(saved)/2])
	}
	f.Fuzz(requireLoadedOrRefused)
}

// FuzzSnapshotRecord gets past the checksums: it puts any record into a
// snapshot, in the place of another or before it, and writes that out properly.
func FuzzSnapshotRecord(f *testing.F) {
	_, snapshots := variedHistory(f)
	records := make([][]*logpb.Record, len(snapshots))
	for i, saved := range snapshots {
		require.NoError(f, snapfile.Read(bytes.NewReader(saved), fsm.MaxVersion, func(record *logpb.Record) error {
			for _, variant := range append(extremes(record), record) {
				encoded, err := variant.MarshalVT()
				require.NoError(f, err)
				f.Add(uint8(i), uint8(len(records[i])), variant != record, encoded)
			}
			records[i] = append(records[i], record)
			return nil
		}))
	}
	f.Fuzz(func(t *testing.T, snapshot, position uint8, replace bool, encoded []byte) {
		record := &logpb.Record{}
		if record.UnmarshalVT(encoded) != nil {
			return
		}
		changed := slices.Clone(records[int(snapshot)%len(records)])
		if at := int(position) % len(changed); replace {
			changed[at] = record
		} else {
			changed = slices.Insert(changed, at, record)
		}
		var saved bytes.Buffer
		require.NoError(t, snapfile.Write(&saved, fsm.MaxVersion, slices.Values(changed)))
		requireLoadedOrRefused(t, saved.Bytes())
	})
}

func requireLoadedOrRefused(t *testing.T, saved []byte) {
	machine := fsm.New()
	if err := machine.Restore(bytes.NewReader(saved)); err != nil {
		require.Zero(t, machine.Position(), "a refused snapshot changed the state")
		return
	}
	require.NoError(t, machine.Snapshot().Save(io.Discard))
}
