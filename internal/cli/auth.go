package cli

import (
	"context"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/util/cmdtree"
)

// accessCommand returns a command that takes as many arguments as use has words after
// the first. known completes those that name something that exists.
func accessCommand(use, short, example string, known ...nameSource) (*cobra.Command, *clientFlags) {
	count := len(strings.Fields(use)) - 1
	cmd := &cobra.Command{Use: use, Short: short, Example: "  " + example, Args: cmdtree.Args(count, count)}
	flags := addClientFlags(cmd, defaultTimeout)
	flags.completeArgs(cmd, known...)
	return cmd, flags
}

// accessChange is accessCommand for one that has no flags of its own and prints nothing.
func accessChange(use, short, example string, action clientAction, known ...nameSource) *cobra.Command {
	cmd, flags := accessCommand(use, short, example, known...)
	hideJSON(cmd)
	cmd.RunE = flags.run(action)
	return cmd
}

func newAuthCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:     "auth",
		Short:   "Turn authentication on or off, or get a token",
		Example: "  muster user add root --role root\n  muster auth enable",
	},
		accessChange("enable", "Refuse all but users from now on; the user root must hold the role root", "muster auth enable",
			func(ctx context.Context, c *client.Client, _ []string) error { return c.EnableAuth(ctx) }),
		accessChange("disable", "Let anyone do anything; users and roles are kept", "muster auth disable --user root",
			func(ctx context.Context, c *client.Client, _ []string) error { return c.DisableAuth(ctx) }),
		newAuthStatusCommand(), newAuthTokenCommand(),
	)
}

func newAuthStatusCommand() *cobra.Command {
	cmd, flags := accessCommand("status", "Say whether authentication is on", "muster auth status")
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, _ []string) error {
		switch enabled, err := c.AuthEnabled(ctx); {
		case err != nil:
			return err
		case flags.json:
			return printJSON(cmd, map[string]bool{"enabled": enabled})
		case enabled:
			return printLine(cmd, "on")
		}
		return printLine(cmd, "off")
	})
	return cmd
}

func newAuthTokenCommand() *cobra.Command {
	cmd, flags := accessCommand("token", "Log in, and print a token for MUSTER_TOKEN, curl or grpcurl",
		"export MUSTER_TOKEN=$(muster auth token --user ana)")
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, _ []string) (err error) {
		login := *flags.login
		if login.User == "" {
			return cmdtree.Usagef(cmd, "say whose token, with --user")
		}
		if login.PasswordFile != "" {
			if login.Password, err = readText(login.PasswordFile); err != nil {
				return err
			}
		}
		switch token, err := c.Login(ctx, login.User, strings.TrimRight(login.Password, "\r\n")); {
		case err != nil:
			return err
		case flags.json:
			return printJSON(cmd, map[string]string{"token": token})
		default:
			return printLine(cmd, "%s", token)
		}
	})
	return cmd
}
