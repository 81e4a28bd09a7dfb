package access

import (
	"bytes"
	"cmp"
	"slices"
	"strings"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	"github.com/muster/muster/fsm/checks"
	"github.com/muster/muster/internal/api/keyrange"
	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

const (
	maxUsers          = 1 << 14
	maxRoles          = 1 << 14
	maxRolesOfUser    = 1 << 10
	maxPermissions    = 1 << 12 // of one role
	maxNameBytes      = 256
	maxPermittedBytes = 4 << 10 // of a permission's key or end
)

// Apply runs an auth command. If it returns an error, nothing has changed.
func (t *Table) Apply(cmd *pb.AuthCommand) *pb.Error {
	t.revision++
	err := t.apply(cmd)
	if err != nil {
		t.revision--
	}
	return err
}

func (t *Table) apply(cmd *pb.AuthCommand) *pb.Error {
	if hash := cmd.GetPasswordHash(); len(hash) > 0 && !checks.IsBcryptHash(string(hash)) {
		return pb.Errorf(pb.Code_CODE_INVALID, "the password's hash must be by bcrypt, with a cost from 4 to 14")
	}
	switch cmd.GetAction() {
	case pb.AuthCommand_ACTION_ENABLE:
		return t.enable()
	case pb.AuthCommand_ACTION_DISABLE:
		t.enabled = false
		t.RevokeAllTokens()
		return nil
	case pb.AuthCommand_ACTION_ADD_USER:
		return t.addUser(cmd.GetUser(), cmd.GetPasswordHash())
	case pb.AuthCommand_ACTION_DELETE_USER:
		return t.deleteUser(cmd.GetUser())
	case pb.AuthCommand_ACTION_SET_PASSWORD:
		return t.setPassword(cmd.GetUser(), cmd.GetPasswordHash())
	case pb.AuthCommand_ACTION_GRANT_ROLE:
		return t.grantRole(cmd.GetUser(), cmd.GetRole())
	case pb.AuthCommand_ACTION_REVOKE_ROLE:
		return t.revokeRole(cmd.GetUser(), cmd.GetRole())
	case pb.AuthCommand_ACTION_ADD_ROLE:
		return t.addRole(cmd.GetRole())
	case pb.AuthCommand_ACTION_DELETE_ROLE:
		return t.deleteRole(cmd.GetRole())
	case pb.AuthCommand_ACTION_GRANT_PERMISSION:
		return t.grantPermission(cmd.GetRole(), cmd.GetPermission())
	case pb.AuthCommand_ACTION_REVOKE_PERMISSION:
		return t.revokePermission(cmd.GetRole(), cmd.GetPermission())
	}
	return pb.Errorf(pb.Code_CODE_INVALID, "the auth command has no action, or one that this version does not know")
}

func conflict(reason pb.AuthFailure, format string, args ...any) *pb.Error {
	return failure(pb.Code_CODE_CONFLICT, reason, format, args...)
}

func errRootNeeded() *pb.Error {
	return conflict(pb.AuthFailure_AUTH_FAILURE_ROOT_NEEDED,
		`while authentication is on, the user "root" must exist and hold the role "root"`)
}

func checkName(what, name string, empty pb.AuthFailure) *pb.Error {
	switch {
	case name == "":
		return failure(pb.Code_CODE_INVALID, empty, "the %s's name is empty", what)
	case len(name) > maxNameBytes || !utf8.ValidString(name) || strings.ContainsFunc(name, checks.IsControl):
		return pb.Errorf(pb.Code_CODE_INVALID, "a %s's name must be at most %d bytes of printable text",
			what, maxNameBytes)
	}
	return nil
}

func checkRoom(what string, count, limit int) *pb.Error {
	if count >= limit {
		return pb.Errorf(pb.Code_CODE_TOO_LARGE, "there are already %d %s, which is the limit", limit, what)
	}
	return nil
}

func (t *Table) enable() *pb.Error {
	switch root := t.users[Root]; {
	case root == nil:
		return conflict(pb.AuthFailure_AUTH_FAILURE_NO_ROOT_USER,
			`add the user "root" before turning authentication on`)
	case !root.holds(Root):
		return conflict(pb.AuthFailure_AUTH_FAILURE_NO_ROOT_ROLE,
			`grant the role "root" to the user "root" before turning authentication on`)
	}
	t.enabled = true
	return nil
}

func (t *Table) addUser(name string, hash []byte) *pb.Error {
	if t.users[name] != nil {
		return conflict(pb.AuthFailure_AUTH_FAILURE_USER_EXISTS, "the user %q already exists", name)
	}
	if err := cmp.Or(checkName("user", name, pb.AuthFailure_AUTH_FAILURE_EMPTY_USER),
		checkRoom("users", len(t.users), maxUsers)); err != nil {
		return err
	}
	t.users[name] = &user{record: &logpb.AccessRecord_User{
		Name: strings.Clone(name), Id: t.revision, PasswordRevision: t.revision, PasswordHash: bytes.Clone(hash),
	}}
	return nil
}

func (t *Table) deleteUser(name string) *pb.Error {
	if t.enabled && name == Root {
		return errRootNeeded()
	}
	u, err := t.findUser(name)
	if err == nil {
		t.dropTokens(u, len(u.tokens))
		delete(t.users, name)
	}
	return err
}

func (t *Table) setPassword(name string, hash []byte) *pb.Error {
	u, err := t.findUser(name)
	if err == nil {
		t.dropTokens(u, len(u.tokens))
		u.record = proto.CloneOf(u.record)
		u.record.PasswordHash, u.record.PasswordRevision = bytes.Clone(hash), t.revision
	}
	return err
}

func (t *Table) grantRole(name, role string) *pb.Error {
	u, err := t.findUser(name)
	if err == nil && role != Root { // the root role exists without being added
		_, err = t.findRole(role)
	}
	if err != nil || u.holds(role) {
		return err
	}
	if err := checkRoom("roles for this user", len(u.record.GetRoles()), maxRolesOfUser); err != nil {
		return err
	}
	u.record = proto.CloneOf(u.record)
	u.record.Roles = append(u.record.Roles, strings.Clone(role))
	slices.Sort(u.record.Roles)
	t.computeRights(u)
	return nil
}

func (t *Table) revokeRole(name, role string) *pb.Error {
	u, err := t.findUser(name)
	switch {
	case err != nil:
		return err
	case t.enabled && name == Root && role == Root:
		return errRootNeeded()
	case !u.holds(role):
		return failure(pb.Code_CODE_NOT_FOUND, pb.AuthFailure_AUTH_FAILURE_ROLE_NOT_HELD,
			"the user %q does not hold the role %.256q", name, role)
	}
	t.removeRoleFromUser(u, role)
	return nil
}

func (t *Table) removeRoleFromUser(u *user, role string) {
	u.record = proto.CloneOf(u.record)
	u.record.Roles = slices.DeleteFunc(u.record.Roles, func(held string) bool { return held == role })
	t.computeRights(u)
}

func (t *Table) addRole(name string) *pb.Error {
	if t.roles[name] != nil {
		return conflict(pb.AuthFailure_AUTH_FAILURE_ROLE_EXISTS, "the role %q already exists", name)
	}
	if err := cmp.Or(checkName("role", name, pb.AuthFailure_AUTH_FAILURE_EMPTY_ROLE),
		checkRoom("roles", len(t.roles), maxRoles)); err != nil {
		return err
	}
	t.roles[name] = &pb.Role{Name: strings.Clone(name)}
	return nil
}

func (t *Table) deleteRole(name string) *pb.Error {
	if t.enabled && name == Root {
		return errRootNeeded()
	}
	if _, err := t.findRole(name); err != nil {
		return err
	}
	delete(t.roles, name)
	for _, u := range t.users { // map order is harmless: users are independent
		if u.holds(name) {
			t.removeRoleFromUser(u, name)
		}
	}
	return nil
}

func (t *Table) grantPermission(name string, p *pb.Permission) *pb.Error {
	role, err := t.findRole(name)
	if err = cmp.Or(checkPermission(p), err); err != nil {
		return err
	}
	permissions := permissionsExcept(role, p)
	if err := checkRoom("permissions in this role", len(permissions), maxPermissions); err != nil {
		return err
	}
	place, _ := slices.BinarySearchFunc(permissions, p, compareSubjects)
	t.setPermissions(role, slices.Insert(permissions, place, proto.CloneOf(p)))
	return nil
}

func (t *Table) revokePermission(name string, p *pb.Permission) *pb.Error {
	role, err := t.findRole(name)
	if err != nil {
		return err
	}
	permissions := permissionsExcept(role, p)
	if len(permissions) == len(role.GetPermissions()) {
		return failure(pb.Code_CODE_NOT_FOUND, pb.AuthFailure_AUTH_FAILURE_PERMISSION_NOT_HELD,
			"the role %q does not have that permission", name)
	}
	t.setPermissions(role, permissions)
	return nil
}

func (t *Table) setPermissions(role *pb.Role, permissions []*pb.Permission) {
	t.roles[role.GetName()] = &pb.Role{Name: role.GetName(), Permissions: permissions}
	for _, u := range t.users { // map order is harmless: users are independent
		if u.holds(role.GetName()) {
			t.computeRights(u)
		}
	}
}

// permissionsExcept returns a role's permissions without the one that has the same subject as p.
func permissionsExcept(role *pb.Role, p *pb.Permission) []*pb.Permission {
	return slices.DeleteFunc(slices.Clone(role.GetPermissions()), func(held *pb.Permission) bool {
		return compareSubjects(held, p) == 0
	})
}

// compareSubjects orders permissions by what they apply to. It treats read and write on the same keys as equal.
func compareSubjects(a, b *pb.Permission) int {
	subject := func(p *pb.Permission) pb.Permission_Kind {
		if p.OnKeys() {
			return pb.Permission_KIND_READWRITE
		}
		return p.GetKind()
	}
	return cmp.Or(
		cmp.Compare(subject(a), subject(b)), bytes.Compare(a.GetKey(), b.GetKey()),
		bytes.Compare(a.GetEnd(), b.GetEnd()),
		cmp.Compare(a.GetTeam(), b.GetTeam()),
	)
}

func checkPermission(p *pb.Permission) *pb.Error {
	bad := func(format string, args ...any) *pb.Error {
		return failure(pb.Code_CODE_INVALID, pb.AuthFailure_AUTH_FAILURE_BAD_PERMISSION, format, args...)
	}
	key, end, kind := p.GetKey(), p.GetEnd(), p.GetKind()
	switch {
	case !p.OnKeys() && len(key)+len(end) > 0, kind != pb.Permission_KIND_JOBS && p.GetTeam() != "":
		return bad("the permission has fields that its kind does not take")
	case kind == pb.Permission_KIND_JOBS:
		return checkName("team", p.GetTeam(), pb.AuthFailure_AUTH_FAILURE_BAD_PERMISSION)
	case kind == pb.Permission_KIND_AGENT, kind == pb.Permission_KIND_NODES:
		return nil
	case !p.OnKeys():
		return bad("a permission of the kind %v cannot be granted", kind)
	case len(key) == 0:
		return bad("the permission's key is empty")
	case max(len(key), len(end)) > maxPermittedBytes:
		return bad("the permission's key is over the limit of %d bytes", maxPermittedBytes)
	case len(end) > 0 && string(end) != keyrange.ToEnd && bytes.Compare(key, end) >= 0:
		return bad("the range from %q to %q holds no key", key, end)
	}
	return nil
}
