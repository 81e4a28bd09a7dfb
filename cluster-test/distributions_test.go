package clustertest

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/muster/muster/internal/testkit/needs"
	pb "github.com/muster/muster/proto/muster/v1"
)

func pathWith(dir string) string { return "PATH=" + dir + ":" + os.Getenv("PATH") }

// runExample runs a job of examples/jobs, which must succeed at its first attempt.
func (f *fleet) runExample(name string) *pb.Job {
	f.t.Helper()
	job := f.awaitEnd(f.submitFile(filepath.Join(moduleRoot, "examples/jobs", name, "job.yml")), pb.JobState_JOB_STATE_SUCCEEDED)
	assert.EqualValues(f.t, 1, job.GetStatus().GetAttempt())
	return job
}

func TestPyTorchJob(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	f := startFleet(t, pathWith(filepath.Dir(needs.Torch(t))))
	job := f.runExample("pytorch")
	for rank := range 2 {
		assert.Contains(t, f.rankLog(job, rank, rank), fmt.Sprintf("rank %d of 2: y = 3.000x + 2.000", rank))
	}
	assert.FileExists(t, filepath.Join(f.workspace(job, 0).Output("model"), "line.pt"))
}

func TestTensorFlowJob(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	f := startFleetOnHosts(t, pathWith(needs.Frameworks(t, "tensorflow")))
	job := f.runExample("tensorflow")
	for worker := range 2 {
		assert.Contains(t, f.rankLog(job, worker, worker), fmt.Sprintf("worker %d of 2: the sum is %d", worker, 1000*1001*2001/6))
	}

	// TensorBoard, by its default command, shows those events at the address that is listed, and only to its own host.
	spec := f.scriptJob("board", 1, 0, `cp "$DIR"/* "$MUSTER_TENSORBOARD_DIR"; gate never`)
	require.NoError(t, os.CopyFS(f.dir, os.DirFS(f.workspace(job, 0).TensorBoard())))
	spec.Services = map[string]*pb.JobService{"board": {Type: "tensor_board"}}
	job = f.awaitRunning(f.submit(spec), 1)
	services, host := job.GetTasks()[0].GetStatus().GetServices(), f.Members[slices.Index(f.agents, f.agentOf(job, 0))/2].Host
	require.Len(t, services, 1)
	browser := http.Client{Transport: &http.Transport{
		DisableKeepAlives: true,
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			return host.Dial(ctx, address)
		},
	}}
	eventually(t, "TensorBoard shows the sum", func() bool {
		resp, err := browser.Get("http://" + services[0].GetAddress() + "/data/plugin/scalars/tags")
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		return strings.Contains(string(body), `"sum"`)
	})
	_, port, err := net.SplitHostPort(services[0].GetAddress())
	require.NoError(t, err)
	_, err = host.Dial(testContext(t), net.JoinHostPort(job.GetTasks()[0].GetAddress(), port))
	assert.ErrorContains(t, err, "refused")
}

func TestMPIJob(t *testing.T) {
	t.Parallel()
	needs.Integration(t)
	f := startFleetOnHosts(t, pathWith(needs.Frameworks(t, "mpi4py")))
	job := f.runExample("mpi")
	for rank := range 6 {
		assert.Contains(t, f.rankLog(job, rank/2, rank), fmt.Sprintf("rank %d of 6 on %s: pi is 3.14159265", rank, f.agentOf(job, rank/2).name))
	}

	// The system's Open MPI is of another major version. A rank has its own node's
	// GPUs and workspace, and its failure is the job's.
	needs.Program(t, "/usr/bin/mpirun")
	spec := f.scriptJob("fails", 3, 1, `echo "$MUSTER_NODE_NAME [$CUDA_VISIBLE_DEVICES] $PWD"; gate fail; [ $OMPI_COMM_WORLD_RANK != 2 ] || exit 7; gate never`)
	spec.Distribution = &pb.Distribution{Type: pb.Distribution_TYPE_MPI}
	spec.EnvironmentVariables["PATH"] = "/usr/bin:/bin"
	job = f.awaitRunning(f.submit(spec), 1)
	for rank := range 3 {
		assert.Equal(t, f.agentOf(job, rank).name+" [0] "+f.workspace(job, rank).Code(), f.awaitPrinted(job, rank, rank, `(.*)\n`))
	}
	f.open("fail")
	assert.EqualValues(t, 7, f.awaitEnd("fails", pb.JobState_JOB_STATE_FAILED).GetStatus().GetExitCode())

	// Ranks that are told to stop have longer than mpirun would give them, which is two seconds.
	for id, path := range map[string]string{"system": "/usr/bin:/bin", "conda": needs.Frameworks(t, "mpi4py") + ":/usr/bin:/bin"} {
		spec := f.scriptJob(id, 3, 1, `trap 'sleep 3; echo saved; exit 0' TERM; echo ready; gate never`)
		spec.Distribution, spec.EnvironmentVariables["PATH"] = &pb.Distribution{Type: pb.Distribution_TYPE_MPI}, path
		job = f.stopOnceReady(spec, 3)
		for rank := range 3 {
			assert.Contains(t, f.rankLog(job, rank, rank), "saved", "under the %s Open MPI", id)
		}
	}
}

// stopOnceReady stops a job once so many ranks have said "ready". Its grace period
// is too long to wait for, so it must end by itself.
func (f *fleet) stopOnceReady(spec *pb.JobSpec, ranks int) *pb.Job {
	f.t.Helper()
	spec.StopGraceMs = new(2 * testTimeout.Milliseconds())
	job := f.awaitRunning(f.submit(spec), 1)
	for rank := range ranks {
		f.awaitPrinted(job, rank, rank, `(ready)`)
	}
	_, err := f.store.StopJob(testContext(f.t), spec.GetId())
	require.NoError(f.t, err)
	return f.awaitEnd(spec.GetId(), pb.JobState_JOB_STATE_CANCELLED)
}

// This runs alone: Ray gives a node 30 s to start, which takes it several seconds of CPU.
func TestRayJob(t *testing.T) {
	needs.Integration(t)
	f := startFleetOnHosts(t, pathWith(needs.Frameworks(t, "ray")))
	const result = "9592 primes, counted on a1, a2, a3"
	job := f.runExample("ray")
	assert.Contains(t, f.rankLog(job, 0, 0), result)

	// The head answers only a caller that has the attempt's token.
	asks := f.scriptJob("asks", 1, 0, `ask() { "$@" ray health-check --address "$RAY_ADDRESS" >/dev/null 2>&1 && echo served || echo refused; }
echo $(ask) $(ask env RAY_AUTH_MODE=disabled RAY_AUTH_TOKEN=) $(ask env RAY_AUTH_TOKEN=wrong)`)
	asks.Distribution = &pb.Distribution{Type: pb.Distribution_TYPE_RAY}
	asks.Resources.CpusPerInstance = 1
	assert.Contains(t, f.rankLog(f.awaitEnd(f.submit(asks), pb.JobState_JOB_STATE_SUCCEEDED), 0, 0), "served refused refused")

	// A command that is told to stop still has every node to work with.
	spec := f.scriptJob("stopped", 3, 1, `trap 'python "$CODE/primes.py"; exit' TERM; echo ready; gate never`)
	spec.Distribution, spec.EnvironmentVariables["CODE"] = &pb.Distribution{Type: pb.Distribution_TYPE_RAY}, f.dir
	require.NoError(t, os.CopyFS(f.dir, os.DirFS(f.workspace(job, 0).Code())))
	spec.Resources.CpusPerInstance = 1
	assert.Contains(t, f.rankLog(f.stopOnceReady(spec, 1), 0, 0), result)
}
