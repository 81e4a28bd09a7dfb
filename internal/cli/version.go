package cli

import (
	"github.com/spf13/cobra"

	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/version"
)

func newVersionCommand() *cobra.Command {
	cmd := &cobra.Command{
		Use:   "version",
		Short: "Print this program's version, commit and platform",
		Example: `  muster version
  muster version --json`,
	}
	asJSON := cmd.Flags().Bool("json", false, clikit.JsonUsage)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		if *asJSON {
			return clikit.PrintJSON(cmd, version.Current())
		}
		return clikit.PrintLine(cmd, "muster %s", version.Current())
	}
	return cmd
}
