package registry

import (
	"cmp"
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/registry/trial"
	"github.com/muster/muster/internal/util/cmdtree"
	pb "github.com/muster/muster/proto/muster/v1"
)

func NewTrialCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:     "trial",
		Short:   "Inspect and clear AReaL's trials",
		Example: "  muster trial list\n  muster trial show alice/ppo/trial1",
	}, newTrialListCommand(), newTrialShowCommand(), newTrialClearCommand())
}

func newTrialListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list [USER[/EXPERIMENT]]",
		Short:   "List trials, with how many of their workers and servers are alive",
		Example: "  muster trial list\n  muster trial list alice/ppo",
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout, clikit.TrialNames)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		names, err := trial.List(ctx, c, strings.TrimSuffix(strings.Join(args, ""), "/"))
		if err != nil {
			return err
		}
		var trials []*trial.Trial
		for _, name := range names {
			t, err := trial.Read(ctx, c, name)
			if err == nil {
				trials = append(trials, t)
			} else if pb.AsError(err).GetCode() != pb.Code_CODE_NOT_FOUND { // cleared meanwhile
				return err
			}
		}
		return printTrials(cmd, trials)
	})
	return cmd
}

func printTrials(cmd *cobra.Command, trials []*trial.Trial) error {
	rows := [][]string{{"TRIAL", "STATUS", "WORKERS", "GENERATION SERVERS"}}
	for _, t := range trials {
		workers, servers := map[trial.Liveness]int{}, map[trial.Liveness]int{}
		for _, w := range t.Workers {
			workers[w.Liveness]++
		}
		for _, server := range t.GenServers {
			servers[server.Liveness]++
		}
		status := "-"
		if t.Status != nil {
			status = t.Status.Value
			if t.Status.Liveness == trial.Lost {
				status = "LOST (was " + status + ")"
			}
		}
		rows = append(rows, []string{string(t.Name), status, livenessTally(workers), livenessTally(servers)})
	}
	return clikit.PrintList(cmd, trials, rows, "there are no trials")
}

func livenessTally(counts map[trial.Liveness]int) string {
	var parts []string
	add := func(liveness trial.Liveness, label string) {
		if counts[liveness] > 0 {
			parts = append(parts, fmt.Sprint(counts[liveness], " ", label))
		}
	}
	add(trial.Live, "live")
	add(trial.Lost, "LOST")
	add(trial.Unleased, "with no lease")
	return cmp.Or(strings.Join(parts, ", "), "-")
}

func newTrialShowCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "show USER/EXPERIMENT/TRIAL",
		Short: "Show a trial's status, workers, generation servers and model versions",
		Example: "  muster trial show alice/ppo/trial1\n  muster trial show --json alice/ppo/trial1 | jq '.workers[] " +
			"| select(.liveness == \"lost\")'",
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout, clikit.TrialNames)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		name, err := trial.ParseName(args[0])
		if err != nil {
			return err
		}
		t, err := trial.Read(ctx, c, name)
		if err != nil {
			return err
		}
		return printTrial(cmd, t, keyrange.Join(c.Prefix(), string(name)))
	})
	return cmd
}

func printTrial(cmd *cobra.Command, t *trial.Trial, path string) error {
	workers := [][]string{{"WORKER", "STATUS", "ADDRESS", "LEASE"}}
	for _, w := range t.Workers {
		status := cmp.Or(w.Status, "-")
		if w.LastStatus != "" {
			status += " (was " + w.LastStatus + ")"
		}
		workers = append(workers, []string{
			cmp.Or(w.Name, "-"), status, cmp.Or(w.Address, "-"), describeLiveness(w.Liveness, w.LostAt),
		})
	}
	return clikit.PrintDetails(cmd, t, clikit.WithTables(trialSummary(t, path), workers,
		entryRows("GENERATION SERVER", "ADDRESS", t.GenServers),
		entryRows("MODEL", "VERSION", t.ModelVersions),
		entryRows("OTHER LOST KEY", "LAST VALUE", t.OtherLost),
	))
}

func trialSummary(t *trial.Trial, path string) [][]string {
	rows := [][]string{{"Trial", string(t.Name)}, {"Registered", t.Registered}}
	add := func(label string, entry *trial.Entry) {
		if entry != nil {
			rows = append(rows, []string{
				label, entry.Value + " (" + describeLiveness(entry.Liveness, entry.LostAt) + ")",
			})
		}
	}
	add("Status", t.Status)
	add("Training samples", t.TrainingSamples)
	// These notices are meant to expire, so their lease says nothing of health.
	if update := t.WeightUpdate; update != nil {
		saved := update.Value
		if seconds, err := strconv.ParseFloat(saved, 64); err == nil {
			saved = time.Unix(int64(seconds), 0).Format(time.RFC3339)
		}
		rows = append(rows, []string{"Weights on disk", "version " + update.Name + ", saved " + saved})
	}
	if t.OtherKeys > 0 {
		rows = append(rows, []string{
			"Other keys", fmt.Sprintf("%d; 'muster ls' lists them below %s", t.OtherKeys, path),
		})
	}
	return rows
}

func entryRows(nameTitle, valueTitle string, entries []trial.Entry) [][]string {
	rows := [][]string{{nameTitle, valueTitle, "LEASE"}}
	for _, entry := range entries {
		rows = append(rows, []string{
			cmp.Or(entry.Name, "-"), entry.Value, describeLiveness(entry.Liveness, entry.LostAt),
		})
	}
	return rows
}

func describeLiveness(liveness trial.Liveness, lostAt time.Time) string {
	switch liveness {
	case trial.Live:
		return "live"
	case trial.Lost:
		return fmt.Sprintf("LOST at %s, %v ago",
			lostAt.Local().Format(time.RFC3339), max(time.Since(lostAt), 0).Round(time.Second))
	default:
		return "no lease, may be stale"
	}
}

func newTrialClearCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "clear USER/EXPERIMENT/TRIAL",
		Short: "Delete a trial's keys",
		Long: `Delete a trial's keys in one revision, forget its lost workers, and print the number of keys.
Clearing trial1 never touches trial10.`,
		Example: "  muster trial clear alice/ppo/trial1",
	}
	flags := clikit.AddKeyFlags(cmd, clikit.DefaultTimeout, clikit.TrialNames)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		name, err := trial.ParseName(args[0])
		if err != nil {
			return err
		}
		deleted, leased, err := trial.Clear(ctx, c, name)
		if err != nil {
			return err
		}
		if leased > 0 {
			clikit.Notef(cmd,
				"%d of the keys had a live lease; a worker that is still running may write its own again", leased)
		}
		return clikit.PrintNumber(cmd, "deleted", deleted)
	})
	return cmd
}
