package jobs

import (
	"context"
	"fmt"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
	pb "github.com/muster/muster/proto/muster/v1"
)

func NewTeamCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:   "team",
		Short: "Show and cap the GPUs that each team's jobs hold",
		Example: `  muster team cap vision 32
  muster team list`,
	}, clikit.NewQuery("list", "List the teams that have a cap or hold GPUs", "muster team list",
		(*client.Client).Teams, printTeams), newTeamCapCommand())
}

func printTeams(cmd *cobra.Command, teams []*pb.Team) error {
	rows := [][]string{{"TEAM", "GPUS IN USE", "CAP"}}
	var shown []clikit.RawJSON
	for _, team := range teams {
		shown = append(shown, clikit.RawJSON{Message: team})
		limit := "none"
		if team.GpuCap != nil {
			limit = fmt.Sprint(team.GetGpuCap())
		}
		rows = append(rows, []string{team.GetName(), fmt.Sprint(team.GetGpusInUse()), limit})
	}
	return clikit.PrintList(cmd, shown, rows, "no team has a cap or holds GPUs")
}

func newTeamCapCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "cap TEAM GPUS|none",
		Short: "Limit the GPUs that a team's jobs hold at once",
		Long: `Limit the GPUs that a team's jobs hold at once. No running job is stopped.
Jobs that name no team belong to "default".`,
		Example: `  muster team cap vision 32
  muster team cap vision none`,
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
