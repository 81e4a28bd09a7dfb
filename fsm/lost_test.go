package fsm

import (
	"bytes"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/ops"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

const lostEpochMillis = 1_800_000_000_000

// lostRig applies one call an entry, with a wall clock that follows cluster time.
type lostRig struct {
	*Machine
	t        *testing.T
	session  *pb.Token
	sequence uint64
}

func newLostRig(t *testing.T) *lostRig {
	r := &lostRig{Machine: New(), t: t}
	r.session = r.apply(0, &pb.Call{Kind: pb.Call_KIND_OPEN_SESSION}).GetResponse().GetSession()
	return r
}

func (r *lostRig) apply(elapsedMillis int64, call *pb.Call) *pb.Reply {
	batch, err := (&logpb.Batch{Commands: []*logpb.Command{{Body: &logpb.Command_Call{Call: call}}}}).MarshalVT()
	require.NoError(r.t, err)
	now := r.Position().TimeMillis + elapsedMillis
	data, err := EncodeEntry(MaxVersion, &logpb.Entry{
		Incarnation: 1, Batches: [][]byte{batch}, Stamp: &logpb.Stamp{Term: 1, TimeMs: now, UnixMs: lostEpochMillis + now},
	})
	require.NoError(r.t, err)
	applied, err := r.Apply(r.Position().Index+1, 1, data)
	require.NoError(r.t, err)
	return applied.Batches[0].Replies[0]
}

func (r *lostRig) try(req *pb.Request) *pb.Error {
	r.sequence++
	return r.apply(0, &pb.Call{Session: r.session, Sequence: r.sequence, Acknowledged: r.sequence - 1, Request: req}).GetError()
}

func (r *lostRig) write(req *pb.Request) { require.Nil(r.t, r.try(req)) }

// hold writes keys under a new lease of one second.
func (r *lostRig) hold(lease int64, value []byte, keys ...string) {
	r.write(ops.Grant(&pb.LeaseGrant{Id: lease, TtlMs: 1000}))
	var puts []*pb.Op
	for _, key := range keys {
		puts = append(puts, ops.Put([]byte(key), value, lease))
	}
	r.write(ops.Batch(puts...))
}

func (r *lostRig) lose(value []byte, keys ...string) {
	r.hold(1, value, keys...)
	r.apply(1000, &pb.Call{Session: r.session})
}

func (r *lostRig) lost(prefix string) []*pb.LostKey {
	req := ops.Batch(ops.LostBelow(nil))
	req.Prefix = []byte(prefix)
	resp, _, err := r.Read(req)
	require.Nil(r.t, err)
	return ops.First(resp).GetLost()
}

func (r *lostRig) lostNames(prefix string) (names []string) {
	for _, lost := range r.lost(prefix) {
		names = append(names, string(lost.GetKv().GetKey()))
	}
	return names
}

// restored returns a twin that began from a snapshot.
func (r *lostRig) restored() *lostRig {
	var saved bytes.Buffer
	require.NoError(r.t, r.Snapshot().Save(&saved))
	twin := *r
	twin.Machine = New()
	require.NoError(r.t, twin.Restore(&saved))
	return &twin
}

func TestLostKeysOutliveHistoryAndSnapshots(t *testing.T) {
	r := newLostRig(t)
	r.lose([]byte("RUNNING"), "t1/w", "t10/w")
	r.hold(2, nil, "t1/left")
	r.write(ops.Revoke(2))
	r.hold(3, nil, "t1/crashed")
	r.write(ops.Abandon(3))
	assert.Equal(t, []string{"crashed", "w"}, r.restored().lostNames("t1"), "with their creation still in history")
	r.write(&pb.Request{Body: &pb.Request_Compact{Compact: &pb.Compact{Revision: r.Status().GetRevision()}}})

	for _, replica := range []*lostRig{r, r.restored()} {
		require.Equal(t, []string{"crashed", "w"}, replica.lostNames("t1"))
		lost := replica.lost("t1")[1]
		assert.Equal(t, "RUNNING", string(lost.GetKv().GetValue()))
		assert.EqualValues(t, 3, lost.GetRevision())
		assert.EqualValues(t, lostEpochMillis+1000, lost.GetUnixMs())
	}
}

func TestLostKeyIsForgottenByACommittedWriteOrDelete(t *testing.T) {
	r := newLostRig(t)
	r.lose(nil, "back", "one", "t1/a", "t1/b", "t10/a")
	frozen := r.Snapshot()
	var before, after bytes.Buffer
	require.NoError(t, frozen.Save(&before))
	steps := []*pb.Op{ops.Put([]byte("back"), nil, 0), ops.Delete([]byte("one")), ops.DeleteBelow([]byte("t1"))}

	require.NotNil(t, r.try(ops.Batch(append(steps, ops.Put([]byte("x"), nil, 404))...)))
	r.write(ops.Batch(ops.Put([]byte("unrelated"), nil, 0)))
	assert.Len(t, r.lost(""), 5, "a transaction that failed changes nothing")

	r.write(ops.Batch(steps...))
	assert.Equal(t, []string{"t10/a"}, r.lostNames(""))
	require.NoError(t, frozen.Save(&after))
	assert.Equal(t, before.Bytes(), after.Bytes())
}

func TestARestoredReplicaEvictsTheSameLostKeys(t *testing.T) {
	r := newLostRig(t)
	r.lose(make([]byte, 5000), "z/oldest")
	assert.Len(t, r.lost("z")[0].GetKv().GetValue(), 1024)
	r.lose(nil, "a/older")
	var flood []string
	for i := range 300 {
		flood = append(flood, fmt.Sprintf("m/%060000d", i))
	}
	var hashes []uint64
	for _, replica := range []*lostRig{r.restored(), r} {
		replica.lose(nil, flood...)
		replica.lose(nil, "b/newest")
		names := replica.lostNames("")
		assert.Len(t, names, 279, "16 MiB of them")
		assert.Equal(t, "b/newest", names[0])
		assert.Empty(t, replica.lost("z"))
		hashes = append(hashes, replica.Snapshot().Hash())
	}
	assert.Equal(t, hashes[0], hashes[1])
}
