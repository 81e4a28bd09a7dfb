package fsm

import (
	"cmp"
	"slices"

	"github.com/muster/muster/fsm/internal/access"
	"github.com/muster/muster/fsm/internal/jobs"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (s *state) permitsJobCommand(who access.Caller, cmd *pb.JobCommand) *pb.Error {
	switch cmd := cmd.GetCommand().(type) {
	case *pb.JobCommand_Submit:
		return who.Jobs(cmp.Or(cmd.Submit.GetTeam(), jobs.DefaultTeam))
	case *pb.JobCommand_Stop:
		return permitsJob(who, s.jobs.Job(cmd.Stop.GetId()))
	case *pb.JobCommand_DrainNode, *pb.JobCommand_ResumeNode, *pb.JobCommand_RemoveNode, *pb.JobCommand_SetTeamCap:
		return who.Nodes()
	// The lease check stops another user's agent from acting for the node.
	case *pb.JobCommand_RegisterNode:
		return cmp.Or(who.Agent(), s.permitsLease(who, cmd.RegisterNode.GetLease()))
	case *pb.JobCommand_ReportTask:
		return cmp.Or(who.Agent(), s.permitsLease(who, cmd.ReportTask.GetLease()))
	}
	return who.Root()
}

func (s *state) permitsJobQuery(who access.Caller, q *pb.JobQuery) *pb.Error {
	switch q := q.GetQuery().(type) {
	case *pb.JobQuery_GetJob:
		return permitsJob(who, s.jobs.Job(q.GetJob.GetId()))
	case *pb.JobQuery_ExplainJob:
		return permitsJob(who, s.jobs.Job(q.ExplainJob.GetId()))
	case *pb.JobQuery_ListJobs: // see filterJobs
		return permitsJob(who, nil)
	case *pb.JobQuery_ListNodes, *pb.JobQuery_ListTeams:
		if who.Agent() == nil {
			return nil
		}
		return permitsJob(who, nil)
	case *pb.JobQuery_AwaitAssignments:
		return cmp.Or(who.Agent(), s.permitsLease(who, q.AwaitAssignments.GetLease()))
	case *pb.JobQuery_GetAssignment:
		return cmp.Or(who.Agent(), s.permitsLease(who, q.GetAssignment.GetLease()))
	}
	return who.Root()
}

// permitsJob covers reading and stopping a job. With a nil job, it covers learning that the job does not exist.
func permitsJob(who access.Caller, job *pb.Job) *pb.Error {
	switch {
	case who.Nodes() == nil:
		return nil
	case job == nil:
		return who.AnyJobs()
	}
	return who.Jobs(job.GetSpec().GetTeam())
}

// redacted replaces a job id or team name that the caller may not see. It is not valid as either.
const redacted = "-"

// filterJobs removes other teams' jobs from a result. Reasons need no filtering: they name only the same team's jobs.
func (s *state) filterJobs(who access.Caller, result *pb.JobResult) *pb.Error {
	if result == nil || who.Nodes() == nil {
		return nil
	}
	if list := result.GetJobs(); list != nil {
		list.Jobs = slices.DeleteFunc(list.Jobs, func(job *pb.Job) bool { return !who.InTeam(job.GetSpec().GetTeam()) })
	}
	result.Teams = slices.DeleteFunc(result.Teams, func(team *pb.Team) bool { return !who.InTeam(team.GetName()) })
	for _, use := range result.GetNodes() {
		use.Jobs = slices.DeleteFunc(use.Jobs, func(id string) bool {
			return !who.InTeam(s.jobs.Job(id).GetSpec().GetTeam())
		})
	}
	for _, obstacle := range result.GetExplanation().GetInTheWay() {
		if !who.InTeam(obstacle.GetTeam()) {
			obstacle.Id, obstacle.Team = redacted, redacted
		}
	}
	if job := result.GetJob(); job != nil { // another team may have reused the id since the request was checked
		return permitsJob(who, job)
	}
	return nil
}
