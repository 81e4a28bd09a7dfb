package fsm

import (
	"github.com/muster/muster/fsm/internal/jobs"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// PlanTopic is woken by every change after which Plan could say something new.
const PlanTopic = jobs.PlanTopic

// Plan is what the scheduler would do with the present state, or nil for nothing.
// Apply goes on while it is made.
func (m *Machine) Plan() *logpb.Plan { return m.freezeJobs().Plan() }

// Job returns nil for an unknown id. The job must not be modified.
func (m *Machine) Job(id string) *pb.Job {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.state.jobs.Job(id)
}

// JobCode lists the code of every job that has not ended. It may name an archive more than once.
func (m *Machine) JobCode() (code []*pb.JobCode) {
	for _, job := range jobsWithCode(m.freezeJobs()) {
		code = append(code, job.GetCode())
	}
	return code
}

// JobsWithCode lists the jobs that have code and have not ended. The jobs must not be modified.
func (s *Snapshot) JobsWithCode() []*pb.JobSpec { return jobsWithCode(s.jobs) }

func jobsWithCode(view *jobs.View) (specs []*pb.JobSpec) {
	for job := range view.All {
		if job.GetSpec().GetCode() != nil && !job.GetStatus().GetState().Final() {
			specs = append(specs, job.GetSpec())
		}
	}
	return specs
}

// JobTally counts the jobs that are kept by their states, and describes the nodes.
func (m *Machine) JobTally() (map[pb.JobState]int, []*pb.NodeUse) {
	view, counts := m.freezeJobs(), map[pb.JobState]int{}
	for job := range view.All {
		counts[job.GetStatus().GetState()]++
	}
	return counts, view.Nodes()
}

// JobQueryParks reports whether a request is a job query that may have to wait.
func JobQueryParks(req *pb.Request) bool { return jobs.Parks(req.GetJobQuery()) }

func (m *Machine) freezeJobs() *jobs.View {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.state.jobs.Freeze()
}

func (s *state) applyJobCommand(cmd *pb.JobCommand) (*pb.JobResult, *pb.Error) {
	if cmd.GetSubmit() != nil || cmd.GetRegisterNode() != nil {
		if err := s.checkJobsAreSafe(); err != nil {
			return nil, err
		}
	}
	if cmd.GetSubmit() == nil {
		return s.jobs.Apply(s.caller.Name(), cmd)
	}
	if err := s.work.admit(refusedJobWork); err != nil {
		return nil, err
	}
	result, err := s.jobs.Apply(s.caller.Name(), cmd)
	if err != nil {
		s.work.spend(refusedJobWork)
	}
	return result, err
}

// CheckJobsAreSafe returns why the cluster takes no jobs or agents, or nil.
func (m *Machine) CheckJobsAreSafe() *pb.Error {
	m.mu.RLock()
	defer m.mu.RUnlock()
	return m.state.checkJobsAreSafe()
}

// checkJobsAreSafe looks at every member, whichever one was asked: agents trust
// the whole store, so one open member is a way to run code on all of them.
func (s *state) checkJobsAreSafe() *pb.Error {
	for _, member := range s.members {
		if member.GetGuardsJobs() && !s.access.Enabled() {
			return pb.Errorf(pb.Code_CODE_PERMISSION_DENIED,
				"this cluster takes no jobs or agents: other hosts can reach member %s and access control is off, "+
					"so anyone could run code on the nodes; turn it on with 'muster auth enable', "+
					"or start the members with --unsafe-open-jobs", member.GetName())
		}
	}
	return nil
}
