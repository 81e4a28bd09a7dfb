package jobs

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/jobs/jobfile"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/safetext"
)

func newJobDownloadCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "download ID [models|logs|result|all]",
		Short: "Copy a job's files from its nodes",
		Long: `Copy a job's files to rank-R/ in --output, and print that directory.
"logs" includes what the ranks printed. "all", the default, adds the job's outputs
and TensorBoard files. Running it again fetches only what is missing or has changed.

If a node is gone, its files come from the job's checkpoint_storage, with the
credentials of this environment or of --storage.`,
		Example: `  muster job download train
  muster job download train models --rank 0 --output checkpoints
  muster job download train --storage job.yml`,
	}
	flags := clikit.AddClientFlags(cmd, 0)
	cmd.ValidArgsFunction = cmdtree.Positions(flags.Complete(clikit.JobIDs),
		cmdtree.Words("models", "logs", "result", "all"))
	var opts client.DownloadOptions
	addSelectionFlags(cmd, flags, &opts.Ranks, &opts.Node)
	output := cmd.Flags().StringP("output", "o", "", "the `directory` to write to (default ./ID)")
	storageFile := cmd.Flags().String("storage", "",
		"reach the job's storage as the checkpoint_storage block of this `file` says")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) (err error) {
		if *storageFile != "" {
			if opts.Storage, opts.Secrets, err = jobfile.ReadStorage(*storageFile); err != nil {
				return err
			}
		}
		if err := clikit.Reach(ctx, c); err != nil {
			return err
		}
		defer clikit.NoteOutages(cmd, c)()
		if len(args) > 1 {
			opts.Content = strings.ToLower(args[1])
		}
		dir := cmp.Or(*output, args[0])
		meter := progressMeter{cmd: cmd, terminal: clikit.IsTerminal(cmd.ErrOrStderr()), began: time.Now()}
		opts.Progress, opts.Note = meter.show, meter.note
		done, err := c.DownloadJob(ctx, args[0], dir, opts)
		meter.clear()
		if done.TotalFiles > 0 {
			clikit.Notef(cmd, "%s", describeProgress(done))
		}
		switch {
		case err != nil:
			return err
		case done.TotalFiles == 0:
			return clikit.ExitErrorf(clikit.ExitNo, "job %s has no such files to download", args[0])
		}
		result := map[string]any{"dir": dir, "files": done.Files, "bytes": done.Bytes}
		return clikit.PrintResult(cmd, result, "%s", safetext.Cell(dir))
	})
	return cmd
}

func describeProgress(p client.DownloadProgress) string {
	return fmt.Sprintf("%d of %d files, %s of %s",
		p.Files, p.TotalFiles, humanize.IBytes(uint64(p.Bytes)), humanize.IBytes(uint64(p.TotalBytes)))
}

// progressMeter redraws one line of a terminal, and elsewhere adds a line now and then.
type progressMeter struct {
	cmd             *cobra.Command
	terminal, drawn bool
	began           time.Time
	shownAfter      time.Duration
}

func (m *progressMeter) show(p client.DownloadProgress) {
	period := 5 * time.Second
	elapsed := time.Since(m.began)
	if m.terminal {
		period = 100 * time.Millisecond
	}
	if elapsed-m.shownAfter < period {
		return
	}
	m.shownAfter = elapsed
	line := fmt.Sprintf("%3d%%  %s, %s/s", 100*p.Bytes/max(p.TotalBytes, 1), describeProgress(p),
		humanize.IBytes(uint64(float64(p.Bytes)/elapsed.Seconds())))
	if !m.terminal {
		clikit.Notef(m.cmd, "%s", line)
		return
	}
	m.clear()
	m.cmd.PrintErr(line)
	m.drawn = true
}

func (m *progressMeter) clear() {
	if m.drawn {
		m.cmd.PrintErr("\r\x1b[K")
	}
	m.drawn = false
}

func (m *progressMeter) note(text string) {
	m.clear()
	clikit.Notef(m.cmd, "%s", text)
}
