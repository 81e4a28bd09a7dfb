package eggroll

import (
	"context"
	"io"
	"slices"
	"strings"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/api/request"
	"github.com/muster/muster/internal/jobs/transfer"
	"github.com/muster/muster/internal/security/auth"
	eggrollpb "github.com/muster/muster/proto/eggroll"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	ScriptOption = pb.EggrollScriptOption
	PythonOption = pb.EggrollPythonOption
	teamOption   = "muster.team"
)

// packingAtOnce limits temporary disk use: a small zip can unpack to the maximum size of a job's code.
const packingAtOnce = 4

var strategies = map[string]pb.WhenShort{
	"":            pb.WhenShort_WHEN_SHORT_WAITING,
	"waiting":     pb.WhenShort_WHEN_SHORT_WAITING,
	"throw_error": pb.WhenShort_WHEN_SHORT_THROW_ERROR,
	"ignore":      pb.WhenShort_WHEN_SHORT_IGNORE,
}

// submit returns once every rank has started. The job continues if the caller disconnects.
func (j *jobs) submit(ctx context.Context, req *eggrollpb.SubmitJobRequest) (*eggrollpb.SubmitJobResponse, error) {
	// Check permission before unpacking any archive.
	if err := auth.Check(ctx, j.backend, auth.AnyJobs); err != nil {
		return nil, err
	}
	if j.VetoJobs != nil {
		if err := j.VetoJobs(ctx); err != nil {
			return nil, err
		}
	}
	spec, err := specOf(req)
	if err != nil {
		return nil, err
	}
	job, err := j.enqueue(ctx, spec, req)
	if err != nil {
		return nil, err
	}
	id := job.GetSpec().GetId()
	if job, err = j.do(ctx, ops.GetJob(&pb.GetJob{Id: id, Until: pb.JobState_JOB_STATE_RUNNING})); err != nil {
		return nil, err
	}
	status := job.GetStatus()
	if status.GetState().Final() && !slices.ContainsFunc(ranksOf(job), func(r rank) bool { return r.GetPid() != 0 }) {
		return nil, pb.Errorf(pb.Code_CODE_CONFLICT, "job %s was not started: %s", id, status.GetReason())
	}
	return &eggrollpb.SubmitJobResponse{SessionId: id, Processors: processors(job)}, nil
}

func (j *jobs) enqueue(ctx context.Context, spec *pb.JobSpec, req *eggrollpb.SubmitJobRequest) (*pb.Job, error) {
	if j.packing.Acquire(ctx, 1) != nil {
		return nil, backend.Interrupted(ctx, nil, false)
	}
	defer j.packing.Release(1)
	return transfer.Submit(ctx, j.backend, spec,
		func(to io.Writer) error { return pack(to, req) },
		func(ctx context.Context, spec *pb.JobSpec) (*pb.Job, error) { return j.do(ctx, ops.SubmitJob(spec)) })
}

func specOf(req *eggrollpb.SubmitJobRequest) (*pb.JobSpec, error) {
	strategy := req.GetResourceOptions().GetResourceExhaustedStrategy()
	whenShort, known := strategies[strings.ToLower(strategy)]
	switch {
	case req.GetJobType() != "deepspeed":
		return nil, invalid("job_type is %.80q, and must be deepspeed", req.GetJobType())
	case req.GetWorldSize() == 0:
		return nil, invalid("the job asks for zero ranks: world_size must be at least 1")
	case req.GetOptions()[ScriptOption] == "":
		return nil, invalid("the job has no script: name it in the option %s", ScriptOption)
	case !known:
		return nil, invalid("resource_exhausted_strategy is %.80q, and must be waiting, throw_error or ignore",
			strategy)
	case strings.Contains(strings.Join(req.GetCommandArguments(), ""), "\x00"):
		return nil, invalid("a command argument has a NUL byte")
	}
	for name, value := range req.GetEnvironmentVariables() {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.Contains(value, "\x00") {
			return nil, invalid("the environment variable %.80q needs a name without '=', and no NUL byte", name)
		}
	}
	spec := &pb.JobSpec{
		Id: req.GetSessionId(), DisplayName: req.GetName(), Team: req.GetOptions()[teamOption],
		EnvironmentVariables: req.GetEnvironmentVariables(),
		Distribution: &pb.Distribution{
			Type: pb.Distribution_TYPE_EGGROLL, Arguments: req.GetCommandArguments(), Options: req.GetOptions(),
		},
		Resources:      &pb.JobResources{TotalGpus: req.GetWorldSize()},
		WhenShort:      whenShort,
		QueueTimeoutMs: 1000 * int64(req.GetResourceOptions().GetTimeoutSeconds()),
	}
	if err := request.Validate(ops.SubmitJob(spec)); err != nil {
		return nil, err
	}
	return spec, nil
}
