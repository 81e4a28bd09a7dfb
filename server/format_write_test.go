package server

import (
	"archive/zip"
	"bytes"
	"encoding/binary"
	"flag"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/crypto/bcrypt"

	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

var writeFormat = flag.Bool("write-format", false, "replace "+currentFormat+" with data that this build writes")

const (
	formatTTLMillis = 24 * 60 * 60 * 1000
	formatPassword  = "not a secret"
)

// formatHalves name two sets of the same contents: one in the snapshot, and one in the log behind it.
var formatHalves = []string{"snapshot", "log"}

// Without -write-format this still checks that the data would have every kind of record.
func TestWriteFormatData(t *testing.T) {
	target := t.TempDir()
	if *writeFormat {
		target = currentFormat
		require.NoError(t, os.MkdirAll(target, 0o750))
	}
	for _, store := range logStores {
		config := loneConfig(t.TempDir())
		config.LogStore = store
		member := startLone(t, config)
		writeFormatContents(member)
		require.NoError(t, member.Close())

		state := stateOf(t, config.DataDir)
		file := encodeBackup(t, state)
		requireEveryKindOfRecord(t, file)
		var zipped bytes.Buffer
		archive := zip.NewWriter(&zipped)
		require.NoError(t, archive.AddFS(os.DirFS(config.DataDir)))
		require.NoError(t, archive.Close())
		require.NoError(t, os.WriteFile(filepath.Join(target, store+".zip"), zipped.Bytes(), 0o600))
		require.NoError(t, os.WriteFile(filepath.Join(target, store+".snap"), file, 0o600))
		require.NoError(t, os.WriteFile(filepath.Join(target, store+".hash"), []byte(hashLine(state)), 0o600))
	}
}

func requireEveryKindOfRecord(t *testing.T, file []byte) {
	const headBytes, wordBytes = 12, 4
	kinds := (&logpb.Record{}).ProtoReflect().Descriptor().Oneofs().Get(0)
	found := map[string]bool{}
	for rest := file[headBytes:]; binary.BigEndian.Uint32(rest) > 0; {
		end, record := wordBytes+binary.BigEndian.Uint32(rest), &logpb.Record{}
		require.NoError(t, record.UnmarshalVT(rest[wordBytes:end]))
		found[string(record.ProtoReflect().WhichOneof(kinds).Name())] = true
		rest = rest[end+wordBytes:]
	}
	for i := range kinds.Fields().Len() {
		name := string(kinds.Fields().Get(i).Name())
		assert.True(t, found[name], "writeFormatContents makes no %s record", name)
	}
}

func writeFormatContents(l lone) {
	staged := l.must(ops.BeginImport(50)).GetImportId()
	l.must(ops.StageImport(staged, &pb.Import_Chunk{
		Kvs:    []*pb.KeyValue{{Key: []byte("staged"), CreateRevision: 5, ModRevision: 6, Version: 2, Lease: 7}},
		Leases: []*pb.Lease{{Id: 7, TtlMs: 9000, RemainingMs: 2000}},
	}))
	require.Eventually(l.t, func() bool { return len(l.machine.Status().GetMembers()) > 0 }, testTimeout, testPoll)
	for i, half := range formatHalves {
		writeKeys(l, half)
		writeRun(l, half)
		writeJob(l, half)
		writeUser(l, half)
		alarm := &pb.Alarm{Kind: pb.Alarm_KIND_CORRUPT, MemberId: uint64(i + 1)}
		l.must(&pb.Request{Body: &pb.Request_SetAlarm{SetAlarm: &pb.SetAlarm{Alarm: alarm}}})
		require.True(l.t, l.checker.commit(l.t.Context(),
			&logpb.StateCheck{Step: &logpb.StateCheck_Begin{Begin: true}}))
		if i == 0 {
			writeUser(l, "root")
			l.must(auth.Command(&pb.AuthCommand{Action: pb.AuthCommand_ACTION_ENABLE}))
			writeUnacknowledged(l)
			l.must(auth.Login(half, formatPassword))
			require.NoError(l.t, l.TakeSnapshot())
		}
	}
}

func (l lone) grant() int64 {
	return l.must(ops.Grant(&pb.LeaseGrant{TtlMs: formatTTLMillis})).GetLease().GetId()
}

func writeKeys(l lone, half string) {
	name, lapsing := func(text string) []byte { return []byte(half + "/" + text) }, l.grant()
	for _, op := range []*pb.Op{
		ops.Put(name("plain"), []byte("old"), 0), ops.Put(name("plain"), []byte("new"), 0),
		ops.Append(name("appended"), []byte("one")), ops.Append(name("appended"), []byte(" two")),
		ops.Add(name("counter"), 7, pb.AddOp_ENCODING_DECIMAL), ops.Put(name("\x00\xff"), []byte("\xff\x00"), 0),
		ops.Put(name("deleted"), nil, 0), ops.Delete(name("deleted")), ops.Push(name("queue"), []byte("item")),
		ops.Put(name("leased"), []byte("held"), l.grant()), ops.Put(name("lost"), []byte("gone"), lapsing),
	} {
		l.must(ops.Batch(op))
	}
	l.must(ops.Abandon(lapsing))
}

func writeRun(l lone, half string) {
	l.must(ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Join{Join: &pb.JoinRun{
		Id: half, Lease: l.grant(), KeepStore: true, Offer: &pb.NodeOffer{Host: "host", Ranks: 2},
		Settings: &pb.RunSettings{MinNodes: 1, MaxNodes: 1, JoinTimeoutMs: formatTTLMillis},
	}}}))
	l.must(ops.RendezvousCommand(&pb.RendezvousCommand{Command: &pb.RendezvousCommand_Arrive{Arrive: &pb.ArriveAtBarrier{
		Name: half, Size: 2, Ranks: []uint32{1}, Values: [][]byte{[]byte("value")},
	}}}))
}

func writeJob(l lone, half string) {
	labels := map[string]string{"half": half}
	lease := l.grant()
	l.must(ops.SetTeamCap(&pb.SetTeamCap{Team: half, Gpus: new(uint32(8))}))
	l.must(ops.RegisterNode(&pb.NodeSpec{Name: half, Address: "127.0.0.1", AgentId: half, Gpus: 2, Labels: labels},
		lease))
	l.must(ops.SubmitJob(&pb.JobSpec{
		Id: half, Team: half, Command: "true", EnvironmentVariables: map[string]string{"A": "1", "B": "2"},
		Secrets:   map[string]string{"KEY": formatPassword},
		Resources: &pb.JobResources{InstanceCount: 1, GpusPerInstance: 1, NodeLabels: labels},
	}))
	require.Eventually(l.t, func() bool { return len(l.machine.Job(half).GetTasks()) > 0 }, testTimeout, testPoll)
	l.must(ops.ReportTask(&pb.ReportTask{
		Node: half, Lease: lease, Job: l.machine.Job(half).GetSerial(), Attempt: 1,
		Status: &pb.TaskStatus{
			State: pb.TaskState_TASK_STATE_RUNNING, Work: &pb.TaskWork{Written: true, Folders: []string{half}},
		},
	}))
}

func writeUser(l lone, name string) {
	hash, err := bcrypt.GenerateFromPassword([]byte(formatPassword), bcrypt.MinCost)
	require.NoError(l.t, err)
	for _, command := range []*pb.AuthCommand{
		{Action: pb.AuthCommand_ACTION_ADD_USER, User: name, PasswordHash: hash},
		{Action: pb.AuthCommand_ACTION_ADD_ROLE, Role: name},
		{Action: pb.AuthCommand_ACTION_GRANT_ROLE, User: name, Role: name},
		{
			Action: pb.AuthCommand_ACTION_GRANT_PERMISSION, Role: name,
			Permission: &pb.Permission{Kind: pb.Permission_KIND_READ, Key: []byte(name + "/"), End: []byte(name + "0")},
		},
	} {
		l.must(auth.Command(command))
	}
}

// writeUnacknowledged leaves a session with a result that its client has yet to hear.
func writeUnacknowledged(l lone) {
	relay := func(call *pb.Call) *pb.Response {
		replies := make(chan *pb.Reply, 1)
		l.Relay(auth.AsMember(l.t.Context()), call, func(reply *pb.Reply) { replies <- reply })
		reply := <-replies
		require.Nil(l.t, reply.GetError())
		return reply.GetResponse()
	}
	relay(&pb.Call{Session: relay(&pb.Call{Kind: pb.Call_KIND_OPEN_SESSION}).GetSession(), Sequence: 1,
		Request: add("unheard")})
}
