package keys

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/safetext"
)

func NewWatchCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "watch [KEY]",
		Short: "Print changes as they happen",
		Long: `Print each change to KEY, or to every key below --prefix, until Ctrl-C or --timeout.
A line has the revision, "set" or "del", the key and any value, with tabs between.
The watch carries on through a failover, with no gap or repeat.`,
		Example: `  muster watch --prefix trial1
  muster watch --from-revision 120 --json phase`,
	}
	flags := clikit.AddKeyFlags(cmd, 0, clikit.KeyNames)
	var opts client.WatchOptions
	cmd.Flags().Int64Var(&opts.StartRevision, "from-revision", 0,
		"start at this `revision`, which may be past, instead of now")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		defer clikit.NoteOutages(cmd, c)()
		watch, target := c.WatchPrefix, ""
		if len(args) == 1 {
			watch, target = c.Watch, args[0]
		}
		watcher, err := watch(ctx, target, opts)
		if err != nil {
			return err
		}
		defer watcher.Close()
		err = printChanges(cmd, watcher)
		if errors.Is(err, context.Canceled) || clikit.TimedOut(err) {
			return nil // these are how a watch is meant to end
		}
		return err
	})
	return cmd
}

func printChanges(cmd *cobra.Command, watcher *client.Watcher) error {
	for event, err := range watcher.Events() {
		switch {
		case err != nil:
		case clikit.WantsJSON(cmd):
			err = clikit.PrintJSON(cmd, struct {
				Deleted bool `json:"deleted"`
				clikit.KeyJSON
			}{event.Deleted, clikit.KeyJSONOf(event.KeyValue, true)})
		case event.Deleted:
			err = clikit.PrintLine(cmd, "%d\tdel\t%s", event.ModRevision, safetext.Cell(event.Key))
		default:
			err = clikit.PrintLine(cmd, "%d\tset\t%s\t%s", event.ModRevision, safetext.Cell(event.Key),
				safetext.Cell(string(event.Value)))
		}
		if err != nil {
			return err
		}
	}
	return nil
}
