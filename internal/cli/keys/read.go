package keys

import (
	"context"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/safetext"
)

func NewGetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "get KEY",
		Short: "Print a key's value",
		Long:  "Print a key's value and a newline. Exit with 1 if there is no such key.",
		Example: `  muster get greeting
  master=$(muster get --prefix trial1 --wait --timeout 10m master)
  muster get --raw config > config.json`,
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout, clikit.KeyNames)
	wait := flags.AddWaitFlag(cmd, "wait for a missing key")
	raw := cmd.Flags().Bool("raw", false, "add no newline")
	cmdtree.Exclusive(cmd, "raw", "json")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		get := c.Get
		if *wait {
			defer clikit.NoteOutages(cmd, c)()
			get = c.WaitGet
		}
		kv, err := get(ctx, args[0])
		switch {
		case *wait && clikit.TimedOut(err):
			return stillMissing(flags, args)
		case err != nil:
			return err
		case clikit.WantsJSON(cmd):
			return clikit.PrintJSON(cmd, clikit.KeyJSONOf(kv, true))
		case *raw:
			return printValue(cmd, kv.Value, "")
		default:
			return printValue(cmd, kv.Value, "\n")
		}
	})
	return cmd
}

func NewCountCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "count",
		Short:   "Print the number of keys",
		Example: "  muster count --prefix trial1/workers",
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) error {
		count, err := c.NumKeys(ctx)
		if err != nil {
			return err
		}
		return clikit.PrintNumber(cmd, "count", count)
	})
	return cmd
}

func NewLsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:        "ls [PATH]",
		Short:      "List keys",
		SuggestFor: []string{"list", "keys"},
		Long: `List the keys in order, one a line, all as of one revision. With PATH, list those below it.
--timeout applies to each page of keys.`,
		Example: `  muster ls
  muster ls --prefix trial1 --values workers`,
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout, clikit.KeyPaths)
	values := cmd.Flags().Bool("values", false, "print each value too, after a tab")
	// A long list, or a pager that is slow to read it, is no reason to time out.
	cmd.RunE = flags.RunInSteps(func(listing context.Context, c *client.Client, args []string) error {
		next := &client.ListOptions{Below: strings.TrimSuffix(strings.Join(args, ""), "/"), KeysOnly: !*values}
		for next != nil {
			ctx, cancel := flags.Bound(listing)
			page, err := c.ListPage(ctx, *next)
			cancel()
			if err != nil {
				return err
			}
			for _, kv := range page.KVs {
				if err := printListed(cmd, kv, *values); err != nil {
					return err
				}
			}
			next = page.Next
		}
		return nil
	})
	return cmd
}

func printListed(cmd *cobra.Command, kv client.KeyValue, withValue bool) error {
	switch {
	case clikit.WantsJSON(cmd):
		return clikit.PrintJSON(cmd, clikit.KeyJSONOf(kv, withValue))
	case withValue:
		return clikit.PrintLine(cmd, "%s\t%s", safetext.Cell(kv.Key), safetext.Cell(string(kv.Value)))
	default:
		return clikit.PrintLine(cmd, "%s", safetext.Cell(kv.Key))
	}
}

// printValue writes a bare value: unchanged to a file or pipe, and with control characters escaped to a terminal.
func printValue(cmd *cobra.Command, value []byte, ending string) error {
	text := string(value)
	if clikit.IsTerminal(cmd.OutOrStdout()) {
		text = safetext.Lines(text)
	}
	_, err := io.WriteString(cmd.OutOrStdout(), text+ending)
	return err
}
