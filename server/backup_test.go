package server

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/api/backup"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

func readBackup(id uint64, offset int64) *pb.Request {
	return &pb.Request{Body: &pb.Request_ReadBackup{ReadBackup: &pb.ReadBackup{Id: id, Offset: offset}}}
}

func TestABackupIsOfOneMomentWhileWritesGoOn(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	c.persist(c.leader(), put("a large one", bytes.Repeat([]byte("x"), 3*backupPieceBytes)))
	revision := c.persist(c.leader(), put("z", []byte("before"))).GetRevision()
	path, pieces := filepath.Join(t.TempDir(), "backup"), 0
	_, err := backup.Save(c.ctx, c.members[c.follower()].Do, path, func(_, _ int64) {
		pieces++
		c.persist(0, put("z", []byte("after")))
	})
	require.NoError(t, err)
	require.Equal(t, 4, pieces)
	machine, found, err := loadBackup(RestoreOptions{File: path})
	require.NoError(t, err)
	require.Equal(t, revision, found.State.GetRevision())
	response, _, _ := machine.Read(get("z"))
	require.Equal(t, "before", string(response.GetTxn().GetResults()[0].GetKvs()[0].GetValue()))
}

func TestBackupsAreBoundedAndReadInOrder(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	c.persist(0, put("k", make([]byte, backupPieceBytes)))
	var id uint64
	for range maxBackups {
		id = c.do(0, readBackup(0, 0)).GetBackup().GetId()
	}
	refusal := func(req *pb.Request) pb.Code {
		_, err := c.members[0].Do(c.ctx, req)
		return pb.AsError(err).GetCode()
	}
	require.Equal(t, pb.Code_CODE_BUSY, refusal(readBackup(0, 0)))
	for _, offset := range []int64{-1, 0, backupPieceBytes + 1} {
		require.Equal(t, pb.Code_CODE_NOT_FOUND, refusal(readBackup(id, offset)))
	}
	c.do(0, readBackup(id, backupPieceBytes))
	require.Eventually(t, func() bool { return refusal(readBackup(0, 0)) == pb.Code_CODE_UNSPECIFIED }, testTimeout,
		testPoll)
}

func TestOnlyTheSameRestoreGivesTheSameCluster(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	save := func() RestoreOptions {
		c.persist(0, add("counter"))
		path := filepath.Join(t.TempDir(), "backup")
		_, err := backup.Save(c.ctx, c.members[0].Do, path, func(_, _ int64) {})
		require.NoError(t, err)
		return RestoreOptions{File: path}
	}
	restore := func(options RestoreOptions, token string) uint64 {
		config := c.configs[0]
		config.DataDir, config.ClusterToken = t.TempDir(), token
		_, cluster, err := Restore(config, options)
		require.NoError(t, err)
		_, _, err = Restore(config, options)
		require.ErrorContains(t, err, "a restore never overwrites")
		return cluster
	}
	first, second := save(), save()
	original, _, _ := c.members[0].Identity()
	require.Equal(t, restore(first, ""), restore(first, ""))
	clusters := map[uint64]bool{
		original: true, restore(first, ""): true, restore(second, ""): true, restore(first, "other"): true,
		restore(RestoreOptions{File: first.File, RevisionBump: 5}, ""): true,
	}
	require.Len(t, clusters, 5)
}

func TestRecoveryReplaysTheLogBehindASnapshot(t *testing.T) {
	t.Parallel()
	for _, store := range []string{"wal", "bolt"} {
		t.Run(store, func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, 3, func(config *Config) { config.LogStore = store })
			c.persist(0, put("k", []byte("in the snapshot")))
			require.NoError(t, c.members[0].TakeSnapshot())
			c.persist(0, put("later", []byte("in the log")))
			_, err := OpenSurvivor(c.configs[0].DataDir)
			require.ErrorContains(t, err, "in use")
			for i := range 3 {
				c.stop(i)
			}
			// The second time is as after a first that was cut short at its very end.
			for range 2 {
				require.NoError(t,
					os.WriteFile(filepath.Join(c.configs[0].DataDir, "unfinished"), []byte("recover"), 0o600))
				survivor, err := OpenSurvivor(c.configs[0].DataDir)
				require.NoError(t, err)
				_, err = survivor.Recover()
				require.NoError(t, err)
			}
			c.start(0)
			c.persist(0, put("new", nil))
			require.Equal(t, "in the snapshot", c.value(0, "k"))
			require.Equal(t, "in the log", c.value(0, "later"))
		})
	}
}

func TestOnlyRootSavesBackupsAndSetsAlarms(t *testing.T) {
	t.Parallel()
	member := startLone(t, loneConfig(t.TempDir()))
	writeUser(member, "root")
	writeUser(member, "alice")
	member.must(auth.Command(&pb.AuthCommand{Action: pb.AuthCommand_ACTION_ENABLE}))
	token := func(user string) string { return member.must(auth.Login(user, formatPassword)).GetAuth().GetToken() }
	for credential, allowed := range map[string]bool{"": false, "forged": false, token("alice"): false,
		token("root"): true} {
		alarm := &pb.SetAlarm{Alarm: &pb.Alarm{Kind: pb.Alarm_KIND_CORRUPT}, Clear: true}
		disarm := &pb.Request{Body: &pb.Request_SetAlarm{SetAlarm: alarm}}
		for _, req := range []*pb.Request{readBackup(0, 0), disarm} {
			req.Credential = credential
			_, err := member.Do(t.Context(), req)
			require.Equal(t, allowed, err == nil, "%v: %v", req, err)
		}
	}
}
