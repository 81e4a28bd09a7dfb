package fsm_test

import (
	"bytes"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/fsm/internal/snapfile"
	"github.com/muster/muster/internal/api/ops"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// edited is the machine of a member whose Apply left each record so.
func edited(t *testing.T, machine *fsm.Machine, edit func(*logpb.Record)) *fsm.Machine {
	var saved bytes.Buffer
	require.NoError(t, snapfile.Write(&saved, machine.Version(), func(yield func(*logpb.Record) bool) {
		require.NoError(t, snapfile.Read(bytes.NewReader(save(t, machine)), fsm.MaxVersion, func(record *logpb.Record) error {
			edit(record)
			yield(record)
			return nil
		}))
	}))
	require.NotEqual(t, save(t, machine), saved.Bytes(), "the edit changed nothing")
	return restore(t, saved.Bytes())
}

func TestRewordedMessagesDoNotChangeTheStateHash(t *testing.T) {
	machine, log := start(t)
	log.Must(ops.Grant(&pb.LeaseGrant{Id: 1, TtlMs: ttl}), ops.RegisterNode(&pb.NodeSpec{Name: "n", Address: "n"}, 1))
	log.Must(ops.SubmitJob(&pb.JobSpec{Id: "j", Command: "true", QueueTimeoutMs: 1, Resources: &pb.JobResources{InstanceCount: 1}}))
	log.Advance(1)
	session, refused := log.Open(), ops.Batch(ops.Put(key, nil, 404))
	const errors = 70
	for sequence := range uint64(errors) {
		require.Equal(t, pb.Code_CODE_LEASE_NOT_FOUND, code(send(log, session, sequence+1, 0, refused)))
	}

	// Were these counted by their length, they would fill the session's budget.
	words := strings.Repeat("wordy ", 1<<20/6)
	reworded := edited(t, machine, func(record *logpb.Record) {
		if failure := record.GetResult().GetError(); failure != nil {
			failure.Message = words
		} else if status := record.GetJob().GetJob().GetJob().GetStatus(); status != nil {
			status.Reason = words
		}
	})
	require.Equal(t, machine.Snapshot().Hash(), reworded.Snapshot().Hash())
	require.EqualValues(t, 1, sum(send(log, session, errors+1, 0, increment)))
	next := log.Entries[len(log.Entries)-1]
	applied, err := reworded.Apply(next.Index, next.Term, next.Data)
	require.NoError(t, err)
	require.EqualValues(t, 1, sum(applied.Batches[0].Replies[0]))
	require.True(t, reworded.Job("j").GetStatus().GetReason() == words)
	require.Equal(t, machine.Snapshot().Hash(), reworded.Snapshot().Hash())

	miscoded := edited(t, machine, func(record *logpb.Record) {
		if failure := record.GetResult().GetError(); failure != nil {
			failure.Code = pb.Code_CODE_INVALID
		}
	})
	require.NotEqual(t, machine.Snapshot().Hash(), miscoded.Snapshot().Hash())
}
