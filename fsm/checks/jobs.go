package checks

import (
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"

	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	// maxJobSpecBytes bounds an encoded JobSpec.
	maxJobSpecBytes = 256 << 10
	// MaxNodes bounds the nodes of a cluster, and so those of a job.
	MaxNodes = 4096
	// MaxNodeGPUs lets a set of a node's GPUs be one word.
	MaxNodeGPUs = 64
	// MaxProcessesOnNode bounds the ranks that a job has on one node.
	MaxProcessesOnNode = 1024
	// MaxRestarts bounds a job's max_restarts.
	MaxRestarts = 1000
	// maxTaskStatusBytes bounds an agent's report.
	maxTaskStatusBytes = 16 << 10

	maxNodeSpecBytes = 16 << 10
	maxNoteBytes     = 1 << 10
	maxLabels        = 64
	maxGraceMillis   = 10 * 60 * 1000
	maxTimeoutMillis = 10 * 365 * 24 * 60 * 60 * 1000
	maxMemoryBytes   = 1 << 50
	maxPort          = 65535
)

// name is for those that become parts of paths, keys and command lines.
func (v *validator) name(what, name string) {
	const maxBytes = 200
	if v.limit(what, len(name), maxBytes); !isWord(name, "_", "._-") {
		v.fail(pb.Code_CODE_INVALID,
			"%s %q must be letters, digits, '_', '-' and '.', and cannot begin with the last two", what, name)
	}
}

func (v *validator) within(what string, value, most int64) {
	if value < 0 || value > most {
		v.fail(pb.Code_CODE_INVALID, "%s is %d, and must be from 0 to %d", what, value, most)
	}
}

func (v *validator) jobCommand(cmd *pb.JobCommand) {
	switch cmd := cmd.GetCommand().(type) {
	case nil:
		v.fail(pb.Code_CODE_INVALID, "the job command is empty, or of a kind that this version does not know")
	case *pb.JobCommand_Submit:
		v.jobSpec(cmd.Submit)
	case *pb.JobCommand_DrainNode:
		v.limit("the reason", len(cmd.DrainNode.GetReason()), maxNoteBytes)
	case *pb.JobCommand_SetTeamCap:
		v.name("the team", cmd.SetTeamCap.GetTeam())
	case *pb.JobCommand_RegisterNode:
		v.nodeSpec(cmd.RegisterNode.GetSpec())
	case *pb.JobCommand_ReportTask:
		status := cmd.ReportTask.GetStatus()
		v.limit("the task's status", status.SizeVT(), maxTaskStatusBytes)
		v.within("the task's state", int64(status.GetState()), int64(pb.TaskState_TASK_STATE_EXITED))
	}
	// Text that is not UTF-8 could be neither saved nor sent back.
	if _, err := proto.Marshal(cmd); err != nil {
		v.fail(pb.Code_CODE_INVALID, "the job command has text that is not UTF-8")
	}
}

func (v *validator) jobSpec(spec *pb.JobSpec) {
	v.limit("the job's description", spec.SizeVT(), maxJobSpecBytes)
	if spec.GetId() != "" {
		v.name("the job's id", spec.GetId())
	}
	if spec.GetTeam() != "" {
		v.name("the team", spec.GetTeam())
	}
	if spec.GetCommand() == "" && spec.GetDistribution().GetType() != pb.Distribution_TYPE_EGGROLL {
		v.fail(pb.Code_CODE_INVALID, "the job has no command")
	}
	if code := spec.GetCode(); code != nil && !isSHA256(code.GetSha256()) {
		v.fail(pb.Code_CODE_INVALID, "the code's hash is not 64 lower-case hexadecimal digits")
	} else if code.GetUnstored() {
		v.fail(pb.Code_CODE_NO_CODE, "the job's code has not been stored in the last five minutes; call PutCode first")
	}
	known(v, "tier", spec.GetTier(), pb.Tier_TIER_SPOT)
	known(v, "priority", spec.GetPriority(), pb.Priority_PRIORITY_LOW)
	known(v, "strategy for a shortage", spec.GetWhenShort(), pb.WhenShort_WHEN_SHORT_IGNORE)
	v.within("the queue timeout in ms", spec.GetQueueTimeoutMs(), maxTimeoutMillis)
	v.within("the time limit in ms", spec.GetTimeoutMs(), maxTimeoutMillis)
	v.within("the grace period in ms", spec.GetStopGraceMs(), maxGraceMillis)
	v.within("max_restarts", int64(spec.GetMaxRestarts()), MaxRestarts)
	if storage := spec.GetCheckpointStorage(); storage != nil {
		v.storage(storage, spec.GetSecrets())
	}
	v.resources(spec.GetResources())
	v.distribution(spec.GetDistribution(), int64(max(spec.GetResources().GetInstanceCount(), 1)))
	for _, name := range slices.Sorted(maps.Keys(spec.GetServices())) {
		v.name("the service", name)
		v.within("the port of service "+name, int64(spec.GetServices()[name].GetPort()), maxPort)
	}
	for _, name := range slices.Sorted(maps.Keys(spec.GetOutputs())) {
		v.name("the output", name)
	}
}

func (v *validator) resources(r *pb.JobResources) {
	switch {
	case r.GetInstanceCount() == 0 && r.GetTotalGpus() == 0:
		v.fail(pb.Code_CODE_INVALID, "the job asks for zero nodes: instance_count must be at least 1")
	case r.GetTotalGpus() > 0 && (r.GetInstanceCount() > 0 || r.GetGpusPerInstance() > 0):
		v.fail(pb.Code_CODE_INVALID, "total_gpus cannot be given with instance_count or gpus_per_instance")
	}
	v.within("instance_count", int64(r.GetInstanceCount()), MaxNodes)
	v.within("gpus_per_instance", int64(r.GetGpusPerInstance()), MaxNodeGPUs)
	v.within("total_gpus", int64(r.GetTotalGpus()), MaxNodes*MaxNodeGPUs)
	v.within("the memory for each instance", r.GetMemoryBytesPerInstance(), maxMemoryBytes)
	v.within("the number of node labels", int64(len(r.GetNodeLabels())), maxLabels)
}

func (v *validator) distribution(d *pb.Distribution, nodes int64) {
	known(v, "distribution", d.GetType(), pb.Distribution_TYPE_EGGROLL)
	v.within("process_count_per_instance", int64(d.GetProcessCountPerInstance()), MaxProcessesOnNode)
	v.within("worker_count", int64(d.GetWorkerCount()), nodes*MaxProcessesOnNode)
	v.within("parameter_server_count", int64(d.GetParameterServerCount()), nodes*MaxProcessesOnNode)
	v.within("the distribution's port", int64(d.GetPort()), maxPort)
	v.within("dashboard_port", int64(d.GetDashboardPort()), maxPort)
}

func (v *validator) nodeSpec(spec *pb.NodeSpec) {
	const maxAddressBytes = 300
	v.limit("the node's description", spec.SizeVT(), maxNodeSpecBytes)
	v.name("the node's name", spec.GetName())
	v.limit("the node's address", len(spec.GetAddress()), maxAddressBytes)
	v.within("the node's number of GPUs", int64(spec.GetGpus()), MaxNodeGPUs)
	v.within("the node's memory", spec.GetMemoryBytes(), maxMemoryBytes)
	v.within("the node's number of labels", int64(len(spec.GetLabels())), maxLabels)
}
