package operator

import (
	"context"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
)

func NewAuthCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:     "auth",
		Short:   "Turn authentication on or off, or get a token",
		Example: "  muster user add root --role root\n  muster auth enable",
	},
		clikit.NewChange("enable", "Require authentication; the user root must hold the role root",
			"muster auth enable",
			func(ctx context.Context, c *client.Client, _ []string) error { return c.EnableAuth(ctx) }),
		clikit.NewChange("disable", "Let anyone do anything; users and roles are kept",
			"muster auth disable --user root",
			func(ctx context.Context, c *client.Client, _ []string) error { return c.DisableAuth(ctx) }),
		clikit.NewQuery("status", "Say whether authentication is on", "muster auth status",
			(*client.Client).AuthEnabled, printAuthStatus),
		newAuthTokenCommand(),
	)
}

func printAuthStatus(cmd *cobra.Command, enabled bool) error {
	state := "off"
	if enabled {
		state = "on"
	}
	return clikit.PrintResult(cmd, map[string]bool{"enabled": enabled}, "%s", state)
}

func newAuthTokenCommand() *cobra.Command {
	cmd, flags := clikit.NewCommand("token", "Log in, and print a token for MUSTER_TOKEN, curl or grpcurl",
		"export MUSTER_TOKEN=$(muster auth token --user ana)")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) (err error) {
		login := *flags.Login
		if login.User == "" {
			return cmdtree.Usagef(cmd, "name the token's user with --user")
		}
		if login.PasswordFile != "" {
			if login.Password, err = clikit.ReadPassword(login.PasswordFile); err != nil {
				return err
			}
		}
		token, err := c.Login(ctx, login.User, login.Password)
		if err != nil {
			return err
		}
		return clikit.PrintResult(cmd, map[string]string{"token": token}, "%s", token)
	})
	return cmd
}
