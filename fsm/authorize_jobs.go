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
	// An agent's lease is what keeps another user's agent from speaking for its node.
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
	case *pb.JobQuery_ListJobs: // see screenJobs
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

// permitsJob covers seeing and stopping a job, or learning that there is none.
func permitsJob(who access.Caller, job *pb.Job) *pb.Error {
	switch {
	case who.Nodes() == nil:
		return nil
	case job == nil:
		return who.AnyJobs()
	}
	return who.Jobs(job.GetSpec().GetTeam())
}

// withheld is no job's id, and no team's name.
const withheld = "-"

// screenJobs need not look into reasons, which name only jobs of the same team.
func (s *state) screenJobs(who access.Caller, result *pb.JobResult) *pb.Error {
	if result == nil || who.Nodes() == nil {
		return nil
	}
	if list := result.GetJobs(); list != nil {
		list.Jobs = slices.DeleteFunc(list.Jobs, func(job *pb.Job) bool { return !who.InTeam(job.GetSpec().GetTeam()) })
	}
	result.Teams = slices.DeleteFunc(result.Teams, func(team *pb.Team) bool { return !who.InTeam(team.GetName()) })
	for _, use := range result.GetNodes() {
		use.Jobs = slices.DeleteFunc(use.Jobs, func(id string) bool { return !who.InTeam(s.jobs.Job(id).GetSpec().GetTeam()) })
	}
	for _, obstacle := range result.GetExplanation().GetInTheWay() {
		if !who.InTeam(obstacle.GetTeam()) {
			obstacle.Id, obstacle.Team = withheld, withheld
		}
	}
	if job := result.GetJob(); job != nil { // its id may have changed hands meanwhile
		return permitsJob(who, job)
	}
	return nil
}
