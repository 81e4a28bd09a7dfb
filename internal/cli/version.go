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
	clikit.AddJSONFlag(cmd)
	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		return clikit.PrintResult(cmd, version.Current(), "muster %s", version.Current())
	}
	return cmd
}
