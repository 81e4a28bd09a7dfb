package backup_test

import (
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backup"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/testkit/fsmtest"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

func backupOf(t *testing.T, valueBytes int, code ...backup.Archive) (file, snapshot []byte) {
	machine := fsm.New()
	fsmtest.New(t, machine).Must(ops.Batch(ops.Put([]byte("k"), bytes.Repeat([]byte("v"), valueBytes), 0)))
	var whole, bare bytes.Buffer
	require.NoError(t, backup.Write(&whole, machine.Snapshot().Save, code...))
	require.NoError(t, machine.Snapshot().Save(&bare))
	size, err := backup.SnapshotSize(machine.Snapshot().Save)
	require.NoError(t, err)
	require.EqualValues(t, whole.Len(), backup.Size(size, code...))
	require.Equal(t, 32, whole.Len()%512, "etcdctl requires this")
	return whole.Bytes(), bare.Bytes()
}

func reader(t *testing.T) func(content []byte, bare bool) error {
	path := filepath.Join(t.TempDir(), "file")
	return func(content []byte, bare bool) error {
		require.NoError(t, os.WriteFile(path, content, 0o600))
		_, err := backup.Read(path, bare, fsm.New().Restore)
		return err
	}
}

func TestEveryFlippedByteAndEveryCutIsReported(t *testing.T) {
	read := reader(t)
	file, snapshot := backupOf(t, 10)
	require.ErrorContains(t, read(snapshot, false), "--skip-hash-check")
	require.NoError(t, read(file, true))
	for bare, content := range map[bool][]byte{false: file, true: snapshot} {
		require.NoError(t, read(content, bare))
		for i := range content {
			flipped := bytes.Clone(content)
			flipped[i] ^= 0x10
			require.Error(t, read(flipped, bare), "byte %d flipped", i)
			require.Error(t, read(content[:i], bare), "cut at %d", i)
		}
	}
}

func archiveOf(content string) backup.Archive {
	return backup.Archive{
		Code: &pb.JobCode{Sha256: fmt.Sprintf("%x", sha256.Sum256([]byte(content))), Bytes: int64(len(content))},
		Open: func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(content)), nil },
	}
}

func TestCodeFollowsTheSnapshotAndIsVerified(t *testing.T) {
	// Every amount of padding is tried.
	for size := range 512 {
		var file bytes.Buffer
		archive := archiveOf(strings.Repeat("x", 1+size))
		require.NoError(t, backup.Write(&file, func(io.Writer) error { return nil }, archive))
		require.EqualValues(t, backup.Size(0, archive), file.Len())
		require.Equal(t, 32, file.Len()%512, "etcdctl requires this")
	}
	contents := []string{"one job's code", "another's"}
	file, snapshot := backupOf(t, 10, archiveOf(contents[0]), archiveOf(contents[1]))
	require.True(t, bytes.HasPrefix(file, snapshot), "a reader that knows nothing of code must find the snapshot")
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, file, 0o600))
	found, err := backup.Read(path, false, fsm.New().Restore)
	require.NoError(t, err)
	require.Len(t, found.Code, len(contents))
	for i, archive := range found.Code {
		var content strings.Builder
		require.NoError(t, archive.Copy(&content))
		require.Equal(t, contents[i], content.String())
	}

	read, codeEnd := reader(t), bytes.Index(file, []byte(contents[1]))+len(contents[1])
	for i := range file {
		flipped := bytes.Clone(file)
		flipped[i] ^= 0x10
		// Up to the padding, the damage is found even without the closing SHA-256.
		require.Error(t, read(flipped, i < codeEnd), "byte %d flipped", i)
	}

	damaged := archiveOf(contents[0])
	damaged.Open = archiveOf(strings.ToUpper(contents[0])).Open
	require.ErrorIs(t, backup.Write(io.Discard, fsm.New().Snapshot().Save, damaged), backup.ErrDamaged)
}

func TestOtherFilesAreNamed(t *testing.T) {
	read := reader(t)
	require.ErrorContains(t, read(nil, false), "it is empty")
	require.ErrorContains(t, read([]byte("hello\n"), false), "not a muster snapshot")
	require.ErrorContains(t, read([]byte("\x1f\x8b\x08"), false), "gunzip")
	_, err := backup.Read(t.TempDir(), false, func(io.Reader) error { return nil })
	require.ErrorContains(t, err, "not a file")
}

// members serves each file in turn, in pieces, and all but the last only to its middle.
func members(files ...[]byte) backup.Do {
	return func(_ context.Context, req *pb.Request) (*pb.Response, error) {
		file, offset := files[0], int(req.GetReadBackup().GetOffset())
		if len(files) > 1 && offset > len(file)/2 {
			files = files[1:]
			return nil, pb.Errorf(pb.Code_CODE_NOT_FOUND, "gone")
		}
		return &pb.Response{
			Backup: &pb.BackupPiece{Id: 1, Size: int64(len(file)), Data: file[offset:min(offset+100, len(file))]},
		}, nil
	}
}

func TestSaveReplacesAFileOnlyWithAWholeBackup(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "backup")
	large, _ := backupOf(t, 5000)
	small, _ := backupOf(t, 10)
	save := func(files ...[]byte) error {
		_, err := backup.Save(t.Context(), members(files...), path, func(_, _ int64) {})
		saved, _ := os.ReadFile(path)
		require.Equal(t, small, saved)
		names, _ := os.ReadDir(dir)
		require.Len(t, names, 1)
		return err
	}
	require.NoError(t, save(large, small), "it starts over on another member")
	require.ErrorContains(t, save(large, large, large, large, large, large), "gone")
	large[3000]++
	require.ErrorIs(t, save(large), backup.ErrDamaged)
}

func TestSaveOutlivesItsMember(t *testing.T) {
	t.Parallel()
	cluster := membertest.Start(t, 3)
	c := cluster.Client()
	require.NoError(t, c.Set(t.Context(), "large", make([]byte, 3<<20)))
	stopped := false
	file, err := backup.Save(t.Context(), c.Do, filepath.Join(t.TempDir(), "backup"), func(_, _ int64) {
		_, inUse, _ := c.Identity()
		for i := 0; !stopped; i++ {
			if _, member, _ := cluster.Server(i).Identity(); member == inUse {
				cluster.Stop(i)
				stopped = true
			}
		}
	})
	require.NoError(t, err)
	require.Greater(t, file.Size, int64(3<<20))
}
