package cli

import (
	"context"
	"errors"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
)

func newGetCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "get KEY",
		Short: "Print a key's value",
		Long:  "Print a key's value and a newline. Exit with 1 if there is no such key.",
		Example: `  muster get greeting
  master=$(muster get --prefix trial1 --wait --timeout 10m master)
  muster get --raw config > config.json`,
		Args: argsBetween(1, 1),
	}
	flags := addClientFlags(cmd, defaultTimeout)
	wait := cmd.Flags().Bool("wait", false, "wait for a missing key, for good unless --timeout is given")
	raw := cmd.Flags().Bool("raw", false, "add no newline")
	cmd.MarkFlagsMutuallyExclusive("raw", "json")
	cmd.PreRun = func(cmd *cobra.Command, _ []string) {
		if *wait && !cmd.Flags().Changed("timeout") {
			flags.timeout = 0
		}
	}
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

// timedOut reports that --timeout passed while the cluster was healthy.
func timedOut(err error) bool {
	return errors.Is(err, client.ErrTimeout) && errors.Is(err, context.DeadlineExceeded)
}

func newCountCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "count",
		Short:   "Print the number of keys",
		Example: "  muster count --prefix trial1/workers",
		Args:    argsBetween(0, 0),
	}
	flags := addClientFlags(cmd, defaultTimeout)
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
		Use:   "ls [PATH]",
		Short: "List keys",
		Long: `List the keys in order, one a line, all as of one revision. With PATH, list those below it.
--timeout applies to each page of keys.`,
		Example: `  muster ls
  muster ls --prefix trial1 --values workers`,
		Args: argsBetween(0, 1),
	}
	flags := addClientFlags(cmd, defaultTimeout)
	values := cmd.Flags().Bool("values", false, "print each value too, after a tab")
	cmd.RunE = flags.run(func(_ context.Context, c *client.Client, args []string) error {
		// A long list, or a pager that is slow to read it, is no reason to time out.
		listing, stop := signalContext(cmd)
		defer stop()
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
		return printLine(cmd, "%s\t%s", printable(kv.Key), printable(string(kv.Value)))
	default:
		return printLine(cmd, "%s", printable(kv.Key))
	}
}
