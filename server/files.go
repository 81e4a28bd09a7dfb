package server

import (
	"context"
	"errors"
	"io"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm"
	"github.com/muster/muster/internal/api/backend"
	"github.com/muster/muster/internal/api/ops"
	"github.com/muster/muster/internal/jobs/codepack"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/wake"
	pb "github.com/muster/muster/proto/muster/v1"
	"github.com/muster/muster/server/consensus"
	"github.com/muster/muster/server/jobfiles"
)

const (
	codeDir = "code"
	// agentRecheck is how long an agent may go on serving files after it has lost its permission.
	agentRecheck = time.Minute
)

var _ backend.Files = (*Server)(nil)

// fileService is the part of a Server that serves jobs' code and files. It checks each caller's permission.
type fileService struct {
	files   *jobfiles.Service
	store   backend.Backend
	machine *fsm.Machine
	health  *health
}

// run runs work that ends when clients should go elsewhere, and gives its error a code.
func (s *fileService) run(ctx context.Context, work func(context.Context) error) error {
	held, release := wake.Either(ctx, s.health.leaving)
	defer release()
	switch err := work(held); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return s.health.interrupted(ctx)
	case s.health.leaving.Err() != nil:
		return pb.Errorf(pb.Code_CODE_CLOSED, "member %s is shutting down", s.health.name())
	case pb.AsError(err) == nil:
		return pb.Errorf(pb.Code_CODE_UNSPECIFIED, "member %s: %v", s.health.name(), backend.Sendable(err))
	default:
		return err
	}
}

// PutCode stores an archive on a majority of the members.
func (s *fileService) PutCode(ctx context.Context, archive io.ReaderAt, size int64) (*pb.JobCode, error) {
	code, err := codepack.Name(io.NewSectionReader(archive, 0, size))
	if err != nil {
		return nil, backend.Sendable(err)
	}
	return code, s.StoreCode(ctx, code, func(to io.Writer) error {
		_, err := io.Copy(to, io.NewSectionReader(archive, 0, size))
		return err
	})
}

// StoreCode is PutCode for an archive that has yet to arrive. If this member has it, fill is not called.
func (s *fileService) StoreCode(ctx context.Context, code *pb.JobCode, fill func(io.Writer) error) error {
	return s.run(ctx, func(ctx context.Context) error {
		if err := auth.Check(ctx, s.store, auth.AnyJobs); err != nil {
			return err
		}
		if err := s.machine.CheckJobsAreSafe(); err != nil {
			return err
		}
		return s.files.Put(ctx, code, fill)
	})
}

// visibleJob reads a job as the caller.
func (s *fileService) visibleJob(ctx context.Context, id string) (*pb.Job, error) {
	resp, err := auth.Do(ctx, s.store, ops.GetJob(&pb.GetJob{Id: id}))
	return resp.GetJobs().GetJob(), err
}

// OpenCode returns the verified archive of a job that has not ended, to an agent or one who may see the job.
func (s *fileService) OpenCode(ctx context.Context, id string) (archive io.ReadSeekCloser, err error) {
	err = s.run(ctx, func(ctx context.Context) error {
		job, err := s.visibleJob(ctx, id)
		if backend.HasCode(err, pb.Code_CODE_PERMISSION_DENIED) && auth.Check(ctx, s.store, auth.Agent) == nil {
			job, err = s.machine.Job(id), nil
		}
		switch {
		case err != nil:
			return err
		case job.GetSpec().GetCode() == nil || job.GetStatus().GetState().Final():
			return pb.Errorf(pb.Code_CODE_NOT_FOUND, "job %q has no code, or has ended", id)
		}
		archive, err = s.files.Open(ctx, job.GetSpec().GetCode())
		return err
	})
	return archive, err
}

// GetCode writes what OpenCode returns.
func (s *fileService) GetCode(ctx context.Context, job string, to io.Writer) error {
	archive, err := s.OpenCode(ctx, job)
	if err != nil {
		return err
	}
	defer archive.Close()
	_, err = io.Copy(to, archive)
	return err
}

// QueryFiles lists or reads a job's files on one node, for one who may see the job.
func (s *fileService) QueryFiles(ctx context.Context, query *pb.FileQuery) (answer *pb.FileAnswer, err error) {
	err = s.run(ctx, func(ctx context.Context) error {
		const maxQueryBytes = 16 << 10
		if query.SizeVT() > maxQueryBytes {
			return pb.Errorf(pb.Code_CODE_TOO_LARGE, "a query about files may have at most %d bytes", maxQueryBytes)
		}
		job, err := s.visibleJob(ctx, query.GetJob())
		if backend.HasCode(err, pb.Code_CODE_PERMISSION_DENIED) && auth.Check(ctx, s.store, auth.Agent) == nil {
			if moving := s.machine.Job(query.GetJob()); isMoving(moving, query.GetNode()) {
				job, err = moving, nil
			}
		}
		switch {
		case err != nil:
			return err
		case query.GetSerial() != 0 && query.GetSerial() != job.GetSerial():
			return pb.Errorf(pb.Code_CODE_NOT_FOUND,
				"job %s has been forgotten, and its id is now another's", query.GetJob())
		case !ranOn(job, query.GetNode()):
			return pb.Errorf(pb.Code_CODE_NOT_FOUND, "job %s has not run on a node %q", query.GetJob(), query.GetNode())
		}
		pinned := proto.CloneOf(query)
		pinned.Serial = job.GetSerial()
		answer, err = s.files.Query(ctx, pinned)
		return err
	})
	return answer, err
}

// isMoving reports whether a job is starting, and needs files that a node has. Agents may then read them.
func isMoving(job *pb.Job, from string) bool {
	return job.GetStatus().GetState() == pb.JobState_JOB_STATE_STARTING && isSource(job, from)
}

func isSource(job *pb.Job, node string) bool {
	return node != "" &&
		slices.ContainsFunc(job.GetSources(), func(s *pb.WorkSource) bool { return s.GetNode() == node })
}

func ranOn(job *pb.Job, node string) bool {
	inAttempt := func(a *pb.JobAttempt) bool { return slices.Contains(a.GetNodes(), node) }
	return isSource(job, node) ||
		slices.ContainsFunc(job.GetTasks(), func(t *pb.Task) bool { return t.GetNode() == node }) ||
		slices.ContainsFunc(job.GetHistory(), inAttempt)
}

// AttachAgent relays the queries about a node's files to a stream, until that
// fails or ctx ends. The caller must then end the stream.
func (s *fileService) AttachAgent(ctx context.Context, node string, stream backend.AgentStream) error {
	return s.run(ctx, func(ctx context.Context) error {
		if err := auth.Check(ctx, s.store, auth.Agent); err != nil {
			return err
		}
		attached, detach := context.WithCancelCause(ctx)
		defer detach(nil)
		go func() {
			for wake.After(attached, agentRecheck) {
				if !s.machine.AuthEnabled() {
					continue
				}
				// Whatever the reason, the agent's next connection is checked again.
				if err := auth.Check(attached, s.store, auth.Agent); err != nil {
					detach(pb.Errorf(pb.Code_CODE_CLOSED, "connect again: %v", err))
				}
			}
		}()
		if err := s.files.Attach(attached, node, stream); !errors.Is(err, io.EOF) {
			return err
		}
		return nil
	})
}

// filesCluster is the cluster as package jobfiles sees it.
type filesCluster struct {
	*consensus.Node
	machine *fsm.Machine
}

func (c filesCluster) NeededCode() []*pb.JobCode        { return c.machine.JobCode() }
func (c filesCluster) CatchUp(ctx context.Context) bool { return c.Node.CatchUp(ctx, ctx) }

func (c filesCluster) Members() (self consensus.Member, peers []consensus.Member) {
	self, roster := c.Self(), c.Roster()
	self.Learner = !roster.Votes
	return self, roster.Peers
}
