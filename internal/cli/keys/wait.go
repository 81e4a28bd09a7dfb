package keys

import (
	"context"
	"fmt"
	"math"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/lists"
)

// maxKeysNamed bounds the keys in a message; --json has them all.
const maxKeysNamed = 50

type waitJSON struct {
	Missing []string `json:"missing"`
}

func NewWaitCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "wait KEY...",
		Short: "Wait until keys exist",
		Long: "Wait until each key has been seen to exist. At --timeout, name the keys still missing and exit " +
			"with 1.",
		Example: "  muster wait --prefix trial1 --timeout 10m ready/0 ready/1 ready/2",
		Args:    cmdtree.Args(1, math.MaxInt),
	}
	flags := clikit.AddKeyFlags(cmd, 0)
	cmd.ValidArgsFunction = flags.Complete(clikit.KeyNames)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, keys []string) error {
		stopNoting := clikit.NoteOutages(cmd, c)
		err := c.Wait(ctx, keys...)
		stopNoting()
		var missing []string
		if clikit.TimedOut(err) {
			// If the last key came just now, none is missing and the wait is over.
			ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), clikit.DefaultTimeout)
			defer cancel()
			missing, err = c.Missing(ctx, keys...)
		}
		if err == nil && clikit.WantsJSON(cmd) {
			err = clikit.PrintJSON(cmd, waitJSON{append([]string{}, missing...)})
		}
		if err == nil && len(missing) > 0 {
			err = stillMissing(flags, missing)
		}
		return err
	})
	return cmd
}

func stillMissing(flags *clikit.ClientFlags, keys []string) error {
	names := lists.Map(lists.First(keys, maxKeysNamed), clikit.Quoted)
	if rest := len(keys) - len(names); rest > 0 {
		names = append(names, fmt.Sprintf("and %d more, which --json lists", rest))
	}
	return clikit.ExitErrorf(clikit.ExitNo,
		"timed out after %v; still missing: %s", flags.Timeout, strings.Join(names, ", "))
}
