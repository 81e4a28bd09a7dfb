package native

import (
	"context"

	"google.golang.org/grpc"

	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/proto/muster/v1/musterrpc"
)

// RegisterScheduler serves SchedulerService from b.
func RegisterScheduler(registrar grpc.ServiceRegistrar, b backend.Backend) {
	musterrpc.RegisterSchedulerServiceServer(registrar, &schedulerService{store: &storeService{backend: b}})
}

type schedulerService struct {
	musterrpc.UnimplementedSchedulerServiceServer
	store *storeService
}

func (s *schedulerService) do(ctx context.Context, req *pb.Request) (*pb.JobResult, error) {
	resp, err := s.store.Do(ctx, req)
	return resp.GetJobs(), err
}

func (s *schedulerService) job(ctx context.Context, req *pb.Request) (*pb.Job, error) {
	result, err := s.do(ctx, req)
	return result.GetJob(), err
}

func (s *schedulerService) SubmitJob(ctx context.Context, spec *pb.JobSpec) (*pb.Job, error) {
	return s.job(ctx, ops.SubmitJob(spec))
}

func (s *schedulerService) GetJob(ctx context.Context, req *pb.GetJob) (*pb.Job, error) {
	return s.job(ctx, ops.GetJob(req))
}

func (s *schedulerService) StopJob(ctx context.Context, req *pb.StopJob) (*pb.Job, error) {
	return s.job(ctx, ops.StopJob(req))
}

func (s *schedulerService) ListJobs(ctx context.Context, req *pb.ListJobs) (*pb.JobList, error) {
	result, err := s.do(ctx, ops.ListJobs(req))
	return result.GetJobs(), err
}

func (s *schedulerService) ExplainJob(ctx context.Context, req *pb.ExplainJob) (*pb.JobExplanation, error) {
	result, err := s.do(ctx, ops.ExplainJob(req.GetId()))
	return result.GetExplanation(), err
}

func (s *schedulerService) ListNodes(ctx context.Context, _ *pb.ListNodes) (*pb.JobResult, error) {
	return s.do(ctx, ops.ListNodes())
}

func (s *schedulerService) DrainNode(ctx context.Context, req *pb.DrainNode) (*pb.JobResult, error) {
	return s.do(ctx, ops.DrainNode(req))
}

func (s *schedulerService) ResumeNode(ctx context.Context, req *pb.ResumeNode) (*pb.JobResult, error) {
	return s.do(ctx, ops.ResumeNode(req.GetName()))
}

func (s *schedulerService) RemoveNode(ctx context.Context, req *pb.RemoveNode) (*pb.JobResult, error) {
	return s.do(ctx, ops.RemoveNode(req.GetName()))
}

func (s *schedulerService) ListTeams(ctx context.Context, _ *pb.ListTeams) (*pb.JobResult, error) {
	return s.do(ctx, ops.ListTeams())
}

func (s *schedulerService) SetTeamCap(ctx context.Context, req *pb.SetTeamCap) (*pb.JobResult, error) {
	return s.do(ctx, ops.SetTeamCap(req))
}
