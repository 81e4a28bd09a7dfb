package operator

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
)

// accessCommand returns a command that takes one argument for each word of use after the first. known has the
// completion source of each argument that names an existing user or role.
func accessCommand(use, short, example string, known ...clikit.NameSource) (*cobra.Command, *clikit.ClientFlags) {
	count := len(strings.Fields(use)) - 1
	cmd := &cobra.Command{Use: use, Short: short, Example: "  " + example, Args: cmdtree.Args(count, count)}
	flags := clikit.AddClientFlags(cmd, clikit.DefaultTimeout)
	flags.CompleteArgs(cmd, known...)
	return cmd, flags
}

// accessChange is accessCommand for one that has no flags of its own and prints nothing.
func accessChange(use, short, example string, action clikit.ClientAction, known ...clikit.NameSource) *cobra.Command {
	cmd, flags := accessCommand(use, short, example, known...)
	clikit.HideJSON(cmd)
	cmd.RunE = flags.Run(action)
	return cmd
}

func NewAuthCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:     "auth",
		Short:   "Turn authentication on or off, or get a token",
		Example: "  muster user add root --role root\n  muster auth enable",
	},
		accessChange("enable", "Require authentication; the user root must hold the role root", "muster auth enable",
			func(ctx context.Context, c *client.Client, _ []string) error { return c.EnableAuth(ctx) }),
		accessChange("disable", "Let anyone do anything; users and roles are kept", "muster auth disable --user root",
			func(ctx context.Context, c *client.Client, _ []string) error { return c.DisableAuth(ctx) }),
		newAuthStatusCommand(), newAuthTokenCommand(),
	)
}

func newAuthStatusCommand() *cobra.Command {
	cmd, flags := accessCommand("status", "Say whether authentication is on", "muster auth status")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) error {
		switch enabled, err := c.AuthEnabled(ctx); {
		case err != nil:
			return err
		case flags.JSON:
			return clikit.PrintJSON(cmd, map[string]bool{"enabled": enabled})
		case enabled:
			return clikit.PrintLine(cmd, "on")
		}
		return clikit.PrintLine(cmd, "off")
	})
	return cmd
}

func newAuthTokenCommand() *cobra.Command {
	cmd, flags := accessCommand("token", "Log in, and print a token for MUSTER_TOKEN, curl or grpcurl",
		"export MUSTER_TOKEN=$(muster auth token --user ana)")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, _ []string) (err error) {
		login := *flags.Login
		if login.User == "" {
			return cmdtree.Usagef(cmd, "name the token's user with --user")
		}
		if login.PasswordFile != "" {
			if login.Password, err = clikit.ReadText(login.PasswordFile); err != nil {
				return err
			}
		}
		switch token, err := c.Login(ctx, login.User, strings.TrimRight(login.Password, "\r\n")); {
		case err != nil:
			return err
		case flags.JSON:
			return clikit.PrintJSON(cmd, map[string]string{"token": token})
		default:
			return clikit.PrintLine(cmd, "%s", token)
		}
	})
	return cmd
}
