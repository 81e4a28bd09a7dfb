package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/safetext"
)

func newGetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "get KEY",
		Short: "Print a key's value",
		Long:  "Print a key's value and a newline. Exit with 1 if there is no such key.",
		Example: `  muster get greeting
  master=$(muster get --prefix trial1 --wait --timeout 10m master)
  muster get --raw config > config.json`,
		Args: cmdtree.Args(1, 1),
	}
	flags := addKeyFlags(cmd, defaultTimeout)
	flags.completeArgs(cmd, keyNames)
	wait := flags.addWaitFlag(cmd, "wait for a missing key")
	raw := cmd.Flags().Bool("raw", false, "add no newline")
	cmdtree.Exclusive(cmd, "raw", "json")
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, args []string) error {
		get := c.Get
		if *wait {
			defer noteOutages(cmd, c)()
			get = c.WaitGet
		}
		kv, err := get(ctx, args[0])
		switch {
		case *wait && timedOut(err):
			return stillMissing(flags, args)
		case err != nil:
			return err
		case flags.json:
			return printJSON(cmd, keyJSONOf(kv, true))
		case *raw:
			return printValue(cmd, kv.Value, "")
		default:
			return printValue(cmd, kv.Value, "\n")
		}
	})
	return cmd
}

func newCountCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "count",
		Short:   "Print the number of keys",
		Example: "  muster count --prefix trial1/workers",
		Args:    cmdtree.Args(0, 0),
	}
	flags := addKeyFlags(cmd, defaultTimeout)
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, _ []string) error {
		count, err := c.NumKeys(ctx)
		if err != nil {
			return err
		}
		return flags.printNumber(cmd, "count", count)
	})
	return cmd
}

func newLsCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:        "ls [PATH]",
		Short:      "List keys",
		SuggestFor: []string{"list", "keys"},
		Long: `List the keys in order, one a line, all as of one revision. With PATH, list those below it.
--timeout applies to each page of keys.`,
		Example: `  muster ls
  muster ls --prefix trial1 --values workers`,
		Args: cmdtree.Args(0, 1),
	}
	flags := addKeyFlags(cmd, defaultTimeout)
	flags.completeArgs(cmd, keyPaths)
	values := cmd.Flags().Bool("values", false, "print each value too, after a tab")
	// A long list, or a pager that is slow to read it, is no reason to time out.
	cmd.RunE = flags.runInSteps(func(listing context.Context, c *client.Client, args []string) error {
		next := &client.ListOptions{Below: strings.TrimSuffix(strings.Join(args, ""), "/"), KeysOnly: !*values}
		for next != nil {
			ctx, cancel := flags.bound(listing)
			page, err := c.ListPage(ctx, *next)
			cancel()
			if err != nil {
				return err
			}
			for _, kv := range page.KVs {
				if err := printListed(cmd, flags, kv, *values); err != nil {
					return err
				}
			}
			next = page.Next
		}
		return nil
	})
	return cmd
}

func printListed(cmd *cobra.Command, flags *clientFlags, kv client.KeyValue, withValue bool) error {
	switch {
	case flags.json:
		return printJSON(cmd, keyJSONOf(kv, withValue))
	case withValue:
		return printLine(cmd, "%s\t%s", safetext.Cell(kv.Key), safetext.Cell(string(kv.Value)))
	default:
		return printLine(cmd, "%s", safetext.Cell(kv.Key))
	}
}
