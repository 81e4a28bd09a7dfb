package agent

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/client"
	pb "github.com/muster/muster/proto/muster/v1"
)

func TestAzuresFoldersAreMadeAndCollected(t *testing.T) {
	t.Parallel()
	l := startLab(t, 1)
	spec := script("azure", 1, 0, `set -e; echo 1 >outputs/a; echo 2 >logs/a; echo 3 >$MUSTER_LOGS_DIR/a`)
	spec.CheckpointStorage = &pb.CheckpointStorage{Type: "shared_fs", HostPath: t.TempDir()}
	job := l.wait(l.start(spec), pb.JobState_JOB_STATE_SUCCEEDED)
	l.awaitNote(job, pb.StorageSaved)
	stored, err := filepath.Glob(filepath.Join(l.storedCheckpoint(job), "../../../../code/*/a"))
	require.NoError(t, err)
	assert.Len(t, stored, 2)

	dir := t.TempDir()
	_, err = l.store.DownloadJob(l.ctx, "azure", dir, client.DownloadOptions{})
	require.NoError(t, err)
	for name, want := range map[string]string{"outputs/a": "1\n", "logs/node/a": "2\n", "logs/a": "3\n"} {
		got, err := os.ReadFile(filepath.Join(dir, "rank-0", name))
		require.NoError(t, err)
		assert.Equal(t, want, string(got), name)
	}
}

func TestAJobMayUseTheNamesOfAzuresFoldersForFiles(t *testing.T) {
	t.Parallel()
	l, code := startLab(t, 1), t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(code, "outputs"), nil, 0o644))
	spec := script("files", 1, 0, `test -f outputs && echo >${{outputs.report}}`)
	spec.Outputs = map[string]*pb.JobData{"report": {Type: "uri_file", Path: "logs"}}
	job, err := l.store.SubmitFolder(l.ctx, spec, code)
	require.NoError(t, err)
	l.wait(job, pb.JobState_JOB_STATE_SUCCEEDED)
}
