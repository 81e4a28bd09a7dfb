package jobs

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/jobs/storage"
	pb "github.com/muster/muster/proto/muster/v1"
)

func newJobShowCommand() *cobra.Command {
	cmd, flags := clikit.NewCommand("show ID", "Show a job: its state, nodes, GPUs, services and earlier attempts",
		"muster job show job-7", clikit.JobIDs)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		job, err := c.Job(ctx, args[0])
		if err != nil {
			return err
		}
		cluster, _, _ := c.Identity()
		facts := append(jobFacts(job), storageFacts(cluster, job)...)
		rows := clikit.WithTables(facts, taskRows(job), serviceRows(job), attemptRows(job))
		return clikit.PrintDetails(cmd, jobJSONOf(job), rows)
	})
	return cmd
}

func jobFacts(job *pb.Job) [][]string {
	spec, status := job.GetSpec(), job.GetStatus()
	state, asks := status.GetState().Word(), spec.GetResources()
	switch {
	case status.GetSaving():
		state += " (saving to storage), and then " + status.GetNext().Word()
	case status.GetState() == pb.JobState_JOB_STATE_STOPPING:
		state += ", and then " + status.GetNext().Word()
	case status.GetState() == pb.JobState_JOB_STATE_QUEUED:
		state += fmt.Sprintf(" (see 'muster job why %s')", spec.GetId())
	case status.GetShared():
		state += ", on shared GPUs"
	}
	size := fmt.Sprintf("%d (nodes) x %d (GPUs)", asks.GetInstanceCount(), asks.GetGpusPerInstance())
	if asks.GetTotalGpus() > 0 {
		size = fmt.Sprint(asks.GetTotalGpus(), " (GPUs) on any nodes")
	}
	var timeLimit string
	if spec.GetTimeoutMs() > 0 {
		timeLimit = clikit.Elapsed(spec.GetTimeoutMs())
	}
	return [][]string{
		{"Job:", spec.GetId()},
		{"Name:", spec.GetDisplayName()},
		{"Experiment:", spec.GetExperimentName()},
		{"Description:", strings.TrimSpace(spec.GetDescription())},
		{"Tags:", clikit.Pairs(spec.GetTags())},
		{"State:", state},
		{"Reason:", status.GetReason()},
		{"Command:", strings.TrimSpace(spec.GetCommand())},
		{"Size:", size},
		{"Node labels:", clikit.Pairs(asks.GetNodeLabels())},
		{
			"Queue:", fmt.Sprintf("team %s, tier %s, priority %s",
				spec.GetTeam(), spec.GetTier().Word(), spec.GetPriority().Word()),
		},
		{"Owner:", job.GetOwner()},
		{"Time limit:", timeLimit},
		{"Attempt:", fmt.Sprint(status.GetAttempt())},
		{"Restarts:", fmt.Sprint(status.GetRestarts())},
		{"Evictions:", fmt.Sprint(status.GetEvictions())},
		{"Submitted:", clikit.Date(status.GetSubmittedUnixMs())},
		{"Started:", clikit.Date(status.GetStartedUnixMs())},
		{"Ended:", clikit.Date(status.GetEndedUnixMs())},
	}
}

func storageFacts(cluster uint64, job *pb.Job) [][]string {
	block := job.GetSpec().GetCheckpointStorage()
	if block == nil {
		return nil
	}
	root := strings.TrimSuffix(storage.Config{Block: block}.String(), "/") + "/"
	layout := storage.Layout{Cluster: cluster, Job: job}
	return [][]string{{"Stored outputs:", root + layout.Outputs()}, {"Stored events:", root + layout.TensorBoard()}}
}

func taskRows(job *pb.Job) [][]string {
	rows := [][]string{{"NODE", "ADDRESS", "GPUS", "STATE", "NOTE"}}
	for _, task := range job.GetTasks() {
		status := task.GetStatus()
		state := status.GetState().Word()
		if status.GetState() == pb.TaskState_TASK_STATE_EXITED {
			state += fmt.Sprintf(" (%d)", status.GetExitCode())
		}
		gpus := strings.ReplaceAll(strings.Trim(fmt.Sprint(task.GetGpus()), "[]"), " ", ",")
		note := strings.Trim(status.GetFailure()+"; "+cmp.Or(status.GetRestoreNote(), status.GetStorageNote()), "; ")
		rows = append(rows, []string{
			task.GetNode(), cmp.Or(task.GetAddress(), "-"), cmp.Or(gpus, "-"), state, cmp.Or(note, "-"),
		})
	}
	return rows
}

func serviceRows(job *pb.Job) [][]string {
	rows := [][]string{{"SERVICE", "TYPE", "NODE", "ADDRESS"}}
	for _, task := range job.GetTasks() {
		for _, service := range task.GetStatus().GetServices() {
			address := cmp.Or(service.GetFailure(), service.GetAddress())
			if task.GetStatus().GetState() >= pb.TaskState_TASK_STATE_EXITED && service.GetFailure() == "" {
				address += " (ended)"
			}
			rows = append(rows, []string{service.GetName(), service.GetType(), task.GetNode(), address})
		}
	}
	return rows
}

func attemptRows(job *pb.Job) [][]string {
	rows := [][]string{{"ATTEMPT", "NODES", "ENDED", "REASON"}}
	for _, attempt := range job.GetHistory() {
		rows = append(rows, []string{
			fmt.Sprint(attempt.GetNumber()), clikit.Few(attempt.GetNodes()), clikit.Date(attempt.GetEndedUnixMs()),
			cmp.Or(attempt.GetReason(), "succeeded"),
		})
	}
	return rows
}

func newJobWhyCommand() *cobra.Command {
	cmd, flags := clikit.NewCommand("why ID", "Give every reason that a job waits, its GPU shortfall, and the jobs "+
		"in its way", "muster job why job-7", clikit.JobIDs)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		why, err := c.ExplainJob(ctx, args[0])
		if err != nil {
			return err
		}
		return clikit.PrintDetails(cmd, clikit.RawJSON{Message: why}, explanationRows(args[0], why))
	})
	return cmd
}

func explanationRows(id string, why *pb.JobExplanation) [][]string {
	head := fmt.Sprintf("Job %s: %s", id, why.GetState().Word())
	if why.GetPosition() > 0 {
		head += fmt.Sprint(", number ", why.GetPosition(), " in the queue")
	}
	rows := [][]string{{head}}
	for _, reason := range why.GetReasons() {
		rows = append(rows, []string{"- " + reason.GetMessage()})
	}
	if why.GetGpuShortfall() > 0 {
		rows = append(rows, []string{fmt.Sprint("GPU shortfall: ", why.GetGpuShortfall())})
	}
	if len(why.GetInTheWay()) > 0 {
		rows = append(rows, nil, []string{"IN ITS WAY", "STATE", "TEAM", "TIER", "GPUS"})
	}
	for _, other := range why.GetInTheWay() {
		rows = append(rows, []string{
			other.GetId(), other.GetState().Word(), other.GetTeam(), other.GetTier().Word(),
			fmt.Sprint(other.GetGpus()),
		})
	}
	if rest := int(why.GetInTheWayTotal()) - len(why.GetInTheWay()); rest > 0 {
		rows = append(rows, []string{fmt.Sprint("and ", rest, " more")})
	}
	return rows
}
