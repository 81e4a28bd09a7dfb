package client

import (
	"context"
	"iter"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (c *Client) schedule(ctx context.Context, req *pb.Request) (*pb.JobResult, error) {
	resp, err := c.Do(ctx, req)
	return resp.GetJobs(), err
}

// SubmitJob queues a job, once however often the call is retried on its way. A
// taken id is ErrConflict, and a job that could never start is ErrInvalid. For a
// job that will not wait (WHEN_SHORT_THROW_ERROR) it awaits the scheduler's
// verdict, and returns a refusal as ErrConflict, with the failed job.
func (c *Client) SubmitJob(ctx context.Context, spec *pb.JobSpec) (*pb.Job, error) {
	result, err := c.schedule(ctx, ops.SubmitJob(spec))
	if err != nil || spec.GetWhenShort() != pb.WhenShort_WHEN_SHORT_THROW_ERROR {
		return result.GetJob(), err
	}
	id := result.GetJob().GetSpec().GetId()
	job, err := c.AwaitJob(ctx, &pb.GetJob{Id: id, Until: pb.JobState_JOB_STATE_STARTING})
	switch {
	case err != nil:
		return result.GetJob(), err
	case job.GetStatus().GetAttempt() == 0:
		return job, pb.Errorf(pb.Code_CODE_CONFLICT, "job %s was not started: %s", id, job.GetStatus().GetReason())
	}
	return job, nil
}

// Job reads a job. An unknown one is ErrNotFound.
func (c *Client) Job(ctx context.Context, id string) (*pb.Job, error) {
	return c.AwaitJob(ctx, &pb.GetJob{Id: id})
}

// WaitJob returns a job once it has ended, well or not.
func (c *Client) WaitJob(ctx context.Context, id string) (*pb.Job, error) {
	return c.AwaitJob(ctx, &pb.GetJob{Id: id, Until: pb.JobState_JOB_STATE_SUCCEEDED})
}

// AwaitJob is WaitJob with conditions: it returns a job once that is past
// get.AfterVersion and has reached get.Until, or has ended.
func (c *Client) AwaitJob(ctx context.Context, get *pb.GetJob) (*pb.Job, error) {
	result, err := c.schedule(ctx, ops.GetJob(get))
	return result.GetJob(), err
}

// Jobs yields the jobs that match a filter, which may be nil, in the order of
// submission. It reads them page by page, and an error is the last thing it yields.
func (c *Client) Jobs(ctx context.Context, filter *pb.ListJobs) iter.Seq2[*pb.Job, error] {
	return func(yield func(*pb.Job, error) bool) {
		for after, more := filter.GetAfterSerial(), true; more; more = after != 0 {
			page := &pb.ListJobs{}
			proto.Merge(page, filter)
			page.AfterSerial = after
			result, err := c.schedule(ctx, ops.ListJobs(page))
			if err != nil {
				yield(nil, err)
				return
			}
			for _, job := range result.GetJobs().GetJobs() {
				if !yield(job, nil) {
					return
				}
			}
			after = result.GetJobs().GetNext()
		}
	}
}

// StopJob cancels a job: its processes get SIGTERM, and SIGKILL after its grace
// period. It does not wait for them.
func (c *Client) StopJob(ctx context.Context, id string) (*pb.Job, error) {
	result, err := c.schedule(ctx, ops.StopJob(&pb.StopJob{Id: id}))
	return result.GetJob(), err
}

// KillJob is StopJob with no grace period.
func (c *Client) KillJob(ctx context.Context, id string) (*pb.Job, error) {
	result, err := c.schedule(ctx, ops.StopJob(&pb.StopJob{Id: id, Kill: true}))
	return result.GetJob(), err
}

// ExplainJob gives every reason that a job waits.
func (c *Client) ExplainJob(ctx context.Context, id string) (*pb.JobExplanation, error) {
	result, err := c.schedule(ctx, ops.ExplainJob(id))
	return result.GetExplanation(), err
}
