package operator

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/security/auth"
	"github.com/muster/muster/internal/util/cmdtree"
	"github.com/muster/muster/internal/util/safetext"
	pb "github.com/muster/muster/proto/muster/v1"
)

func NewUserCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:     "user",
		Short:   "Manage users and the roles that they hold",
		Example: "  muster user add ana --role vision\n  muster user list",
	},
		newUserAddCommand(), newUserPasswdCommand(),
		clikit.NewChange("delete USER", "Delete a user, which ends the user's tokens and watches",
			"muster user delete ana",
			func(ctx context.Context, c *client.Client, args []string) error { return c.DeleteUser(ctx, args[0]) },
			clikit.UserNames),
		clikit.NewChange("grant USER ROLE", "Give a user a role", "muster user grant ana vision",
			func(ctx context.Context, c *client.Client, args []string) error {
				return c.GrantRole(ctx, args[0], args[1])
			}, clikit.UserNames, clikit.RoleNames),
		clikit.NewChange("revoke USER ROLE", "Take a role from a user", "muster user revoke ana vision",
			func(ctx context.Context, c *client.Client, args []string) error {
				return c.RevokeRole(ctx, args[0], args[1])
			}, clikit.UserNames, clikit.RoleNames),
		clikit.NewQuery("list", "List the users", "muster user list", (*client.Client).Users, printUsers),
		newUserShowCommand(),
	)
}

func newUserAddCommand() *cobra.Command {
	cmd, flags := clikit.NewCommand("add USER", "Add a user",
		"muster user add ana --role vision --new-password-file ana.password")
	clikit.HideJSON(cmd)
	chosen := addNewPasswordFlags(cmd)
	roles := cmd.Flags().StringSlice("role", nil, "also give the user these comma-separated `roles`")
	cmdtree.CompleteFlag(cmd, "role", cmdtree.List(flags.Complete(clikit.RoleNames)))
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		if err := c.AddUser(ctx, args[0], chosen.password); err != nil {
			return err
		}
		for _, role := range *roles {
			if err := c.GrantRole(ctx, args[0], role); err != nil {
				return fmt.Errorf("the user was added, but not given every role: %w; go on with 'muster user grant'",
					err)
			}
		}
		return nil
	})
	return cmd
}

func newUserPasswdCommand() *cobra.Command {
	cmd, flags := clikit.NewCommand("passwd USER", "Change a user's password, which ends the user's tokens",
		"muster user passwd ana", clikit.UserNames)
	clikit.HideJSON(cmd)
	chosen := addNewPasswordFlags(cmd)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		return c.SetPassword(ctx, args[0], chosen.password)
	})
	return cmd
}

func newUserShowCommand() *cobra.Command {
	cmd, flags := clikit.NewCommand("show USER", "Show a user's roles", "muster user show ana", clikit.UserNames)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		user, err := c.User(ctx, args[0])
		if err != nil {
			return err
		}
		return printUsers(cmd, []*pb.User{user})
	})
	return cmd
}

func printUsers(cmd *cobra.Command, users []*pb.User) error {
	rows := [][]string{{"USER", "PASSWORD", "ROLES"}}
	var items []map[string]any
	for _, user := range users {
		password := "yes"
		if user.GetNoPassword() {
			password = "no"
		}
		rows = append(rows, []string{user.GetName(), password, strings.Join(user.GetRoles(), ", ")})
		items = append(items, map[string]any{
			"name": user.GetName(), "has_password": !user.GetNoPassword(),
			"roles": append([]string{}, user.GetRoles()...),
		})
	}
	return clikit.PrintList(cmd, items, rows, "")
}

// newPasswordFlags say what a user's password is to be.
type newPasswordFlags struct {
	file     string
	none     bool
	password string
}

// addNewPasswordFlags has the password read before the command's timeout starts.
func addNewPasswordFlags(cmd *cobra.Command) *newPasswordFlags {
	f := &newPasswordFlags{}
	cmd.Flags().StringVar(&f.file, "new-password-file", "",
		"the `file` with the new password (default: ask, or read stdin if it is not a terminal)")
	cmd.Flags().BoolVar(&f.none, "no-password", false, "authenticate the user by a client certificate alone")
	cmdtree.Exclusive(cmd, "new-password-file", "no-password")
	cmd.PreRunE = func(cmd *cobra.Command, args []string) (err error) {
		if strings.Contains(args[0], ":") {
			return cmdtree.Usagef(cmd, "anyone on this host can read a command line: give only the name, and the "+
				"password in --new-password-file or on stdin")
		}
		if f.none {
			return nil
		}
		if f.password, err = f.read(cmd, args[0]); err == nil && f.password == "" {
			return cmdtree.Usagef(cmd, "the new password is empty; for a user without one, give --no-password")
		}
		return err
	}
	return f
}

func (f *newPasswordFlags) read(cmd *cobra.Command, user string) (string, error) {
	if f.file != "" {
		return clikit.ReadPassword(f.file)
	}
	terminal, ok := cmd.InOrStdin().(*os.File)
	if !ok || !term.IsTerminal(int(terminal.Fd())) {
		text, err := io.ReadAll(io.LimitReader(cmd.InOrStdin(), 2*auth.MaxPasswordBytes))
		return strings.TrimRight(strings.TrimPrefix(string(text), "\ufeff"), "\r\n"), err
	}
	first, err := clikit.AskPassword(terminal, cmd.ErrOrStderr(), "New password for "+safetext.Cell(user))
	if err != nil {
		return "", err
	}
	second, err := clikit.AskPassword(terminal, cmd.ErrOrStderr(), "Once more")
	if err == nil && second != first {
		err = errors.New("the two passwords differ")
	}
	return first, err
}
