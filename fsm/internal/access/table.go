// Package access holds users, roles and tokens. It authenticates callers and checks their permissions. Package fsm
// decides which permissions each request needs.
package access

import (
	"maps"
	"slices"

	logpb "github.com/muster/muster/proto/muster/log/v1"
	pb "github.com/muster/muster/proto/muster/v1"
)

// Root names the user that must exist, and the role that may do everything.
const Root = "root"

// Table is not safe for concurrent use. Records and roles are copied on write, since snapshots and responses share
// them.
type Table struct {
	enabled  bool
	revision uint64
	users    map[string]*user
	roles    map[string]*pb.Role
	tokens   map[digest]*user
}

type user struct {
	record *logpb.AccessRecord_User
	// rights is derived from the roles.
	rights rights
	// tokens is oldest first. It grows at its end and shrinks at its front.
	tokens []token
}

func NewTable() *Table {
	return &Table{revision: 1, users: map[string]*user{}, roles: map[string]*pb.Role{}, tokens: map[digest]*user{}}
}

func (t *Table) Enabled() bool { return t.enabled }

// Version is zero while authentication is off. Otherwise it changes with each auth command.
func (t *Table) Version() uint64 {
	if !t.enabled {
		return 0
	}
	return t.revision
}

// Password returns a user's password hash and the revision that set it. The hash is empty if there is none.
func (t *Table) Password(name string) (hash []byte, revision uint64) {
	if u := t.users[name]; u != nil {
		return u.record.GetPasswordHash(), u.record.GetPasswordRevision()
	}
	return nil, 0
}

// Query answers q. The caller must already have checked its permission.
func (t *Table) Query(q *pb.AuthQuery) (*pb.AuthResult, *pb.Error) {
	result := &pb.AuthResult{Enabled: t.enabled, Revision: t.revision}
	switch q := q.GetQuery().(type) {
	case *pb.AuthQuery_User:
		u, err := t.findUser(q.User)
		if err != nil {
			return nil, err
		}
		result.Users = []*pb.User{u.describe()}
	case *pb.AuthQuery_Role:
		role, err := t.findRole(q.Role)
		if err != nil {
			return nil, err
		}
		result.Roles = []*pb.Role{role}
	case *pb.AuthQuery_ListUsers:
		for _, u := range byName(t.users) {
			result.Users = append(result.Users, u.describe())
		}
	case *pb.AuthQuery_ListRoles:
		result.Roles = byName(t.roles)
	}
	return result, nil
}

// Describe returns a caller's own user and roles, or nothing for a confined caller.
func (t *Table) Describe(who Caller) (users []*pb.User, roles []*pb.Role) {
	if who.user == nil || who.confined {
		return nil, nil
	}
	user := who.user.describe()
	for _, name := range user.GetRoles() {
		if role, err := t.findRole(name); err == nil {
			roles = append(roles, role)
		}
	}
	return []*pb.User{user}, roles
}

func byName[V any](named map[string]V) []V {
	values := make([]V, 0, len(named))
	for _, name := range slices.Sorted(maps.Keys(named)) {
		values = append(values, named[name])
	}
	return values
}

func (u *user) describe() *pb.User {
	return &pb.User{
		Name: u.record.GetName(), Roles: u.record.GetRoles(), NoPassword: len(u.record.GetPasswordHash()) == 0,
	}
}

func (u *user) holds(role string) bool { return slices.Contains(u.record.GetRoles(), role) }

func (t *Table) findUser(name string) (*user, *pb.Error) {
	if u := t.users[name]; u != nil {
		return u, nil
	}
	return nil, failure(pb.Code_CODE_NOT_FOUND, pb.AuthFailure_AUTH_FAILURE_NO_SUCH_USER,
		"there is no user %.256q", name)
}

func (t *Table) findRole(name string) (*pb.Role, *pb.Error) {
	if role := t.roles[name]; role != nil {
		return role, nil
	}
	return nil, failure(pb.Code_CODE_NOT_FOUND, pb.AuthFailure_AUTH_FAILURE_NO_SUCH_ROLE,
		"there is no role %.256q", name)
}

func failure(code pb.Code, reason pb.AuthFailure, format string, args ...any) *pb.Error {
	err := pb.Errorf(code, format, args...)
	err.AuthFailure = reason
	return err
}
