package server

import (
	"archive/zip"
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backup"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

// testdata has a folder for each format version, with a data directory for each
// log store, and a backup and the state hash of each. Once a version is released,
// its folder must never be written again: these tests stand for its users' data.
const currentFormat = "testdata/format2"

var logStores = []string{"wal", "bolt"}

// lone is a cluster of one, which needs no socket.
type lone struct {
	*Server
	t *testing.T
}

func loneConfig(dir string) Config {
	return Config{Name: "only", DataDir: dir, ClientURLs: []string{"http://127.0.0.1:2379"},
		InitialCluster: []Peer{{"only", []string{"http://127.0.0.1:2380"}}}}
}

func startLone(t *testing.T, config Config) lone {
	s, err := Start(t.Context(), config)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, s.Close()) })
	require.True(t, s.node.CatchUp(t.Context(), t.Context()))
	return lone{s, t}
}

func (l lone) must(req *pb.Request) *pb.Response {
	l.t.Helper()
	response, err := l.Do(auth.AsMember(l.t.Context()), req)
	require.NoError(l.t, err)
	return response
}

func unzip(t *testing.T, path string) (dir string) {
	archive, err := zip.OpenReader(path)
	require.NoError(t, err)
	defer archive.Close()
	dir = t.TempDir()
	require.NoError(t, os.CopyFS(dir, archive))
	return dir
}

// stateOf is what a stopped member's snapshot and log lead to.
func stateOf(t *testing.T, dir string) *fsm.Snapshot {
	survivor, err := OpenSurvivor(dir)
	require.NoError(t, err)
	defer survivor.Close()
	return survivor.machine.Snapshot()
}

func encodeBackup(t *testing.T, state *fsm.Snapshot) []byte {
	var file bytes.Buffer
	require.NoError(t, backup.Write(&file, state.Save))
	return file.Bytes()
}

func hashLine(state *fsm.Snapshot) string { return fmt.Sprintf("%016x\n", state.Hash()) }

func TestDataOfEveryFormatOpens(t *testing.T) {
	backups, err := filepath.Glob("testdata/format*/*.snap")
	require.NoError(t, err)
	require.NotEmpty(t, backups)
	for _, path := range backups {
		t.Run(path, func(t *testing.T) {
			stem := strings.TrimSuffix(path, ".snap")
			dir := unzip(t, stem+".zip")
			machine, _, err := loadBackup(RestoreOptions{File: path})
			require.NoError(t, err)
			hash, err := os.ReadFile(stem + ".hash")
			require.NoError(t, err)
			require.Equal(t, string(hash), hashLine(machine.Snapshot()),
				"members of that release would take this build for corrupt")
			require.Equal(t, string(hash), hashLine(stateOf(t, dir)),
				"the log no longer leads to the state that it did")
			require.Equal(t, filepath.Dir(path), fmt.Sprint("testdata/format", machine.Version()))
			saved, err := os.ReadFile(path)
			require.NoError(t, err)
			require.True(t, bytes.Equal(saved, encodeBackup(t, machine.Snapshot())),
				"loading and saving the backup changes it")

			member := startLone(t, loneConfig(dir))
			requireLastingContents(member)
			requirePassingContents(member)

			restored := loneConfig(t.TempDir())
			_, _, err = Restore(restored, RestoreOptions{File: path})
			require.NoError(t, err)
			requireLastingContents(startLone(t, restored))
		})
	}
}

// requireLastingContents checks what a restore keeps.
func requireLastingContents(l lone) {
	t, first := l.t, func(op *pb.Op) *pb.OpResult { return ops.First(l.must(ops.Batch(op))) }
	for _, half := range formatHalves {
		name := func(text string) []byte { return []byte(half + "/" + text) }
		for key, value := range map[string]string{"plain": "new", "appended": "one two", "counter": "7",
			"\x00\xff": "\xff\x00", "leased": "held"} {
			require.Equal(t, value, string(ops.Found(first(ops.Get(name(key)))).GetValue()), "%q", name(key))
		}
		require.Nil(t, ops.Found(first(ops.Get(name("deleted")))))
		require.Len(t, first(ops.LostBelow([]byte(half))).GetLost(), 1)
		require.Equal(t, "item", string(first(ops.Pop(name("queue"))).GetItem()))
		lease := ops.Found(first(ops.Get(name("leased")))).GetLease()
		require.EqualValues(t, formatTTLMillis, l.must(ops.Renew(lease)).GetLease().GetTtlMs())

		job := l.must(ops.GetJob(&pb.GetJob{Id: half})).GetJobs().GetJob()
		require.Equal(t, map[string]string{"A": "1", "B": "2"}, job.GetSpec().GetEnvironmentVariables())
		role := l.must(auth.Query(&pb.AuthQuery{Query: &pb.AuthQuery_Role{Role: half}})).GetAuth().GetRoles()[0]
		require.Equal(t, name(""), role.GetPermissions()[0].GetKey())
		read := ops.Batch(ops.Get(name("plain")))
		_, err := l.Do(t.Context(), read)
		require.Error(t, err, "authentication is on")
		read.Credential = l.must(auth.Login(half, formatPassword)).GetAuth().GetToken()
		_, err = l.Do(t.Context(), read)
		require.NoError(t, err)
	}
	require.Len(t, l.must(ops.ListNodes()).GetJobs().GetNodes(), len(formatHalves))
}

// requirePassingContents checks what a restore ends.
func requirePassingContents(l lone) {
	t := l.t
	require.Len(t, l.machine.Alarms(), len(formatHalves))
	for _, half := range formatHalves {
		plain := &pb.RangeOp{Key: []byte(half + "/plain")}
		plain.Revision = ops.Found(ops.First(l.must(ops.Batch(ops.Range(plain))))).GetCreateRevision()
		require.Equal(t, "old", string(ops.Found(ops.First(l.must(ops.Batch(ops.Range(plain))))).GetValue()))
		query := &pb.RendezvousQuery{Query: &pb.RendezvousQuery_GetRun{GetRun: &pb.GetRun{Id: half}}}
		run := l.must(ops.RendezvousQuery(query)).GetRendezvous().GetRun()
		require.Equal(t, pb.RunState_RUN_STATE_RUNNING, run.GetState())
		require.EqualValues(t, 2, l.must(ops.GetBarrier(half)).GetRendezvous().GetBarrier().GetSize())
		require.Len(t, l.must(ops.GetJob(&pb.GetJob{Id: half})).GetJobs().GetJob().GetTasks(), 1)
	}
}
