package ops

import pb "github.com/muster/muster/proto/muster/v1"

// JobCommand is the request that changes a job, a node or a team.
func JobCommand(cmd *pb.JobCommand) *pb.Request {
	return &pb.Request{Body: &pb.Request_JobCommand{JobCommand: cmd}}
}

// JobQuery is the request that reads jobs, nodes or teams.
func JobQuery(query *pb.JobQuery) *pb.Request {
	return &pb.Request{Body: &pb.Request_JobQuery{JobQuery: query}}
}

// SubmitJob is the request that queues a job.
func SubmitJob(spec *pb.JobSpec) *pb.Request {
	return JobCommand(&pb.JobCommand{Command: &pb.JobCommand_Submit{Submit: spec}})
}

// StopJob is the request that cancels a job.
func StopJob(stop *pb.StopJob) *pb.Request {
	return JobCommand(&pb.JobCommand{Command: &pb.JobCommand_Stop{Stop: stop}})
}

// DrainNode is the request that keeps new jobs off a node.
func DrainNode(drain *pb.DrainNode) *pb.Request {
	return JobCommand(&pb.JobCommand{Command: &pb.JobCommand_DrainNode{DrainNode: drain}})
}

// ResumeNode is the request that undoes DrainNode.
func ResumeNode(name string) *pb.Request {
	return JobCommand(&pb.JobCommand{Command: &pb.JobCommand_ResumeNode{ResumeNode: &pb.ResumeNode{Name: name}}})
}

// RemoveNode is the request that forgets a lost node.
func RemoveNode(name string) *pb.Request {
	return JobCommand(&pb.JobCommand{Command: &pb.JobCommand_RemoveNode{RemoveNode: &pb.RemoveNode{Name: name}}})
}

// SetTeamCap is the request that sets or removes a team's GPU cap.
func SetTeamCap(set *pb.SetTeamCap) *pb.Request {
	return JobCommand(&pb.JobCommand{Command: &pb.JobCommand_SetTeamCap{SetTeamCap: set}})
}

// RegisterNode is the request by which an agent offers its node.
func RegisterNode(spec *pb.NodeSpec, lease int64) *pb.Request {
	return JobCommand(&pb.JobCommand{
		Command: &pb.JobCommand_RegisterNode{RegisterNode: &pb.RegisterNode{Spec: spec, Lease: lease}},
	})
}

// ReportTask is the request by which an agent reports a task's status.
func ReportTask(report *pb.ReportTask) *pb.Request {
	return JobCommand(&pb.JobCommand{Command: &pb.JobCommand_ReportTask{ReportTask: report}})
}

// GetJob is the request that reads a job, or waits for it.
func GetJob(get *pb.GetJob) *pb.Request {
	return JobQuery(&pb.JobQuery{Query: &pb.JobQuery_GetJob{GetJob: get}})
}

// ListJobs is the request that reads a page of jobs.
func ListJobs(list *pb.ListJobs) *pb.Request {
	return JobQuery(&pb.JobQuery{Query: &pb.JobQuery_ListJobs{ListJobs: list}})
}

// ExplainJob is the request that asks why a job waits.
func ExplainJob(id string) *pb.Request {
	return JobQuery(&pb.JobQuery{Query: &pb.JobQuery_ExplainJob{ExplainJob: &pb.ExplainJob{Id: id}}})
}

// ListNodes is the request that reads every node.
func ListNodes() *pb.Request {
	return JobQuery(&pb.JobQuery{Query: &pb.JobQuery_ListNodes{ListNodes: &pb.ListNodes{}}})
}

// ListTeams is the request that reads the teams' caps and use.
func ListTeams() *pb.Request {
	return JobQuery(&pb.JobQuery{Query: &pb.JobQuery_ListTeams{ListTeams: &pb.ListTeams{}}})
}

// AwaitAssignments is the request by which an agent waits for something to do.
func AwaitAssignments(node string, lease int64, afterVersion uint64) *pb.Request {
	await := &pb.AwaitAssignments{Node: node, Lease: lease, AfterVersion: afterVersion}
	return JobQuery(&pb.JobQuery{Query: &pb.JobQuery_AwaitAssignments{AwaitAssignments: await}})
}

// GetAssignment is the request by which an agent asks about a job whose workspace it has.
func GetAssignment(node string, lease int64, serial uint64) *pb.Request {
	get := &pb.GetAssignment{Node: node, Lease: lease, Job: serial}
	return JobQuery(&pb.JobQuery{Query: &pb.JobQuery_GetAssignment{GetAssignment: get}})
}
