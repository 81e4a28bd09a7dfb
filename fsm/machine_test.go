package fsm_test

import (
	"bytes"
	"math"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/testkit/fsmtest"
	pb "github.com/muster/muster/proto/muster/v1"
)

var key = []byte("k")

func start(t testing.TB) (*fsm.Machine, *fsmtest.Log) {
	machine := fsm.New()
	return machine, fsmtest.New(t, machine)
}

func current(t *testing.T, machine *fsm.Machine) *pb.KeyValue {
	response, _, err := machine.Read(ops.Batch(ops.Get(key)))
	require.Nil(t, err)
	return ops.Found(ops.First(response))
}

func save(t require.TestingT, machine *fsm.Machine) []byte {
	var saved bytes.Buffer
	require.NoError(t, machine.Snapshot().Save(&saved))
	return saved.Bytes()
}

func restore(t *testing.T, saved []byte) *fsm.Machine {
	machine := fsm.New()
	require.NoError(t, machine.Restore(bytes.NewReader(saved)))
	return machine
}

func TestAddEncodings(t *testing.T) {
	const decimal, leading, bigEndian = pb.AddOp_ENCODING_DECIMAL, pb.AddOp_ENCODING_LEADING_DECIMAL, pb.AddOp_ENCODING_BIG_ENDIAN
	const refused = "refused"
	for _, c := range []struct {
		encoding    pb.AddOp_Encoding
		from, after string
	}{
		{decimal, "-5", "-4"}, {decimal, "12abc", refused}, {decimal, "", refused}, {decimal, "9223372036854775807", refused},
		{leading, " +007.9", "8"}, {leading, "0x10", "1"}, {leading, "9223372036854775807", "-9223372036854775808"},
		{leading, "abc", refused}, {leading, "", refused}, {leading, "99999999999999999999", refused},
		{bigEndian, "\x00\x00\x00\x00\x00\x00\x00\xff", "\x00\x00\x00\x00\x00\x00\x01\x00"}, {bigEndian, "1", refused},
	} {
		machine, log := start(t)
		log.Must(ops.Batch(ops.Put(key, []byte(c.from), 0)))
		reply := log.Write(ops.Batch(ops.Add(key, 1, c.encoding)))
		if c.after == refused {
			require.Equal(t, pb.Code_CODE_NOT_A_NUMBER, reply.GetError().GetCode(), "%+v", c)
			c.after = c.from
		}
		require.Equal(t, c.after, string(current(t, machine).GetValue()), "%+v", c)
	}
	_, log := start(t)
	log.Must(ops.Batch(ops.Add(key, math.MinInt64, decimal)))
	require.ErrorContains(t, log.Write(ops.Batch(ops.Add(key, -1, decimal))).GetError(), "does not fit")
}

func TestRequestsOverALimitChangeNothing(t *testing.T) {
	machine, log := start(t)
	deep := ops.Put(key, nil, 0)
	for range request.MaxDepth {
		deep = ops.Nested(&pb.Txn{Success: []*pb.Op{deep}})
	}
	for want, op := range map[string]*pb.Op{
		"the key with its prefix is 65537 bytes": ops.Put(make([]byte, request.MaxKeyBytes+1), nil, 0),
		"the value is 8388609 bytes":             ops.Put(key, make([]byte, request.MaxValueBytes+1), 0),
		"the key is empty":                       ops.Put(nil, nil, 0),
		"nested more than":                       deep,
		"an operation is empty":                  {},
		"lease 9 does not exist":                 ops.Put(key, nil, 9),
	} {
		require.ErrorContains(t, log.Write(ops.Batch(ops.Put(key, nil, 0), ops.Push(key, nil), op)).GetError(), want)
	}
	status := machine.Status()
	require.Equal(t, []int64{1, 0, 0}, []int64{status.GetRevision(), status.GetKeys(), status.GetDataBytes()})
}

func TestHistoryKeepsToItsLimit(t *testing.T) {
	machine, log := start(t)
	log.HistoryLimit = 64 << 10
	value := make([]byte, 1000)
	for range 1000 {
		log.Must(ops.Batch(ops.Put(key, value, 0)))
		require.Less(t, machine.Status().GetHistoryBytes(), log.HistoryLimit+2*int64(len(value)))
	}
	oldest := machine.Status().GetCompactedRevision()
	require.Less(t, oldest, int64(1000-30), "it keeps most of what the limit allows")
	_, _, err := machine.Read(ops.Batch(ops.Range(&pb.RangeOp{Key: key, Revision: oldest})))
	require.Nil(t, err)
	_, _, err = machine.Read(ops.Batch(ops.Range(&pb.RangeOp{Key: key, Revision: oldest - 1})))
	require.Equal(t, oldest, err.GetOldestRevision())
}

func TestAppendsCostLinearSpace(t *testing.T) {
	const appends, size = 4000, 1000 // every version in full would be 8 GB
	machine, log := start(t)
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	touch := &pb.Op{Op: &pb.Op_Put{Put: &pb.PutOp{Key: key, KeepValue: true}}}
	for range appends {
		log.Must(ops.Batch(ops.Append(key, make([]byte, size)), touch))
	}
	saved := save(t, machine)
	restored := restore(t, saved)
	runtime.ReadMemStats(&after)
	require.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(50*appends*size))
	require.Less(t, len(saved), 2*appends*size)

	response, _, err := restored.Read(ops.Batch(ops.Range(&pb.RangeOp{Key: key, Revision: 11})))
	require.Nil(t, err)
	require.Len(t, ops.Found(ops.First(response)).GetValue(), 10*size)
}

func TestRestoreNeverMovesBackwards(t *testing.T) {
	machine, log := start(t)
	log.Must(ops.Batch(ops.Put(key, []byte("old"), 0)))
	saved := save(t, machine)
	log.Must(ops.Batch(ops.Put(key, []byte("new"), 0)))
	require.NoError(t, machine.Restore(bytes.NewReader(saved)))
	require.Equal(t, "new", string(current(t, machine).GetValue()))
}

func TestDamagedSnapshotsAreRefused(t *testing.T) {
	machine, log := start(t)
	log.Must(ops.Grant(&pb.LeaseGrant{Id: 1, TtlMs: 1000}), ops.Batch(ops.Put(key, []byte("v"), 1), ops.Append(key, key), ops.Push(key, key)))
	saved := save(t, machine)
	for i := range saved {
		flipped := slices.Clone(saved)
		flipped[i] ^= 0x40
		for _, damaged := range [][]byte{flipped, saved[:i]} {
			target := fsm.New()
			require.Error(t, target.Restore(bytes.NewReader(damaged)), "byte %d", i)
			require.Zero(t, target.Position().Index)
		}
	}
	saved[len("MUSTSNAP")+3] = 9
	require.ErrorContains(t, fsm.New().Restore(bytes.NewReader(saved)), "has format 9")
}

func TestUnreadableEntriesAreRefused(t *testing.T) {
	machine := fsm.New()
	for want, data := range map[string][]byte{"is empty": nil, "has format 9": {9}, "cannot be read": {1, 0x12, 0x7f}} {
		_, err := machine.Apply(1, 1, data)
		require.ErrorContains(t, err, want)
	}
	require.Zero(t, machine.Position().Index)
}
