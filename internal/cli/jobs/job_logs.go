package jobs

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"regexp"
	"slices"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/jobs/workspace"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/safetext"
	pb "github.com/muster/muster/proto/muster/v1"
)

func newJobLogsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "logs ID",
		Short: "Print what a job's ranks have written",
		Long: `Print what a job's ranks have written to stdout and stderr. Each line begins with
its rank, unless the job has just one or just one is asked for.`,
		Example: `  muster job logs train --follow
  muster job logs train --rank 0 --tail 50
  muster job logs train --service board`,
	}
	flags := clikit.AddClientFlags(cmd, 0, clikit.JobIDs)
	var opts client.LogOptions
	cmd.Flags().BoolVarP(&opts.Follow, "follow", "f", false, "keep printing until the job has ended")
	addSelectionFlags(cmd, flags, &opts.Ranks, &opts.Node)
	tail := cmd.Flags().Uint("tail", 0, "begin with this `number` of last lines of each log (default: all)")
	service := cmd.Flags().String("service", "", "print the log of the service of this `name` instead")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		if cmd.Flags().Changed("tail") {
			opts.Tail = new(int(*tail))
		}
		if *service != "" {
			opts.Path = workspace.Dir("").ServiceLog(*service)
		}
		if err := clikit.Reach(ctx, c); err != nil {
			return err
		}
		return printLogs(ctx, cmd, c, args[0], opts)
	})
	return cmd
}

func addSelectionFlags(cmd *cobra.Command, flags *clikit.ClientFlags, ranks *[]int, node *string) {
	cmd.Flags().IntSliceVar(ranks, "rank", nil, "only these `ranks`, comma-separated")
	cmd.Flags().StringVar(node, "node", "", "only the node of this `name`, which may be one of an earlier attempt")
	cmdtree.CompleteFlag(cmd, "node", flags.Complete(clikit.NodeNames))
	cmd.PreRunE = func(*cobra.Command, []string) error {
		if i := slices.IndexFunc(*ranks, func(rank int) bool { return rank < 0 }); i >= 0 {
			return cmdtree.Usagef(cmd, "--rank %d is negative", (*ranks)[i])
		}
		return nil
	}
}

func printLogs(ctx context.Context, cmd *cobra.Command, c *client.Client, id string, opts client.LogOptions) error {
	defer clikit.NoteOutages(cmd, c)()
	job, err := c.Job(ctx, id)
	if err != nil {
		return err
	}
	if status := job.GetStatus(); opts.Follow && status.GetAttempt() == 0 && !status.GetState().Final() {
		defer noteIfQueued(ctx, cmd, c, id)()
	} else if status.GetAttempt() > 1 && opts.Node == "" {
		clikit.Notef(cmd,
			"this is attempt %d; --node reads the logs on a node that only earlier attempts used", status.GetAttempt())
	}
	opts.Note = clikit.Notifier(cmd)
	if clikit.WantsJSON(cmd) {
		return c.JobLogs(ctx, id, opts, func(piece client.LogPiece) error { return printLogJSON(cmd, piece) })
	}
	labels := !hasOneRank(job.GetSpec()) && len(opts.Ranks) != 1
	out := logPrinter{to: cmd.OutOrStdout(), terminal: clikit.IsTerminal(cmd.OutOrStdout()), labels: labels}
	aside := logPrinter{to: cmd.ErrOrStderr(), terminal: clikit.IsTerminal(cmd.ErrOrStderr())}
	defer out.finish()
	defer aside.finish()
	return c.JobLogs(ctx, id, opts, func(piece client.LogPiece) error {
		// Without labels, the agent's messages would look like the rank's output.
		if !labels && piece.Rank == workspace.NoRank && opts.Path == "" {
			return aside.print(piece)
		}
		return out.print(piece)
	})
}

func hasOneRank(spec *pb.JobSpec) bool {
	d := spec.GetDistribution()
	return spec.GetResources().GetInstanceCount() == 1 &&
		max(d.GetProcessCountPerInstance(), d.GetWorkerCount(), 1)+d.GetParameterServerCount() == 1 &&
		d.GetType() != pb.Distribution_TYPE_EGGROLL
}

// noteIfQueued says why there are no logs yet, unless the job starts at once.
func noteIfQueued(ctx context.Context, cmd *cobra.Command, c *client.Client, id string) (stop func() bool) {
	return time.AfterFunc(clikit.TroubleNoticeInterval, func() {
		if job, err := c.Job(ctx, id); err == nil && job.GetStatus().GetState() == pb.JobState_JOB_STATE_QUEUED {
			clikit.Notef(cmd, "job %s is queued; see 'muster job why %s'", id, id)
		}
	}).Stop
}

func printLogJSON(cmd *cobra.Command, piece client.LogPiece) error {
	record := struct {
		Node string `json:"node"`
		Rank *int   `json:"rank,omitempty"`
		Text string `json:"text"`
	}{Node: piece.Node}
	if piece.Rank != workspace.NoRank {
		record.Rank = &piece.Rank
	}
	for line := range bytes.Lines(piece.Data) {
		record.Text = string(line)
		if err := clikit.PrintJSON(cmd, record); err != nil {
			return err
		}
	}
	return nil
}

var colorPattern = regexp.MustCompile("\x1b\\[[0-9;]*m")

// logPrinter interleaves logs by lines. A terminal gets no control character
// but a CR, with which a rank can draw over its own line only.
type logPrinter struct {
	to               io.Writer
	terminal, labels bool
	// label is that of the last piece, and ending the CR or LF that it ended with, or else a space.
	label  string
	ending byte
}

func (p *logPrinter) midLine() bool { return p.ending != 0 && p.ending != '\n' }

func (p *logPrinter) print(piece client.LogPiece) error {
	label := fmt.Sprintf("[rank%d]: ", piece.Rank)
	if piece.Rank == workspace.NoRank {
		label = fmt.Sprintf("[%s]: ", safetext.Cell(piece.Node))
	}
	var out []byte
	if label != p.label && p.midLine() {
		out, p.ending = append(out, '\n'), '\n'
	}
	p.label = label
	for rest := piece.Data; len(rest) > 0; {
		end := bytes.IndexAny(rest, "\r\n")
		text, ending := rest, byte(' ')
		if rest = nil; end >= 0 {
			text, ending, rest = text[:end], text[end], text[end+1:]
		}
		if p.labels && (!p.midLine() || p.ending == '\r' && len(text) > 0) {
			out = append(out, label...)
		}
		if p.terminal {
			text = []byte(safetext.Lines(string(colorPattern.ReplaceAll(text, nil))))
		}
		if out, p.ending = append(out, text...), ending; end >= 0 {
			out = append(out, ending)
		}
	}
	_, err := p.to.Write(out)
	return err
}

// finish ends the last line, so that the shell's prompt starts on a new one.
func (p *logPrinter) finish() {
	if p.midLine() && (p.terminal || p.labels) {
		_, _ = io.WriteString(p.to, "\n")
	}
}
