package fsm_test

import (
	"encoding/binary"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/fsmtest"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

func startAt(t *testing.T, version uint32) (*fsm.Machine, *fsmtest.Log) {
	machine := fsm.New()
	return machine, fsmtest.NewAtVersion(t, machine, version)
}

// withUnknown gives a message a field that no version has.
func withUnknown[M proto.Message](message M) M {
	message.ProtoReflect().SetUnknown(protowire.AppendBytes(protowire.AppendTag(nil, 999, protowire.BytesType), nil))
	return message
}

// applyCommands applies the next entry, which a Log could not make.
func applyCommands(t *testing.T, machine *fsm.Machine, version uint32, commands ...*logpb.Command) (*fsm.Applied, error) {
	batch, err := (&logpb.Batch{Commands: commands}).MarshalVT()
	require.NoError(t, err)
	data, err := fsm.EncodeEntry(version, &logpb.Entry{Batches: [][]byte{batch}})
	require.NoError(t, err)
	return machine.Apply(machine.Position().Index+1, 1, data)
}

func firstWrite(log *fsmtest.Log, req *pb.Request) *logpb.Command {
	return &logpb.Command{Body: &logpb.Command_Call{Call: &pb.Call{Session: log.Session, Sequence: 1, Request: req}}}
}

func TestAnEntrysFormatRaisesTheVersionPermanently(t *testing.T) {
	machine, log := startAt(t, 1)
	format := func() uint32 { return binary.BigEndian.Uint32(save(t, machine)[len("MUSTSNAP"):]) }
	require.EqualValues(t, 1, format())
	require.EqualValues(t, 1, restore(t, save(t, machine)).Version())

	log.Version = 2
	require.True(t, log.Append(&logpb.Entry{}).VersionRaised)
	log.Version = 1 // a new leader's first entry, written before it had applied the log
	log.Append(&logpb.Entry{})
	machine.ResetAfterRestore(0)
	require.EqualValues(t, 2, machine.Version())
	require.EqualValues(t, 2, format())
	require.EqualValues(t, 2, restore(t, save(t, machine)).Version())

	_, err := applyCommands(t, machine, fsm.MaxVersion+1)
	require.ErrorContains(t, err, "upgrade muster")
}

func TestAPublishedVersionIsKeptButNotHashed(t *testing.T) {
	publish := func(version uint32) *fsm.Machine {
		machine, _ := startAt(t, 1)
		member := &pb.Member{Id: 1, Name: "a", MaxVersion: version}
		_, err := applyCommands(t, machine, 1, &logpb.Command{Body: &logpb.Command_Publish{Publish: member}})
		require.NoError(t, err)
		return restore(t, save(t, machine))
	}
	require.Equal(t, publish(0).Snapshot().Hash(), publish(2).Snapshot().Hash())
	require.EqualValues(t, 2, publish(2).Status().GetMembers()[0].GetMaxVersion())
}

func TestApplyStopsAtWhatItDoesNotKnow(t *testing.T) {
	put := ops.Put(key, nil, 0)
	for name, c := range map[string]struct {
		version uint32
		command *logpb.Command
		request *pb.Request
	}{
		"a command of format 1": {version: 1, command: withUnknown(&logpb.Command{})},
		"a command":             {version: 2, command: withUnknown(&logpb.Command{})},
		"a step of a state check": {version: 1, command: &logpb.Command{
			Body: &logpb.Command_StateCheck{StateCheck: withUnknown(&logpb.StateCheck{})},
		}},
		"a request":     {version: 2, request: withUnknown(&pb.Request{})},
		"an op":         {version: 2, request: ops.Batch(put, withUnknown(&pb.Op{}))},
		"a job command": {version: 2, request: &pb.Request{Body: &pb.Request_JobCommand{JobCommand: withUnknown(&pb.JobCommand{})}}},
		"a put's field": {version: 2, request: ops.Batch(&pb.Op{Op: &pb.Op_Put{Put: withUnknown(&pb.PutOp{Key: key})}})},
	} {
		t.Run(name, func(t *testing.T) {
			machine, log := startAt(t, c.version)
			before := save(t, machine)
			if c.request != nil {
				c.command = firstWrite(log, c.request)
				_, refusal := fsm.NeedOf(c.command.GetCall())
				assert.Equal(t, pb.Code_CODE_INVALID, refusal.GetCode(), "a member would have proposed it")
			}
			_, err := applyCommands(t, machine, c.version, firstWrite(log, ops.Batch(put)), c.command)
			require.ErrorContains(t, err, "upgrade muster")
			require.Equal(t, before, save(t, machine), "a part of the entry was applied")
		})
	}
}

func TestUnknownRequestsOfFormat1KeepTheirResults(t *testing.T) {
	for want, requests := range map[pb.Code][]*pb.Request{
		pb.Code_CODE_INVALID: {
			{}, withUnknown(&pb.Request{}), ops.Batch(withUnknown(&pb.Op{})), ops.Batch(ops.Add(key, 1, 3)),
		},
		pb.Code_CODE_UNSPECIFIED: {withUnknown(ops.Batch(ops.Put(key, nil, 0)))},
	} {
		for _, req := range requests {
			machine, log := startAt(t, 1)
			applied, err := applyCommands(t, machine, 1, firstWrite(log, req))
			require.NoError(t, err)
			assert.Equal(t, want, applied.Batches[0].Replies[0].GetError().GetCode(), "%v", req)
		}
	}
}
