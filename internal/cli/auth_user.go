package cli

import (
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	pb "github.com/muster/muster/proto/muster/v1"
)

func newUserCommand() *cobra.Command {
	return accessGroup("user", "Manage users and the roles that they hold",
		"  muster user add ana --role vision\n  muster user list",
		newUserAddCommand(), newUserPasswdCommand(),
		accessChange("delete USER", "Delete a user, which ends the user's tokens and watches", "muster user delete ana",
			func(ctx context.Context, c *client.Client, args []string) error { return c.DeleteUser(ctx, args[0]) }),
		accessChange("grant USER ROLE", "Give a user a role", "muster user grant ana vision",
			func(ctx context.Context, c *client.Client, args []string) error {
				return c.GrantRole(ctx, args[0], args[1])
			}),
		accessChange("revoke USER ROLE", "Take a role from a user", "muster user revoke ana vision",
			func(ctx context.Context, c *client.Client, args []string) error {
				return c.RevokeRole(ctx, args[0], args[1])
			}),
		newUserListCommand(), newUserShowCommand(),
	)
}

func newUserAddCommand() *cobra.Command {
	cmd, flags := accessCommand("add USER", "Add a user", "muster user add ana --role vision --new-password-file ana.password")
	chosen := addNewPasswordFlags(cmd)
	roles := cmd.Flags().StringSlice("role", nil, "also give the user these `roles`")
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, args []string) error {
		if err := c.AddUser(ctx, args[0], chosen.password); err != nil {
			return err
		}
		for _, role := range *roles {
			if err := c.GrantRole(ctx, args[0], role); err != nil {
				return fmt.Errorf("the user was added, but not given every role: %w; go on with 'muster user grant'", err)
			}
		}
		return nil
	})
	return cmd
}

func newUserPasswdCommand() *cobra.Command {
	cmd, flags := accessCommand("passwd USER", "Change a user's password, which ends the user's tokens", "muster user passwd ana")
	chosen := addNewPasswordFlags(cmd)
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, args []string) error {
		return c.SetPassword(ctx, args[0], chosen.password)
	})
	return cmd
}

func newUserListCommand() *cobra.Command {
	cmd, flags := accessCommand("list", "List the users", "muster user list")
	cmd.Aliases = []string{"ls"}
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, _ []string) error {
		users, err := c.Users(ctx)
		if err != nil {
			return err
		}
		return printUsers(cmd, flags.json, users...)
	})
	return cmd
}

func newUserShowCommand() *cobra.Command {
	cmd, flags := accessCommand("show USER", "Show a user's roles", "muster user show ana")
	cmd.RunE = flags.run(func(ctx context.Context, c *client.Client, args []string) error {
		user, err := c.User(ctx, args[0])
		if err != nil {
			return err
		}
		return printUsers(cmd, flags.json, user)
	})
	return cmd
}

func printUsers(cmd *cobra.Command, asJSON bool, users ...*pb.User) error {
	rows := [][]string{{"USER", "PASSWORD", "ROLES"}}
	for _, user := range users {
		password := "yes"
		if user.GetNoPassword() {
			password = "no"
		}
		if !asJSON {
			rows = append(rows, []string{user.GetName(), password, strings.Join(user.GetRoles(), ", ")})
		} else if err := printJSON(cmd, map[string]any{
			"name": user.GetName(), "password": !user.GetNoPassword(), "roles": append([]string{}, user.GetRoles()...),
		}); err != nil {
			return err
		}
	}
	if asJSON {
		return nil
	}
	return printTable(cmd, rows)
}
