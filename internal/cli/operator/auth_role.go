package operator

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/muster/muster/client"
	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/cli/clikit"
	"github.com/muster/muster/internal/util/cmdtree"
	pb "github.com/muster/muster/proto/muster/v1"
)

const permissionsHelp = `A permission is one of:

  read|write|readwrite PATH   what --prefix PATH reaches: the keys that begin with
                              PATH/, and the queues, barriers and runs among them.
                              "" is the whole keyspace.
  jobs TEAM                   submit, see and stop the team's jobs, and so run code
  agent                       run 'muster agent'
  nodes                       drain and resume nodes, and see and stop every job`

func NewRoleCommand() *cobra.Command {
	return cmdtree.Group(&cobra.Command{
		Use:     "role",
		Short:   "Manage roles and their permissions",
		Example: "  muster role add vision\n  muster role grant vision readwrite vision",
	},
		clikit.NewChange("add ROLE", "Add a role, with no permissions yet", "muster role add vision",
			func(ctx context.Context, c *client.Client, args []string) error { return c.AddRole(ctx, args[0]) }),
		clikit.NewChange("delete ROLE", "Delete a role, and take it from every user", "muster role delete vision",
			func(ctx context.Context, c *client.Client, args []string) error { return c.DeleteRole(ctx, args[0]) },
			clikit.RoleNames),
		newPermissionCommand("grant", "Give a role a permission", (*client.Client).GrantPermission),
		newPermissionCommand("revoke",
			"Take a permission from a role; on keys, both reading and writing", (*client.Client).RevokePermission),
		clikit.NewQuery("list", "List the roles and their permissions", "muster role list",
			(*client.Client).Roles, printRoles),
		newRoleShowCommand(),
	)
}

func newPermissionCommand(
	verb, short string, change func(*client.Client, context.Context, string, *pb.Permission) error,
) *cobra.Command {
	cmd := &cobra.Command{
		Use:   verb + " ROLE PERMISSION [PATH|TEAM]",
		Short: short,
		Long:  short + ".\n\n" + permissionsHelp,
		Example: fmt.Sprintf(`  muster role %[1]s vision readwrite vision
  muster role %[1]s vision read config/dataset --exact
  muster role %[1]s vision jobs vision`, verb),
		Args: cmdtree.Args(2, 3),
	}
	flags := clikit.AddClientFlags(cmd, clikit.DefaultTimeout)
	clikit.HideJSON(cmd)
	cmd.ValidArgsFunction = cmdtree.Positions(
		flags.Complete(clikit.RoleNames), cmdtree.Words("read", "write", "readwrite", "jobs", "agent", "nodes"),
		func(cmd *cobra.Command, args []string, typed string) ([]string, cobra.ShellCompDirective) {
			switch args[1] {
			case "agent", "nodes":
				return cmdtree.Nothing(cmd, args, typed)
			case "jobs":
				return flags.Complete(clikit.TeamNames)(cmd, args, typed)
			}
			return flags.Complete(clikit.KeyPaths)(cmd, args, typed)
		})
	exact := cmd.Flags().Bool("exact", false, "PATH is one key")
	end := cmd.Flags().String("end", "", "PATH is the first key of a range that stops short of this `key`")
	cmdtree.Exclusive(cmd, "exact", "end")
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		permission, err := parsePermission(args[1], args[2:], *exact, *end)
		if err != nil {
			return cmdtree.Usagef(cmd, "%w", err)
		}
		return change(c, ctx, args[0], permission)
	})
	return cmd
}

func kindName(kind pb.Permission_Kind) string {
	return strings.ToLower(strings.TrimPrefix(kind.String(), "KIND_"))
}

func parsePermission(name string, subject []string, exact bool, end string) (*pb.Permission, error) {
	p := &pb.Permission{Kind: pb.Permission_Kind(pb.Permission_Kind_value["KIND_"+strings.ToUpper(name)])}
	switch bare := p.GetKind() == pb.Permission_KIND_AGENT || p.GetKind() == pb.Permission_KIND_NODES; {
	case !bare && !p.OnKeys() && p.GetKind() != pb.Permission_KIND_JOBS:
		return nil, fmt.Errorf("there is no permission %q: give read, write, readwrite, jobs, agent or nodes", name)
	case !p.OnKeys() && (exact || end != ""):
		return nil, errors.New("--exact and --end are for permissions on keys")
	case bare && len(subject) > 0:
		return nil, fmt.Errorf("the permission %s takes no path or team", name)
	case bare:
	case len(subject) == 0 && p.OnKeys():
		return nil, fmt.Errorf("the permission %s needs a path", name)
	case len(subject) == 0:
		return nil, errors.New("the permission jobs needs a team; jobs that name none belong to \"default\"")
	case !p.OnKeys():
		p.Team = subject[0]
	case exact || end != "":
		p.Key, p.End = []byte(subject[0]), []byte(end)
	case subject[0] == "/": // not the whole keyspace
		p.Key, p.End = []byte("/"), keyrange.End([]byte("/"))
	default:
		p = client.PrefixPermission(p.GetKind(), strings.TrimSuffix(subject[0], "/"))
	}
	return p, nil
}

func newRoleShowCommand() *cobra.Command {
	cmd, flags := clikit.NewCommand("show ROLE", "Show a role's permissions",
		"muster role show vision", clikit.RoleNames)
	cmd.RunE = flags.Run(func(ctx context.Context, c *client.Client, args []string) error {
		role, err := c.Role(ctx, args[0])
		if err != nil {
			return err
		}
		return printRoles(cmd, []*pb.Role{role})
	})
	return cmd
}

func printRoles(cmd *cobra.Command, roles []*pb.Role) error {
	type permission struct {
		Kind      string  `json:"kind"`
		Key       *string `json:"key,omitempty"`
		KeyBase64 []byte  `json:"key_base64,omitempty"`
		End       *string `json:"end,omitempty"`
		EndBase64 []byte  `json:"end_base64,omitempty"`
		Team      string  `json:"team,omitempty"`
	}
	rows := [][]string{{"ROLE", "PERMISSION", "ON"}}
	var items []map[string]any
	for _, role := range roles {
		permissions := []permission{}
		for _, p := range role.GetPermissions() {
			shown := permission{Kind: kindName(p.GetKind()), Team: p.GetTeam()}
			if len(p.GetKey()) > 0 {
				shown.Key, shown.KeyBase64 = clikit.TextOrBytes(p.GetKey())
			}
			if len(p.GetEnd()) > 0 {
				shown.End, shown.EndBase64 = clikit.TextOrBytes(p.GetEnd())
			}
			permissions = append(permissions, shown)
			rows = append(rows, []string{role.GetName(), kindName(p.GetKind()), subjectOf(p)})
		}
		if role.GetName() == "root" {
			rows = append(rows, []string{role.GetName(), "all"})
		} else if len(permissions) == 0 {
			rows = append(rows, []string{role.GetName(), "none"})
		}
		items = append(items, map[string]any{"name": role.GetName(), "permissions": permissions})
	}
	return clikit.PrintList(cmd, items, rows, "")
}

func subjectOf(p *pb.Permission) string {
	switch keys := keyrange.Scope("").Range(p.GetKey(), p.GetEnd()); {
	case p.GetTeam() != "":
		return "team " + p.GetTeam()
	case !p.OnKeys():
		return ""
	case keys.Single:
		return "the key " + keys.Start
	case keys.Start == "\x00" && keys.End == "":
		return "every key"
	case keys.IsPrefix():
		return keys.Start + "*"
	case keys.End == "":
		return "from " + keys.Start + " on"
	default:
		return "from " + keys.Start + " to before " + keys.End
	}
}
