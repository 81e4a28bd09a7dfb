package training

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/launch/runview"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/safetext"
)

// maxHostsNamed bounds the hosts in one row of blocked keys; --json has them all.
const maxHostsNamed = 8

func NewRdzvCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:   "rdzv",
		Short: "Show training runs: who is there, who is awaited, and why rounds ended",
		Example: `  muster rdzv list
  muster rdzv show llama`,
	}, newRdzvListCommand(), newRdzvShowCommand())
}

func newRdzvListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List the runs at or below the prefix",
		Example: "  muster rdzv list",
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout)
	limit := cmd.Flags().Uint32("limit", 1000, "list at most this many runs")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) error {
		runs, total, err := runview.List(ctx, c, *limit)
		switch {
		case err != nil:
			return err
		case total > len(runs):
			clikit.Notef(cmd, "these are %d of %d runs; raise --limit for more", len(runs), total)
		}
		return clikit.PrintList(cmd, runs, runRows(runs), "there are no runs")
	})
	return cmd
}

func newRdzvShowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "show ID",
		Short:   "Show a run's nodes, the keys they are blocked on, and its earlier rounds",
		Example: "  muster rdzv show llama",
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout, clikit.RunIDs)
	limit := cmd.Flags().Uint32("limit", 10_000, "look at no more than this many nodes, and this many waits")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		run, err := runview.Show(ctx, c, args[0], *limit)
		switch {
		case errors.Is(err, client.ErrNotFound):
			return fmt.Errorf("%w; 'muster rdzv list' shows each run's id and --prefix", err)
		case err != nil:
			return err
		case int(run.TotalNodes) > len(run.Nodes) || run.UnlistedWaits > 0:
			clikit.Notef(cmd, "%d nodes and %d waits are left out; raise --limit for more",
				int(run.TotalNodes)-len(run.Nodes), run.UnlistedWaits)
		}
		if clikit.WantsJSON(cmd) {
			return clikit.PrintJSON(cmd, run)
		}
		return printRun(cmd, run)
	})
	return cmd
}

func runRows(runs []runview.Run) [][]string {
	rows := [][]string{{"ID", "PREFIX", "STATE", "FOR", "ROUND", "NODES", "WAITING", "RANKS", "RESTARTS"}}
	for _, run := range runs {
		rows = append(rows, []string{
			run.ID, cmp.Or(run.Prefix, "-"), run.State, clikit.Elapsed(run.StateMs), fmt.Sprint(run.Round),
			fmt.Sprint(run.RoundNodes, " of ", nodeRange(run)), fmt.Sprint(run.WaitingNodes), fmt.Sprint(run.WorldSize),
			fmt.Sprint(run.Restarts, " of ", run.MaxRestarts),
		})
	}
	return rows
}

func printRun(cmd *cobra.Command, run runview.Detail) error {
	round := "none yet"
	if run.Round > 0 {
		round = fmt.Sprintf("%d, with world size %d", run.Round, run.WorldSize)
	}
	facts := [][]string{
		{"Run:", run.ID},
		{"State:", run.State + " for " + clikit.Elapsed(run.StateMs)},
		{"Outcome:", run.Outcome},
		{"Awaited:", run.Awaited},
		{"Round:", round},
		{"Nodes:", fmt.Sprint(run.RoundNodes, " of ", nodeRange(run.Run))},
		{"Restarts:", fmt.Sprint(run.Restarts, " of ", run.MaxRestarts)},
		{"Keys:", run.Namespace},
	}
	rows := clikit.WithTables(facts, nodeRows(run.Nodes), blockedRows(run.Blocked), endingRows(run.History))
	if err := clikit.PrintTable(cmd, rows); err != nil {
		return err
	}
	return printLastLines(cmd, run.History)
}

func nodeRows(nodes []runview.Node) [][]string {
	rows := [][]string{{"NODE", "HOST", "ADDRESS", "RANKS", "HEARTBEAT", "ROLE"}}
	for _, n := range nodes {
		place, ranks, heartbeat, role := "-", "-", clikit.Elapsed(n.SilentMs)+" ago",
			strings.ReplaceAll(n.Role, "_", " ")
		if n.NodeRank != nil {
			place, ranks = fmt.Sprint(*n.NodeRank), fmt.Sprint(*n.FirstRank)
			if n.Ranks > 1 {
				ranks += fmt.Sprint("-", *n.FirstRank+n.Ranks-1)
			}
		}
		if n.Lost {
			heartbeat = "lease ended"
		}
		if n.Reason != "" {
			role += ": " + n.Reason
		}
		rows = append(rows, []string{place, n.Host, n.Address, ranks, heartbeat, role})
	}
	return rows
}

func blockedRows(keys []runview.Blocked) [][]string {
	rows := [][]string{{"BLOCKED ON KEY", "FOR", "HOSTS"}}
	for _, blocked := range keys {
		var hosts []string
		for _, waiter := range blocked.Hosts[:min(len(blocked.Hosts), maxHostsNamed)] {
			if waiter.Waits > 1 {
				waiter.Host += fmt.Sprintf(" (%d waits)", waiter.Waits)
			}
			hosts = append(hosts, waiter.Host)
		}
		if rest := len(blocked.Hosts) - len(hosts); rest > 0 {
			hosts = append(hosts, fmt.Sprintf("and %d more", rest))
		}
		rows = append(rows, []string{
			blocked.Key, clikit.Elapsed(blocked.Hosts[0].BlockedMs), strings.Join(hosts, ", "),
		})
	}
	return rows
}

func endingRows(history []runview.Ending) [][]string {
	rows := [][]string{{"ROUND", "NODES", "LASTED", "ENDED BECAUSE"}}
	for _, e := range history {
		rows = append(rows, []string{fmt.Sprint(e.Round), fmt.Sprint(e.Nodes), clikit.Elapsed(e.LastedMs), e.Summary})
	}
	return rows
}

// printLastLines quotes the rank that was first to fail in the latest round that has one.
func printLastLines(cmd *cobra.Command, history []runview.Ending) error {
	for _, e := range slices.Backward(history) {
		if len(e.Failures) > 0 && e.Failures[0].LastLines != "" {
			const margin = "\n  | "
			lines := strings.ReplaceAll(safetext.Lines(e.Failures[0].LastLines), "\n", margin)
			return clikit.PrintLine(cmd,
				"\nThe last lines of rank %d in round %d:%s%s", e.Failures[0].Rank, e.Round, margin, lines)
		}
	}
	return nil
}

func nodeRange(run runview.Run) string {
	if run.MinNodes == run.MaxNodes {
		return fmt.Sprint(run.MaxNodes)
	}
	return fmt.Sprint(run.MinNodes, ":", run.MaxNodes)
}
