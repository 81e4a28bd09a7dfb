package cli

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/client"
	pb "github.com/muster/muster/proto/muster/v1"
)

func newJobCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "job",
		Short: "Queue jobs for the agents' nodes, and follow them",
		Example: `  muster job submit train.yml
  muster job list
  muster job why job-7`,
		Args: cobra.NoArgs,
		RunE: needSubcommand,
	}
	cmd.AddCommand(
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
	return cmd
}

func needSubcommand(cmd *cobra.Command, _ []string) error {
	var names []string
	for _, sub := range cmd.Commands() {
		names = append(names, sub.Name())
	}
	return usageErrorf(cmd, "say what to do: %s", strings.Join(names, ", "))
}

// addSchedulerFlags is addClientFlags for what belongs to the whole cluster, whatever the prefix.
func addSchedulerFlags(cmd *cobra.Command, timeout time.Duration) *clientFlags {
	flags := addClientFlags(cmd, timeout)
	_ = cmd.Flags().MarkHidden("prefix") // it has just been added
	return flags
}

// rawJSON is a message in the JSON of the native API, with its schema's field names.
type rawJSON struct{ proto.Message }

func (m rawJSON) MarshalJSON() ([]byte, error) {
	return protojson.MarshalOptions{UseProtoNames: true, EmitDefaultValues: true}.Marshal(m.Message)
}

// jobJSON puts what scripts ask for most before the whole job.
type jobJSON struct {
	ID       string  `json:"id"`
	State    string  `json:"state"`
	Reason   string  `json:"reason"`
	Attempt  uint32  `json:"attempt"`
	Restarts uint32  `json:"restarts"`
	ExitCode int32   `json:"exit_code"`
	Job      rawJSON `json:"job"`
}

func printJobJSON(cmd *cobra.Command, job *pb.Job) error {
	s := job.GetStatus()
	return printJSON(cmd, jobJSON{job.GetSpec().GetId(), s.GetState().Word(), s.GetReason(), s.GetAttempt(), s.GetRestarts(), s.GetExitCode(), rawJSON{job}})
}

func newJobListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Aliases: []string{"ls"},
		Short:   "List jobs, oldest first",
		Example: `  muster job list
  muster job list --state queued,running --team vision`,
		Args: argsBetween(0, 0),
	}
	flags, filter := addSchedulerFlags(cmd, defaultTimeout), &pb.ListJobs{}
	states := cmd.Flags().StringSlice("state", nil, "only jobs in these `states`: "+strings.Join(jobStateWords(), ", "))
	cmd.Flags().StringVar(&filter.Team, "team", "", "only this team's jobs")
	cmd.Flags().StringVar(&filter.ExperimentName, "experiment", "", "only jobs with this experiment_name")
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, _ []string) error {
		for _, word := range *states {
			at := slices.Index(jobStateWords(), strings.ToLower(word))
			if at < 0 {
				return usageErrorf(cmd, "there is no state %q; choose from %s", word, strings.Join(jobStateWords(), ", "))
			}
			filter.States = append(filter.States, pb.JobState_JOB_STATE_QUEUED+pb.JobState(at))
		}
		rows := [][]string{{"ID", "STATE", "TEAM", "TIER", "PRIORITY", "NODES", "GPUS", "RESTARTS", "AGE", "NAME"}}
		for job, err := range c.Jobs(ctx, filter) {
			if err == nil && flags.json {
				err = printJobJSON(cmd, job)
			}
			if err != nil {
				return err
			}
			rows = append(rows, jobRow(job))
		}
		switch {
		case len(rows) == 1:
			notef(cmd, "there are no such jobs")
		case !flags.json:
			return printTable(cmd, rows)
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
		fmt.Sprint(spec.GetResources().GPUs()), fmt.Sprint(status.GetRestarts()), age(status.GetSubmittedUnixMs()), cmp.Or(spec.GetDisplayName(), "-"),
	}
}

func age(unixMillis int64) string { return elapsed(max(time.Now().UnixMilli()-unixMillis, 0)) }

func newJobWaitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "wait ID",
		Short:   "Wait until a job has ended",
		Long:    "Wait until a job has ended, and print its state. Exit with 0 if it succeeded, and with 1 if it did not or --timeout passed.",
		Example: `  muster job wait "$(muster job submit train.yml)"`,
		Args:    argsBetween(1, 1),
	}
	flags := addSchedulerFlags(cmd, 0)
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, args []string) error {
		job, err := awaitJobEnd(ctx, cmd, c, args[0])
		if err == nil {
			err = printJobState(cmd, flags, job)
		}
		return cmp.Or(err, jobFailure(job))
	})
	return cmd
}

// jobFailure is nil for a job that has succeeded.
func jobFailure(job *pb.Job) error {
	if job.GetStatus().GetState() == pb.JobState_JOB_STATE_SUCCEEDED {
		return nil
	}
	return exitErrorf(exitNo, "job %s did not succeed: %s", job.GetSpec().GetId(), job.GetStatus().GetReason())
}

func awaitJobEnd(ctx context.Context, cmd *cobra.Command, c *client.Client, id string) (*pb.Job, error) {
	defer noteOutages(cmd, c)()
	job, err := c.WaitJob(ctx, id)
	if timedOut(err) {
		return nil, exitErrorf(exitNo, "timed out: job %s has not ended; 'muster job why %[1]s' says where it stands", id)
	}
	return job, err
}

func printJobState(cmd *cobra.Command, flags *clientFlags, job *pb.Job) error {
	if flags.json {
		return printJobJSON(cmd, job)
	}
	return printLine(cmd, "%s", job.GetStatus().GetState().Word())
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

func cancelsJob(cancel func(*client.Client, context.Context, string) (*pb.Job, error), cmd *cobra.Command) *cobra.Command {
	cmd.Args, cmd.Long = argsBetween(1, 1), cmd.Short+". Print its state. A job that has ended is left as it is."
	flags := addSchedulerFlags(cmd, defaultTimeout)
	wait := cmd.Flags().Bool("wait", false, "return only when its processes are gone; --timeout then defaults to never")
	cmd.PreRun = func(*cobra.Command, []string) {
		if *wait && !cmd.Flags().Changed("timeout") {
			flags.timeout = 0
		}
	}
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, args []string) error {
		job, err := cancel(c, ctx, args[0])
		if err == nil && *wait {
			job, err = awaitJobEnd(ctx, cmd, c, args[0])
		}
		if err != nil {
			return err
		}
		return printJobState(cmd, flags, job)
	})
	return cmd
}
