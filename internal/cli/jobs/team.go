package jobs

import (
	"context"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
)

func NewTeamCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:   "team",
		Short: "Show and cap the GPUs that each team's jobs hold",
		Example: `  muster team cap vision 32
  muster team list`,
	}, newTeamListCommand(), newTeamCapCommand())
}

func newTeamListCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List the teams that have a cap or hold GPUs",
		Example: "  muster team list",
		Args:    cmdtree.Args(0, 0),
	}
	flags := clikit.AddClientFlags(cmd, clikit.DefaultTimeout)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) error {
		teams, err := c.Teams(ctx)
		if err != nil {
			return err
		}
		rows := [][]string{{"TEAM", "GPUS IN USE", "CAP"}}
		for _, team := range teams {
			if flags.JSON {
				if err := clikit.PrintJSON(cmd, clikit.RawJSON{Message: team}); err != nil {
					return err
				}
			}
			limit := "none"
			if team.GpuCap != nil {
				limit = fmt.Sprint(team.GetGpuCap())
			}
			rows = append(rows, []string{team.GetName(), fmt.Sprint(team.GetGpusInUse()), limit})
		}
		switch {
		case len(teams) == 0:
			clikit.Notef(cmd, "no team has a cap or holds GPUs")
		case !flags.JSON:
			return clikit.PrintTable(cmd, rows)
		}
		return nil
	})
	return cmd
}

func newTeamCapCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cap TEAM GPUS|none",
		Short: "Limit the GPUs that a team's jobs hold at once",
		Long: `Limit the GPUs that a team's jobs hold at once. No running job is stopped.
Jobs that name no team belong to "default".`,
		Example: `  muster team cap vision 32
  muster team cap vision none`,
		Args: cmdtree.Args(2, 2),
	}
	flags := clikit.AddClientFlags(cmd, clikit.DefaultTimeout)
	clikit.HideJSON(cmd)
	cmd.ValidArgsFunction = cmdtree.Positions(flags.Complete(clikit.TeamNames), cmdtree.Words("none"))
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		if args[1] == "none" {
			return c.RemoveTeamCap(ctx, args[0])
		}
		gpus, err := strconv.ParseUint(args[1], 10, 32)
		if err != nil {
			return cmdtree.Usagef(cmd, `%q is neither a number of GPUs nor "none"`, args[1])
		}
		return c.SetTeamCap(ctx, args[0], uint32(gpus))
	})
	return cmd
}
