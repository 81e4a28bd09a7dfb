package fsm_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/fsmtest"
	pb "github.com/muster/muster/proto/muster/v1"
)

const smallQuota = 32 << 10

func push(item string) *pb.Request { return ops.Batch(ops.Push([]byte("queue"), []byte(item))) }

func join(run string, lease int64) *pb.Request {
	return ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
		Id: run, Lease: lease, Offer: &pb.NodeOffer{Host: "host", Ranks: 1},
		Settings: &pb.RunSettings{MinNodes: 2, MaxNodes: 2, JoinTimeoutMs: 60_000},
	}}})
}

func grant(id int64) *pb.Request { return ops.Grant(&pb.LeaseGrant{Id: id, TtlMs: 10_000}) }

// fill writes until it is refused for want of space.
func fill(t *testing.T, log *fsmtest.Log, write func(i int) *pb.Request) {
	t.Helper()
	for i := range smallQuota {
		if err := log.Write(write(i)).GetError(); err != nil {
			require.Equal(t, pb.Code_CODE_NO_SPACE, err.GetCode(), err.GetMessage())
			require.ErrorContains(t, err, "--quota-backend-bytes")
			return
		}
	}
	t.Fatal("the store never filled")
}

func TestEverythingThatGrowsMeetsTheQuota(t *testing.T) {
	const leases = 100
	for name, write := range map[string]func(i int) *pb.Request{
		"empty keys":  func(i int) *pb.Request { return ops.Batch(ops.Put(fmt.Append(nil, i), nil, 0)) },
		"appends":     func(int) *pb.Request { return ops.Batch(ops.Append(key, make([]byte, 500))) },
		"empty items": func(int) *pb.Request { return push("") },
		"leases":      func(int) *pb.Request { return grant(0) },
		"runs":        func(i int) *pb.Request { return join(fmt.Sprint(i), int64(i+1)) },
	} {
		t.Run(name, func(t *testing.T) {
			machine, log := start(t)
			log.Quota = smallQuota
			for id := range int64(leases) {
				log.Must(grant(id + 1))
			}
			fill(t, log, write)
			used := machine.Status().GetUsedBytes()
			require.GreaterOrEqual(t, used, int64(smallQuota))
			require.Less(t, used, int64(smallQuota+10<<10))
			require.Equal(t, used, restore(t, save(t, machine)).Status().GetUsedBytes())
		})
	}
}

func TestAFullStoreRefusesOnlyGrowthAndResumesByItself(t *testing.T) {
	machine, log := start(t)
	log.Quota, log.HistoryLimit = smallQuota, 1<<30
	log.Must(grant(1), join("run", 1))
	log.Must(grant(2), push("item"), ops.Batch(ops.Put(key, []byte("12345"), 0)))
	log.Must(ops.Batch(ops.Put([]byte("large"), make([]byte, smallQuota), 2)))
	before := machine.Status()

	for _, growth := range []*pb.Request{
		ops.Batch(ops.Delete(key), ops.Put([]byte("other"), []byte("12345"), 0)), push("more"), grant(3), join("run", 2),
	} {
		require.Equal(t, pb.Code_CODE_NO_SPACE, log.Write(growth).GetError().GetCode())
	}
	require.Equal(t, before.GetUsedBytes(), machine.Status().GetUsedBytes())
	require.Equal(t, before.GetRevision(), machine.Status().GetRevision())
	require.Equal(t, "12345", string(current(t, machine).GetValue()))

	log.Must(ops.Batch(ops.Put(key, []byte("54321"), 0)))
	log.Must(ops.Batch(ops.Delete(key)))
	log.Must(ops.Batch(ops.Pop([]byte("queue"))))
	log.Must(join("run", 1))
	log.Advance(9000)
	log.Must(ops.Renew(1))

	// The large key goes with its lease, and stays in history.
	log.Advance(2000)
	require.Greater(t, machine.Status().GetHistoryBytes(), int64(smallQuota))
	log.Must(push("more"))
	require.Equal(t, 1, machine.Tally().LeasesExpired)
}

func TestAnImportStopsAtTheQuota(t *testing.T) {
	_, log := start(t)
	log.Quota = smallQuota
	id := log.Must(ops.BeginImport(9)).GetImportId()
	fill(t, log, func(i int) *pb.Request {
		kv := &pb.KeyValue{Key: fmt.Append(nil, i), Value: make([]byte, 1000), CreateRevision: 2, ModRevision: 2, Version: 1}
		return ops.StageImport(id, &pb.Import_Chunk{Kvs: []*pb.KeyValue{kv}})
	})
}

func TestLeasesAreLimitedInNumber(t *testing.T) {
	_, log := start(t)
	log.MaxLeases = 2
	log.Must(grant(1), grant(2))
	require.ErrorIs(t, log.Write(grant(3)).GetError(), &pb.Error{Code: pb.Code_CODE_TOO_MANY})
	log.Must(ops.Revoke(1), grant(3))
}

func TestAPrefixCannotMultiplyARequest(t *testing.T) {
	_, log := start(t)
	req := ops.Batch(slices.Repeat([]*pb.Op{ops.Put(key, nil, 0)}, 5000)...)
	req.Prefix = make([]byte, 60<<10)
	require.ErrorContains(t, log.Write(req).GetError(), "the prefix, repeated for each key")
}
