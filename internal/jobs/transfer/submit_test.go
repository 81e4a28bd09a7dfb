package transfer_test

import (
	"bytes"
	"crypto/rand"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/testkit/membertest"
	pb "github.com/muster/muster/proto/muster/v1"
)

func noise(size int) string {
	data := make([]byte, size)
	rand.Read(data)
	return string(data)
}

func TestCodeOutlivesTheMembersThatTookIt(t *testing.T) {
	t.Parallel()
	l := newLab(t)
	source, weights := t.TempDir(), noise(3*backend.ChunkBytes)
	l.append(filepath.Join(source, "weights"), weights)

	l.Stop(2)
	job, err := l.user.SubmitFolder(l.ctx, specOf("job"), source)
	require.NoError(t, err)
	code := job.GetSpec().GetCode()
	copyAt := func(member int) string { return filepath.Join(l.DataDir(member), "code", code.GetSha256()) }
	assert.FileExists(t, copyAt(0))
	assert.FileExists(t, copyAt(1))
	_, err = l.user.SubmitFolder(l.ctx, specOf("job"), source)
	assert.ErrorIs(t, err, client.ErrConflict)

	l.Restart(2)
	require.Eventually(t, func() bool {
		_, err := os.Stat(copyAt(2))
		return err == nil
	}, membertest.Timeout, membertest.Poll)
	l.Stop(0)
	require.NoError(t, os.Truncate(copyAt(1), 100))
	for _, from := range []backend.Files{l.Server(1), l.user} {
		dir := workspace.Dir(t.TempDir())
		require.NoError(t, dir.FetchCode(l.ctx, from, "job", code))
		got, err := os.ReadFile(filepath.Join(dir.Code(), "weights"))
		require.NoError(t, err)
		assert.True(t, weights == string(got))
	}
}

func TestAJobCannotNameCodeThatIsNotStored(t *testing.T) {
	t.Parallel()
	l := newLab(t)
	spec := specOf("job")
	spec.Code = &pb.JobCode{Sha256: strings.Repeat("a", 64), Bytes: 1}
	_, err := l.user.SubmitJob(l.ctx, spec)
	assert.Equal(t, pb.Code_CODE_NO_CODE, pb.AsError(err).GetCode(), err)
	assert.ErrorIs(t, l.user.GetCode(l.ctx, "job", io.Discard), client.ErrNotFound)

	for _, to := range []backend.Files{l.Server(0), l.user} {
		_, err = to.PutCode(l.ctx, bytes.NewReader([]byte("no archive")), 10)
		assert.ErrorIs(t, err, client.ErrInvalid)
	}
	l.run(specOf("job")) // the session has not stalled
}
