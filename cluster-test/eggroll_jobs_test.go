package clustertest

import (
	"archive/zip"
	"bytes"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/muster/muster/internal/frontend/eggroll"
	"github.com/muster/muster/internal/testkit/eggrollclient"
	"github.com/muster/muster/internal/testkit/needs"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
)

// startEggrollFleet returns a fleet whose nodes have torch and no Eggroll, and a proxy's address.
func startEggrollFleet(t *testing.T) (*fleet, string) {
	f := startFleet(t, pathWith(filepath.Dir(needs.Torch(t))), "PYTHONPATH=")
	addr, _ := f.startProxy("--listen")
	return f, addr
}

func TestEggrollJobMakesASubgroupAfterTheLeadersDeath(t *testing.T) {
	t.Parallel()
	f, addr := startEggrollFleet(t)
	dial := func(addr string) *grpc.ClientConn {
		conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()), grpc.WithDisableRetry())
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return conn
	}
	script, err := os.ReadFile("testdata/eggroll_train.py")
	require.NoError(t, err)
	job := eggrollclient.Job{Conn: dial(addr), ID: "train"}
	_, err = job.Submit(testContext(t), &eggrollpb.SubmitJobRequest{
		JobType: "deepspeed", WorldSize: 3, CommandArguments: []string{filepath.Join(f.dir, "go")},
		Files: map[string][]byte{"train.py": script}, Options: map[string]string{eggroll.ScriptOption: "train.py"},
	})
	require.NoError(t, err)
	running := f.awaitRunning(job.ID, 1)
	require.Len(t, running.GetTasks(), 2)

	// Each node's ranks are given an Eggroll store, and it is the same one.
	for node, rank := range []int{0, 2} {
		port := f.awaitPrinted(running, node, rank, `joined \d gloo store (\d+)\n`)
		sum, err := eggrollclient.Store{Conn: dial("127.0.0.1:" + port), Prefix: job.ID}.Add(testContext(t), "nodes", 1)
		require.NoError(t, err)
		assert.EqualValues(t, node+1, sum)
	}

	f.leader().Kill()
	f.open("go")
	var lines []string
	require.NoError(t, job.Log(testContext(t), &eggrollpb.GetLogRequest{Rank: "2"}, func(line string) { lines = append(lines, line) }))
	assert.Equal(t, []string{"rank 2: total 6, part 4"}, lines)
	assert.EqualValues(t, 1, f.awaitEnd(job.ID, pb.JobState_JOB_STATE_SUCCEEDED).GetStatus().GetAttempt())

	inline, err := job.Download(testContext(t), eggrollpb.ContentType_MODELS)
	require.NoError(t, err)
	split, err := job.DownloadBySplit(testContext(t), eggrollpb.ContentType_MODELS)
	require.NoError(t, err)
	for rank, want := range []string{"rank 0: total 6, part 4", "rank 1: total 6, part 2", "rank 2: total 6, part 4"} {
		for _, zipped := range [][]byte{inline[rank], split[int32(rank)]} {
			archive, err := zip.NewReader(bytes.NewReader(zipped), int64(len(zipped)))
			require.NoError(t, err)
			summary, err := fs.ReadFile(archive, "summary")
			require.NoError(t, err)
			assert.Equal(t, want, string(summary))
		}
	}
}

func TestEggrollClientRunsJobs(t *testing.T) {
	t.Parallel()
	python := eggrollPython(t)
	f, addr := startEggrollFleet(t)
	assert.Contains(t, start(t, exec.Command(python, "testdata/eggroll_jobs.py", addr, f.dir)).succeed(), "all done\n")
}
