package client

import (
	"context"

	"github.com/muster/muster/internal/api/keyrange"
	"github.com/muster/muster/internal/security/auth"
	pb "github.com/muster/muster/proto/muster/v1"
)

func (c *Client) queryAuth(ctx context.Context, q *pb.AuthQuery) (*pb.AuthResult, error) {
	response, err := c.Do(ctx, auth.Query(q))
	return response.GetAuth(), err
}

func (c *Client) changeAuth(ctx context.Context, cmd *pb.AuthCommand) error {
	_, err := c.Do(ctx, auth.Command(cmd))
	return err
}

// AuthEnabled reports whether authentication is on. Anyone may ask.
func (c *Client) AuthEnabled(ctx context.Context) (bool, error) {
	result, err := c.queryAuth(ctx, &pb.AuthQuery{})
	return result.GetEnabled(), err
}

// EnableAuth turns authentication on. The user "root" must hold the role "root".
func (c *Client) EnableAuth(ctx context.Context) error {
	return c.changeAuth(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_ENABLE})
}

// DisableAuth turns authentication off, and ends every token. Users and roles stay.
func (c *Client) DisableAuth(ctx context.Context) error {
	return c.changeAuth(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_DISABLE})
}

// AddUser adds a user with no roles. Only the password's hash leaves this process.
// With an empty password, the user is known by a client certificate alone.
func (c *Client) AddUser(ctx context.Context, user, password string) error {
	return c.changePassword(ctx, pb.AuthCommand_ACTION_ADD_USER, user, password)
}

// SetPassword replaces a user's password, as AddUser takes it, and ends the user's tokens.
func (c *Client) SetPassword(ctx context.Context, user, password string) error {
	return c.changePassword(ctx, pb.AuthCommand_ACTION_SET_PASSWORD, user, password)
}

func (c *Client) changePassword(ctx context.Context, action pb.AuthCommand_Action, user, password string) (err error) {
	cmd := &pb.AuthCommand{Action: action, User: user}
	if password != "" {
		if cmd.PasswordHash, err = auth.Hash(ctx, password); err != nil {
			return err
		}
	}
	return c.changeAuth(ctx, cmd)
}

// DeleteUser also ends the user's tokens, waits and watches.
func (c *Client) DeleteUser(ctx context.Context, user string) error {
	return c.changeAuth(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_DELETE_USER, User: user})
}

// User describes a user. Users may ask about themselves.
func (c *Client) User(ctx context.Context, user string) (*pb.User, error) {
	result, err := c.queryAuth(ctx, &pb.AuthQuery{Query: &pb.AuthQuery_User{User: user}})
	if err != nil {
		return nil, err
	}
	return result.GetUsers()[0], nil
}

// Users lists the users by name.
func (c *Client) Users(ctx context.Context) ([]*pb.User, error) {
	result, err := c.queryAuth(ctx, &pb.AuthQuery{Query: &pb.AuthQuery_ListUsers{ListUsers: true}})
	return result.GetUsers(), err
}

// GrantRole gives a user a role. The role "root" need not have been added.
func (c *Client) GrantRole(ctx context.Context, user, role string) error {
	return c.changeAuth(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_GRANT_ROLE, User: user, Role: role})
}

// RevokeRole takes a role from a user.
func (c *Client) RevokeRole(ctx context.Context, user, role string) error {
	return c.changeAuth(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_REVOKE_ROLE, User: user, Role: role})
}

// AddRole adds a role with no permissions.
func (c *Client) AddRole(ctx context.Context, role string) error {
	return c.changeAuth(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_ADD_ROLE, Role: role})
}

// DeleteRole also takes the role from every user.
func (c *Client) DeleteRole(ctx context.Context, role string) error {
	return c.changeAuth(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_DELETE_ROLE, Role: role})
}

// Role describes a role. Users may ask about their own.
func (c *Client) Role(ctx context.Context, role string) (*pb.Role, error) {
	result, err := c.queryAuth(ctx, &pb.AuthQuery{Query: &pb.AuthQuery_Role{Role: role}})
	if err != nil {
		return nil, err
	}
	return result.GetRoles()[0], nil
}

// Roles lists the roles by name.
func (c *Client) Roles(ctx context.Context) ([]*pb.Role, error) {
	result, err := c.queryAuth(ctx, &pb.AuthQuery{Query: &pb.AuthQuery_ListRoles{ListRoles: true}})
	return result.GetRoles(), err
}

// GrantPermission adds to a role. A permission's keys are whole: the view's prefix does not apply.
func (c *Client) GrantPermission(ctx context.Context, role string, p *pb.Permission) error {
	return c.changeAuth(ctx, &pb.AuthCommand{Action: pb.AuthCommand_ACTION_GRANT_PERMISSION, Role: role, Permission: p})
}

// RevokePermission takes a permission from a role, and ends the waits and watches that needed it.
func (c *Client) RevokePermission(ctx context.Context, role string, p *pb.Permission) error {
	return c.changeAuth(ctx, &pb.AuthCommand{
		Action: pb.AuthCommand_ACTION_REVOKE_PERMISSION, Role: role, Permission: p,
	})
}

// PrefixPermission covers what WithPrefix(prefix) can reach: the keys, queues,
// barriers and runs below it. The empty prefix is the whole keyspace.
func PrefixPermission(kind pb.Permission_Kind, prefix string) *pb.Permission {
	if prefix == "" {
		return &pb.Permission{Kind: kind, Key: []byte{0}, End: []byte(keyrange.ToEnd)}
	}
	start := []byte(keyrange.ScopeOf([]byte(prefix)))
	return &pb.Permission{Kind: kind, Key: start, End: keyrange.End(start)}
}
