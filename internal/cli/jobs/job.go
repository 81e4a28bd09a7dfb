// Package jobs has the commands of the job queue: job, agent, node and team.
package jobs

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
	pb "github.com/muster/muster/proto/muster/v1"
)

func NewJobCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:   "job",
		Short: "Queue jobs for the agents' nodes, and follow them",
		Example: `  muster job submit train.yml
  muster job list
  muster job why job-7`,
	},
		newJobSubmitCommand(),
		newJobListCommand(),
		newJobShowCommand(),
		newJobWhyCommand(),
		newJobLogsCommand(),
		newJobWaitCommand(),
		newJobStopCommand(),
		newJobKillCommand(),
		newJobDownloadCommand(),
	)
}

// jobJSON puts what scripts ask for most before the whole job.
type jobJSON struct {
	ID       string         `json:"id"`
	State    string         `json:"state"`
	Reason   string         `json:"reason"`
	Attempt  uint32         `json:"attempt"`
	Restarts uint32         `json:"restarts"`
	ExitCode int32          `json:"exit_code"`
	Job      clikit.RawJSON `json:"job"`
}

func jobJSONOf(job *pb.Job) jobJSON {
	s := job.GetStatus()
	return jobJSON{
		job.GetSpec().GetId(), s.GetState().Word(), s.GetReason(), s.GetAttempt(), s.GetRestarts(), s.GetExitCode(),
		clikit.RawJSON{Message: job},
	}
}

func newJobListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "list",
		Short: "List jobs, oldest first",
		Example: `  muster job list
  muster job list --state queued,running --team vision`,
	}
	flags := clikit.AddClientFlags(cmd, clikit.DefaultTimeout)
	filter := &pb.ListJobs{}
	states := cmd.Flags().StringSlice("state", nil, "only jobs in these `states`: "+strings.Join(jobStateWords(), ", "))
	cmd.Flags().StringVar(&filter.Team, "team", "", "only the jobs of this `team`")
	cmd.Flags().StringVar(&filter.ExperimentName, "experiment", "",
		"only the jobs whose experiment_name is this `name`")
	cmdtree.CompleteFlag(cmd, "state", cmdtree.List(cmdtree.Words(jobStateWords()...)))
	cmdtree.CompleteFlag(cmd, "team", flags.Complete(clikit.TeamNames))
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) error {
		for _, word := range *states {
			at := slices.Index(jobStateWords(), strings.ToLower(word))
			if at < 0 {
				return cmdtree.Usagef(cmd,
					"there is no state %q; choose from %s", word, strings.Join(jobStateWords(), ", "))
			}
			filter.States = append(filter.States, pb.JobState_JOB_STATE_QUEUED+pb.JobState(at))
		}
		rows := [][]string{{"ID", "STATE", "TEAM", "TIER", "PRIORITY", "NODES", "GPUS", "RESTARTS", "AGE", "NAME"}}
		for job, err := range c.Jobs(ctx, filter) {
			if err == nil && clikit.WantsJSON(cmd) {
				err = clikit.PrintJSON(cmd, jobJSONOf(job))
			}
			if err != nil {
				return err
			}
			rows = append(rows, jobRow(job))
		}
		switch {
		case len(rows) == 1:
			clikit.Notef(cmd, "there are no such jobs")
		case !clikit.WantsJSON(cmd):
			return clikit.PrintTable(cmd, rows)
		}
		return nil
	})
	return cmd
}

func jobStateWords() (words []string) {
	for state := pb.JobState_JOB_STATE_QUEUED; state <= pb.JobState_JOB_STATE_TIMED_OUT; state++ {
		words = append(words, state.Word())
	}
	return words
}

func jobRow(job *pb.Job) []string {
	spec, status := job.GetSpec(), job.GetStatus()
	nodes := "any"
	if n := cmp.Or(len(job.GetTasks()), int(spec.GetResources().GetInstanceCount())); n > 0 {
		nodes = fmt.Sprint(n)
	}
	return []string{
		spec.GetId(), status.GetState().Word(), spec.GetTeam(), spec.GetTier().Word(), spec.GetPriority().Word(), nodes,
		fmt.Sprint(spec.GetResources().GPUs()), fmt.Sprint(status.GetRestarts()),
		clikit.Age(status.GetSubmittedUnixMs()), cmp.Or(spec.GetDisplayName(), "-"),
	}
}

func newJobWaitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "wait ID",
		Short: "Wait until a job has ended",
		Long: `Wait until a job has ended and has made its last copy to storage, and print its state.
Exit with 0 if it succeeded, and with 1 if it did not, if its outputs could not all be
saved to its checkpoint_storage, or if --timeout passed.`,
		Example: `  muster job wait "$(muster job submit train.yml)"`,
	}
	flags := clikit.AddClientFlags(cmd, 0, clikit.JobIDs)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		job, err := awaitJobEnd(ctx, cmd, c, args[0])
		if err == nil {
			err = printJobState(cmd, job)
		}
		return cmp.Or(err, jobFailure(job))
	})
	return cmd
}

// jobFailure is nil for a job that has succeeded, and is not known to be unsaved.
func jobFailure(job *pb.Job) error {
	id := job.GetSpec().GetId()
	if job.GetStatus().GetState() != pb.JobState_JOB_STATE_SUCCEEDED {
		return clikit.ExitErrorf(clikit.ExitNo, "job %s did not succeed: %s", id, job.GetStatus().GetReason())
	}
	for _, task := range job.GetTasks() {
		if note := task.GetStatus().GetStorageNote(); task.Unsaved() || strings.HasPrefix(note, pb.StorageNotSaved) {
			return clikit.ExitErrorf(clikit.ExitNo,
				"job %s succeeded, but the outputs on node %s are not saved to storage: %s",
				id, task.GetNode(), cmp.Or(note, "the node did not make a final upload"))
		}
	}
	return nil
}

func awaitJobEnd(ctx context.Context, cmd *cobra.Command, c *client.Client, id string) (*pb.Job, error) {
	defer clikit.NoteOutages(cmd, c)()
	job, err := c.WaitJob(ctx, id)
	if clikit.TimedOut(err) {
		return nil, clikit.ExitErrorf(clikit.ExitNo,
			"timed out: job %s has not ended; 'muster job why %[1]s' shows its state", id)
	}
	return job, err
}

func printJobState(cmd *cobra.Command, job *pb.Job) error {
	return clikit.PrintResult(cmd, jobJSONOf(job), "%s", job.GetStatus().GetState().Word())
}

func newJobStopCommand() *cobra.Command {
	return cancelsJob((*client.Client).StopJob, &cobra.Command{
		Use:     "stop ID",
		Short:   "Cancel a job: SIGTERM, then SIGKILL after its grace period",
		Example: "  muster job stop job-7 --wait",
	})
}

func newJobKillCommand() *cobra.Command {
	return cancelsJob((*client.Client).KillJob, &cobra.Command{
		Use:     "kill ID",
		Short:   "Cancel a job at once, with SIGKILL",
		Example: "  muster job kill job-7",
	})
}

func cancelsJob(
	cancel func(*client.Client, context.Context, string) (*pb.Job, error), cmd *cobra.Command,
) *cobra.Command {
	cmd.Long = cmd.Short + ". Print its state. A job that has ended is left as it is."
	flags := clikit.AddClientFlags(cmd, clikit.DefaultTimeout, clikit.UnfinishedJobIDs)
	wait := flags.AddWaitFlag(cmd, "return only when it has ended")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		job, err := cancel(c, ctx, args[0])
		if err == nil && *wait {
			job, err = awaitJobEnd(ctx, cmd, c, args[0])
		}
		if err != nil {
			return err
		}
		return printJobState(cmd, job)
	})
	return cmd
}
