package eggroll

import (
	"context"
	"errors"
	"hash/crc32"
	"strconv"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/security/auth"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
)

// killTimeout is how long a kill waits for the job to end. It is long enough to detect a lost node.
const killTimeout = time.Minute

// jobs is the job API. Eggroll's session id is the job's id.
type jobs struct {
	eggrollpb.UnimplementedDsDownloadServiceServer
	eggrollpb.UnimplementedExtendTransferServerServer
	Config
	backend backend.Files
	// These limit concurrent in-memory downloads, and concurrent submissions being unpacked and stored.
	inline, packing *semaphore.Weighted
}

func newJobs(b backend.Files, cfg Config) *jobs {
	return &jobs{
		Config: cfg, backend: b, inline: semaphore.NewWeighted(inlineAtOnce),
		packing: semaphore.NewWeighted(packingAtOnce),
	}
}

func (j *jobs) do(ctx context.Context, req *pb.Request) (*pb.Job, error) {
	resp, err := auth.Do(ctx, j.backend, req)
	return resp.GetJobs().GetJob(), err
}

func (j *jobs) get(ctx context.Context, id string) (*pb.Job, error) {
	return j.do(ctx, ops.GetJob(&pb.GetJob{Id: id}))
}

// query returns an empty status for an unknown job.
func (j *jobs) query(ctx context.Context, req *eggrollpb.JobId) (*eggrollpb.QueryJobResponse, error) {
	job, err := j.get(ctx, req.GetSessionId())
	if notFound(err) {
		err = nil
	}
	return &eggrollpb.QueryJobResponse{
		SessionId: req.GetSessionId(), Status: jobStatus(job), Processors: processors(job),
	}, err
}

func (j *jobs) queryStatus(ctx context.Context, req *eggrollpb.JobId) (*eggrollpb.QueryJobStatusResponse, error) {
	resp, err := j.query(ctx, req)
	return &eggrollpb.QueryJobStatusResponse{SessionId: req.GetSessionId(), Status: resp.GetStatus()}, err
}

func (j *jobs) kill(ctx context.Context, req *eggrollpb.JobId) (*eggrollpb.JobId, error) {
	_, err := j.end(ctx, req.GetSessionId())
	return req, err
}

func (j *jobs) killSession(ctx context.Context, req *eggrollpb.SessionMeta) (*eggrollpb.SessionMeta, error) {
	job, err := j.end(ctx, req.GetId())
	return &eggrollpb.SessionMeta{Id: req.GetId(), Status: jobStatus(job)}, err
}

// end kills a job, if it exists. It waits for the job to end, since the client's next query expects KILLED.
func (j *jobs) end(ctx context.Context, id string) (*pb.Job, error) {
	stopping, err := j.do(ctx, ops.StopJob(&pb.StopJob{Id: id, Kill: true}))
	if notFound(err) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, killTimeout)
	defer cancel()
	ended, err := j.do(ctx, ops.GetJob(&pb.GetJob{Id: id, Until: pb.JobState_JOB_STATE_CANCELLED}))
	if errors.Is(err, context.DeadlineExceeded) {
		return stopping, nil
	}
	return ended, err
}

// jobStatus returns only NEW or ACTIVE for a live job, because the client treats any other status as final.
func jobStatus(job *pb.Job) string {
	switch status := job.GetStatus(); status.GetState() {
	case pb.JobState_JOB_STATE_UNSPECIFIED:
		return ""
	case pb.JobState_JOB_STATE_QUEUED, pb.JobState_JOB_STATE_STARTING:
		return "NEW"
	case pb.JobState_JOB_STATE_RUNNING, pb.JobState_JOB_STATE_STOPPING:
		return "ACTIVE"
	case pb.JobState_JOB_STATE_SUCCEEDED:
		return "FINISHED"
	case pb.JobState_JOB_STATE_CANCELLED:
		if status.GetAttempt() > 0 {
			return "KILLED"
		}
	default:
	}
	return "ERROR"
}

// rank is a process that an agent has reported.
type rank struct {
	*pb.TaskProcess
	id    int64
	local int
	task  *pb.Task
}

func ranksOf(job *pb.Job) (ranks []rank) {
	const idsPerJob = 1_000_000
	for _, task := range job.GetTasks() {
		for local, process := range task.GetStatus().GetProcesses() {
			id := int64(job.GetSerial())*idsPerJob + int64(process.GetRank())
			ranks = append(ranks, rank{process, id, local, task})
		}
	}
	return ranks
}

// findRank returns a rank, or an error that says how many ranks the job has.
func findRank(job *pb.Job, ranks []rank, number int) (rank, error) {
	for _, r := range ranks {
		if int(r.GetRank()) == number {
			return r, nil
		}
	}
	return rank{}, pb.Errorf(pb.Code_CODE_NOT_FOUND, "job %s has no rank %d: it is %s, with %d ranks",
		job.GetSpec().GetId(), number, job.GetStatus().GetState().Word(), len(ranks))
}

// nodeID derives the number that Eggroll expects from a node's name.
func nodeID(name string) int64 { return int64(crc32.ChecksumIEEE([]byte(name))) }

func processors(job *pb.Job) (all []*eggrollpb.Processor) {
	for _, r := range ranksOf(job) {
		options := map[string]string{"globalRank": strconv.Itoa(int(r.GetRank())), "localRank": strconv.Itoa(r.local)}
		if gpus := r.task.GetGpus(); r.local < len(gpus) {
			options["cudaVisibleDevices"] = strconv.Itoa(int(gpus[r.local]))
		}
		all = append(all, &eggrollpb.Processor{
			Id: r.id, ServerNodeId: nodeID(r.task.GetNode()), Name: r.task.GetNode(), ProcessorType: "DeepSpeed",
			Status: r.status(job.GetStatus()), CommandEndpoint: &eggrollpb.Endpoint{Host: r.task.GetAddress()},
			Options: options, Pid: r.GetPid(),
		})
	}
	return all
}

func (r rank) status(job *pb.JobStatus) string {
	const bySignal = 128 // exit codes above this mean death by a signal, as in a shell
	state := r.task.GetStatus().GetState()
	exited := r.ExitCode != nil
	switch {
	case exited && r.GetExitCode() == 0, job.GetState() == pb.JobState_JOB_STATE_SUCCEEDED:
		return "FINISHED"
	case !exited && state < pb.TaskState_TASK_STATE_RUNNING:
		return "NEW"
	case !exited && state < pb.TaskState_TASK_STATE_EXITED:
		return "RUNNING"
	case job.GetState() == pb.JobState_JOB_STATE_CANCELLED,
		r.GetExitCode() > bySignal && r.GetExitCode() != job.GetExitCode():
		return "KILLED"
	}
	return "ERROR"
}
